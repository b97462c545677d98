//! Environment variables, read as people type them.

use std::env::{self, VarError};
use std::time::Duration;

use bytesize::ByteSize;

use super::{Error, Notices};

const BOOLEANS: [(&str, bool); 4] = [("true", true), ("false", false), ("1", true), ("0", false)];
/// Our own variables take all of these, which OpenTelemetry's do not.
const ON: [&str; 7] = ["on", "true", "1", "yes", "y", "enable", "enabled"];
const OFF: [&str; 9] = ["off", "false", "0", "no", "n", "disable", "disabled", "none", "never"];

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

    pub fn is_on(&self) -> bool {
        ON.iter().any(|word| word.eq_ignore_ascii_case(&self.value))
    }

    pub fn is_off(&self) -> bool {
        OFF.iter().any(|word| word.eq_ignore_ascii_case(&self.value))
    }

    pub fn switch(&self) -> Result<bool, Error> {
        let is_either = self.is_on() || self.is_off();
        is_either.then(|| self.is_on()).ok_or_else(|| self.reject("write on or off"))
    }

    /// A bare number is seconds, and `off` is zero.
    pub fn duration(&self) -> Result<Duration, Error> {
        if self.is_off() {
            return Ok(Duration::ZERO);
        }
        if self.value.contains('M') && !self.value.to_lowercase().contains("min") {
            return Err(self.reject("a capital M can mean months; write min or ms"));
        }
        let duration = match self.value.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).map_err(|e| e.to_string()),
            Err(_) => {
                humantime::parse_duration(&self.value.to_lowercase()).map_err(|e| e.to_string())
            }
        };
        duration.map_err(|cause| {
            self.reject(format!("write seconds or a time, as in 30, 500ms or 2m, or off ({cause})"))
        })
    }

    /// In bytes. A bare number is MiB.
    pub fn size(&self) -> Result<u64, Error> {
        let unit = if self.value.parse::<f64>().is_ok() { "MiB" } else { "" };
        let size = format!("{}{unit}", self.value).parse::<ByteSize>();
        size.map(|size| size.as_u64()).map_err(|cause| {
            self.reject(format!("write MiB or a size, as in 256, 256MiB or 1GB ({cause})"))
        })
    }

    pub fn boolean(&self) -> Result<bool, Error> {
        self.one_of(&BOOLEANS)
    }
}
