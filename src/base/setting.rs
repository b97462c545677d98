//! Environment variables, read as people type them.

use std::env::{self, VarError};

use super::Error;

/// A variable that is set and not empty. It has no `Debug`, as its value may be a secret.
pub struct Setting {
    pub name: String,
    pub value: String,
}

impl Setting {
    /// Reads `name`, less the blanks, CR and quotes that `.env` files leave around a value.
    pub fn read(name: &str) -> Result<Option<Self>, Error> {
        let raw = match env::var(name) {
            Ok(raw) => raw,
            Err(VarError::NotPresent) => return Ok(None),
            Err(VarError::NotUnicode(_)) => {
                return Err(Error::setting(name, "…", "the value must be UTF-8 text"));
            }
        };
        let trimmed = raw.trim();
        let unquoted =
            ['"', '\''].iter().find_map(|&quote| trimmed.strip_prefix(quote)?.strip_suffix(quote));
        let value = unquoted.unwrap_or(trimmed).trim();
        Ok((!value.is_empty()).then(|| Self { name: name.to_owned(), value: value.to_owned() }))
    }

    pub fn reject(&self, remedy: impl Into<String>) -> Error {
        Error::setting(&self.name, &self.value, remedy)
    }

    /// The meaning of whichever of `choices` the value is, in any letter case.
    pub fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Error> {
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&self.value));
        found.map(|&(_, meaning)| meaning).ok_or_else(|| {
            let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
            self.reject(format!("use one of: {}", words.join(", ")))
        })
    }

    pub fn boolean(&self) -> Result<bool, Error> {
        self.one_of(&[("true", true), ("false", false), ("1", true), ("0", false)])
    }
}
