//! Users' text, made safe for a terminal.

/// A name may come from a request, and must not add rows or drive the terminal.
pub fn printable(name: &str) -> String {
    replace_special(name, |c| c.escape_debug().to_string())
}

/// Like [`printable`] for a message, which may be a table. Its lines after the first are indented,
/// so that none can pass for a log line.
pub fn printable_lines(message: &str) -> String {
    replace_special(message, |c| match c {
        '\n' => "\n    ".into(),
        '\t' => c.into(),
        _ => c.escape_debug().to_string(),
    })
}

/// JSON itself escapes only the first 32 characters.
pub fn printable_json(value: &serde_json::Value) -> String {
    replace_special(&value.to_string(), |c| format!("\\u{:04x}", u32::from(c)))
}

fn replace_special(text: &str, replacement: fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        // The others are line separators, and what changes the direction of the text that follows.
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe += &replacement(c);
        } else {
            safe.push(c);
        }
    }
    safe
}
