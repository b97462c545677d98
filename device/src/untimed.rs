//! Why a span has no GPU time.

/// The values of `gpu.untimed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Untimed {
    Capturing,
    Overflow,
    DeviceError,
    Timeout,
    NoDriver,
    UnknownStream,
    Unreliable,
    /// `Builder::time_one_in` left it out.
    Skipped,
    /// Only another clock gives this.
    Empty,
    Unsupported,
    /// It inherited a stream, and its thread worked on another device.
    OtherDevice,
}

impl Untimed {
    pub const ALL: [Self; 11] = [
        Self::Capturing,
        Self::Overflow,
        Self::DeviceError,
        Self::Timeout,
        Self::NoDriver,
        Self::UnknownStream,
        Self::Unreliable,
        Self::Skipped,
        Self::Empty,
        Self::Unsupported,
        Self::OtherDevice,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Capturing => "capturing",
            Self::Overflow => "overflow",
            Self::DeviceError => "device_error",
            Self::Timeout => "timeout",
            Self::NoDriver => "no_driver",
            Self::UnknownStream => "unknown_stream",
            Self::Unreliable => "unreliable",
            Self::Skipped => "skipped",
            Self::Empty => "empty",
            Self::Unsupported => "unsupported",
            Self::OtherDevice => "other_device",
        }
    }
}
