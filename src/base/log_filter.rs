//! Filters such as `warning,my_crate=debug`, with levels as other loggers spell them.
//!
//! To `tracing-subscriber`, any word that is not one of its levels names a target. Such a filter
//! parses, and then does nothing like what was meant.

use super::{Error, Setting};

const LEVELS: [&str; 6] = ["off", "error", "warn", "info", "debug", "trace"];
const SYNONYMS: [(&str, &str); 7] = [
    ("none", "off"),
    ("critical", "error"),
    ("fatal", "error"),
    ("err", "error"),
    ("warning", "warn"),
    ("warnings", "warn"),
    ("information", "info"),
];
/// These are meant as levels, but do not say which.
const VAGUE: [&str; 9] = ["all", "false", "no", "notice", "on", "quiet", "true", "verbose", "yes"];

/// The setting's directives, as `tracing-subscriber` spells them.
pub fn filter_directives(setting: &Setting) -> String {
    let respell = |directive: &str| match directive.rsplit_once('=') {
        Some((target, level)) => format!("{}={}", target.trim(), respelled(level.trim())),
        None => respelled(directive).to_owned(),
    };
    Vec::from_iter(setting.items().map(respell)).join(",")
}

/// This is not for `RUST_LOG`, in which people do write a crate's name alone, such as `warp`.
pub fn refuse_mistaken_levels(setting: &Setting) -> Result<(), Error> {
    setting.items().find(|word| is_mistaken_level(respelled(word))).map_or(Ok(()), |word| {
        Err(setting.reject(format!(
            "{word} is no level; write one of {}, or {word}=trace if it is a target",
            LEVELS.join(", ")
        )))
    })
}

fn respelled(word: &str) -> &str {
    let synonym = SYNONYMS.iter().find(|(other, _)| other.eq_ignore_ascii_case(word));
    synonym.map_or(word, |(_, level)| level)
}

fn is_mistaken_level(word: &str) -> bool {
    let word = word.to_lowercase();
    VAGUE.contains(&&*word) || LEVELS.iter().any(|level| strsim::osa_distance(level, &word) == 1)
}
