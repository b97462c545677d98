//! What can go wrong in the driver, and what each failure means for a span.

use std::fmt;

use crate::untimed::Untimed;

/// A `CUresult`. It is an integer because a newer driver may return codes that no enum has.
pub type Code = i32;

pub const SUCCESS: Code = 0;
pub const NOT_READY: Code = 600;
const NOT_INITIALIZED: Code = 3;
const DEINITIALIZED: Code = 4;
const STUB_LIBRARY: Code = 34;
const NO_DEVICE: Code = 100;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The driver could not be loaded, for this reason.
    NoDriver(&'static str),
    /// A default stream was wrapped on a thread that has no current context.
    NoContext,
    Forked,
    /// The process is exiting, so the driver may be gone.
    Exiting,
    /// The stream is in a green context, which only one thread at a time may have current.
    GreenContext,
    Capturing,
    /// The stream had not reached a mark in the time that it was given.
    Unfinished,
    /// The device put an entry's end before its start.
    Backwards,
    /// Under Confidential Computing, no elapsed time can be trusted.
    Confidential,
    /// The context has had its last stream, and must not be called any more.
    Released,
    /// Another clock has no time to give, and its stream has the words.
    OfClock(Untimed),
    Call {
        name: &'static str,
        code: Code,
    },
}

impl Fault {
    pub fn reason(self) -> Untimed {
        match self {
            Self::NoDriver(_) | Self::Forked | Self::Exiting => Untimed::NoDriver,
            Self::GreenContext => Untimed::Unsupported,
            Self::NoContext | Self::Released => Untimed::UnknownStream,
            Self::Unfinished => Untimed::Timeout,
            Self::OfClock(reason) => reason,
            Self::Capturing => Untimed::Capturing,
            Self::Backwards | Self::Confidential => Untimed::Unreliable,
            Self::Call { code, .. } => match code {
                NOT_INITIALIZED | STUB_LIBRARY | NO_DEVICE => Untimed::NoDriver,
                900..=908 | 910 => Untimed::Capturing,
                _ => Untimed::DeviceError,
            },
        }
    }

    /// Graph capture and the driver's own shutdown are ordinary, and need no warning.
    pub fn is_ordinary(self) -> bool {
        self.reason() == Untimed::Capturing
            || matches!(self, Self::Exiting | Self::Call { code: DEINITIALIZED, .. })
    }

    /// Whether it is one of the errors that failed work leaves in its context for good.
    pub fn is_sticky(self) -> bool {
        self.ends_context() && self.reason() == Untimed::DeviceError && !self.is_ordinary()
    }

    /// Whether every later call in this context would fail too: the errors that CUDA calls
    /// sticky, a destroyed context, a forked process and a driver that is shutting down.
    pub(crate) fn ends_context(self) -> bool {
        matches!(self, Self::Call { code, .. } if matches!(
            code,
            NOT_INITIALIZED | DEINITIALIZED | 214 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911
        ))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NoDriver(reason) => f.write_str(reason),
            Self::NoContext => f.write_str(
                "Stream::from_raw was given a default stream on a thread with no CUDA context; \
                 make the context current first",
            ),
            Self::Forked => f.write_str("CUDA does not work in a process forked after its start"),
            Self::Exiting => f.write_str("the process is exiting"),
            Self::GreenContext => f.write_str(
                "their stream is in a green context, which our threads cannot use while yours does",
            ),
            Self::Capturing => f.write_str("the stream is capturing a graph"),
            Self::Unfinished => f.write_str(
                "a stream had not finished their work in time; if that is normal, raise \
                 Builder::pending_timeout",
            ),
            Self::Backwards => f.write_str(
                "the driver gave a negative time between two events, as it can under Confidential \
                 Computing; the other GPU times may be wrong too",
            ),
            Self::Confidential => f.write_str(
                "NVML says that Confidential Computing is on, under which the times of CUDA events \
                 are wrong",
            ),
            Self::OfClock(_) => f.write_str("their clock gave no time"),
            Self::Released => f.write_str("their stream has been dropped"),
            Self::Call { code: STUB_LIBRARY, .. } => f.write_str(
                "the CUDA library is the toolkit's stub, not a driver; take its `stubs` folder \
                 off the library path",
            ),
            Self::Call { code: NOT_INITIALIZED | NO_DEVICE, .. } => f.write_str(
                "CUDA is not initialised in this process: it has no device, or the stream was \
                 wrapped before CUDA was set up",
            ),
            Self::Call { name, code } => write!(f, "{name} returned CUDA error {code}"),
        }
    }
}
