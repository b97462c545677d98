//! What the command prints, and its exit codes.

use std::error::Error;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use serde::Serialize;

pub const REGRESSION: u8 = 1;
pub const FAILURE: u8 = 2;

pub type Outcome = Result<ExitCode, Box<dyn Error>>;

/// JSON leaves most control characters as they are, and some of those drive a terminal.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    let escaped = |c: char| match c {
        '\u{7f}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.into(),
    };
    Ok(serde_json::to_string_pretty(value)?.chars().map(escaped).collect())
}

/// A reader that has seen enough, as `head` has, is no error.
pub fn print(text: impl Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

pub fn complain(error: impl Display) {
    // With no standard error there is only the exit code left.
    _ = writeln!(io::stderr(), "tracing-gpu: {error}");
}
