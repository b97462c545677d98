//! Users' text, made safe for a terminal.

/// A name may come from a request, and must not add rows or drive the terminal.
pub fn printable(name: &str) -> String {
    let is_special = |c: char| {
        // Line separators, and what changes the direction of the text that follows.
        c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    name.chars()
        .map(|c| if is_special(c) { c.escape_debug().to_string() } else { c.into() })
        .collect()
}
