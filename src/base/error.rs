//! Why set-up failed, or state could not be saved or loaded.

use std::path::PathBuf;
use std::{fmt, io};

/// Why telemetry could not start, or could not save or load its state. No other fault is an error.
#[non_exhaustive]
pub enum Error {
    /// An environment variable or a builder option has a value that cannot be used.
    #[non_exhaustive]
    Setting {
        /// The variable or option.
        name: String,
        /// Its value, less any part that may be a secret.
        value: String,
        /// What is wrong, and what to write instead.
        remedy: String,
    },
    /// The process already has a global `tracing` subscriber.
    SubscriberAlreadySet,
    /// The operating system refused a background thread.
    Thread(io::Error),
    /// A state file could not be written or read. The running statistics are unchanged.
    #[non_exhaustive]
    State {
        /// The file.
        path: PathBuf,
        /// What is wrong. Its kind is `NotFound` for a missing file, and `InvalidData` for one
        /// that is truncated, damaged, foreign, oversized or from a newer release.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn setting(
        name: impl Into<String>,
        value: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::Setting { name: name.into(), value: value.into(), remedy: remedy.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting { name, value, remedy } => write!(f, "{name}={value:?}: {remedy}"),
            Self::SubscriberAlreadySet => f.write_str(
                "a global tracing subscriber is already set: call init() once and hand it your \
                 layers with Builder::layer, or add Builder::build_layer or Builder::build_parts to \
                 your own subscriber",
            ),
            Self::Thread(cause) => write!(f, "could not start a background thread: {cause}"),
            Self::State { path, cause } => write!(f, "state file {path:?}: {cause}"),
        }
    }
}

// `fn main() -> Result` prints `Debug`, and that is where most people meet this error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
