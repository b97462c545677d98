//! Environment variables, read as people type them.

use std::env::{self, VarError};

use super::{Error, Notices};

const BOOLEANS: [(&str, bool); 4] = [("true", true), ("false", false), ("1", true), ("0", false)];

/// A variable that is set and not empty. It has no `Debug`, as its value may be a secret.
#[derive(Clone)]
pub struct Setting {
    pub name: String,
    pub value: String,
}

/// Less the blanks, CR and quotes that `.env` files leave around a value.
fn bare(text: &str) -> &str {
    let text = text.trim();
    let unquoted = ['"', '\''].iter().find_map(|&quote| {
        // Not for a list whose first and last items are quoted.
        text.strip_prefix(quote)?.strip_suffix(quote).filter(|inside| !inside.contains(quote))
    });
    unquoted.unwrap_or(text).trim()
}

impl Setting {
    pub fn read(name: &str) -> Result<Option<Self>, Error> {
        let raw = match env::var(name) {
            Ok(raw) => raw,
            Err(VarError::NotPresent) => return Ok(None),
            Err(VarError::NotUnicode(_)) => {
                return Err(Error::setting(name, "…", "the value must be UTF-8 text"));
            }
        };
        Ok(Self::given(name, &raw))
    }

    /// A value from the builder is cleaned in the same way, since it often comes from a flag or file.
    pub fn given(name: &str, value: &str) -> Option<Self> {
        let value = bare(value);
        (!value.is_empty()).then(|| Self { name: name.to_owned(), value: value.to_owned() })
    }

    /// What the builder was told or, failing that, what one of our own variables says.
    pub fn unless_chosen<T>(
        chosen: Option<T>,
        name: &str,
        parse: impl FnOnce(Self) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        match chosen {
            None => Self::read(name)?.map(parse).transpose(),
            chosen => Ok(chosen),
        }
    }

    /// The value of another program's variable, about which we have no reason to complain.
    pub fn value_of(name: &str) -> Option<String> {
        Some(Self::read(name).ok()??.value)
    }

    /// Reads a variable that the cluster or another program may have set for its own ends. A value
    /// that we cannot use gets one warning and counts as unset, since it must not stop the program.
    pub fn shared<T>(
        name: &str,
        notices: &Notices,
        parse: impl FnOnce(&Self) -> Result<T, Error>,
    ) -> Option<T> {
        let value = Self::read(name).and_then(|setting| setting.as_ref().map(parse).transpose());
        value.inspect_err(|error| notices.ignore(error)).ok().flatten()
    }

    /// Those of a list with commas.
    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(bare).filter(|item| !item.is_empty())
    }

    /// Those of `name=value,…`, still percent-encoded. No error shows them, as they may be secrets.
    #[cfg(feature = "_otlp")]
    pub fn pairs<T>(&self, parse: impl Fn(&str, &str) -> Option<T>) -> Result<Vec<T>, Error> {
        let pair = |(item, number): (&str, u32)| {
            let halves = item.split_once('=').map(|(name, value)| (bare(name), bare(value)));
            let parsed = halves
                .filter(|(name, _)| !name.is_empty())
                .and_then(|(name, value)| parse(name, value));
            parsed.ok_or_else(|| {
                let remedy = format!("item {number} cannot be used; write name=value,name=value, with %2C for a comma");
                Error::setting(&self.name, "…", remedy)
            })
        };
        self.items().zip(1..).map(pair).collect()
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

    #[cfg(feature = "_otlp")]
    pub fn positive(&self, unit: &str) -> Result<u32, Error> {
        let number = self.value.parse().ok().filter(|&number| number > 0);
        number.ok_or_else(|| self.reject(format!("write a whole number of {unit} above 0")))
    }

    /// Our own variables also take `on` and `off`, which OpenTelemetry's do not.
    pub fn switch(&self) -> Result<bool, Error> {
        self.one_of(&[&BOOLEANS[..], &[("on", true), ("off", false)]].concat())
    }

    pub fn boolean(&self) -> Result<bool, Error> {
        self.one_of(&BOOLEANS)
    }
}
