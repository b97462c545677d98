//! The public interface for a device whose time does not come from CUDA events of ours.

use std::fmt;
use std::time::Duration;

/// Another source of device time, such as a framework's own profiling calls or a graphics API's
/// timestamps. [`Stream::from_clock`](crate::Stream::from_clock) makes a stream of it.
///
/// Each entry of a span that names the stream is one *window*: it is begun and ended on the span's
/// thread, and read later on a thread that serves this clock alone. Windows nest and overlap. One
/// that will not be ended or read is dropped, which is where to release what it holds.
///
/// If a method panics, the clock is not called again, and its spans get no GPU time.
///
/// ```
/// use std::time::Instant;
/// use tracing_gpu::{ClockError, ClockReading, DeviceClock, Stream};
///
/// /// A device that has done its work by the time a call returns.
/// struct Synchronous;
///
/// impl DeviceClock for Synchronous {
///     type Begun = Instant;
///     type Ended = ClockReading;
///
///     fn begin(&self) -> Result<Instant, ClockError> {
///         Ok(Instant::now())
///     }
///
///     fn end(&self, begun: Instant) -> Result<ClockReading, ClockError> {
///         Ok(ClockReading::lasting(begun.elapsed()))
///     }
///
///     fn read(&self, ended: ClockReading) -> Result<ClockReading, ClockError> {
///         Ok(ended)
///     }
/// }
///
/// let telemetry = tracing_gpu::init()?;
/// let npu = Stream::from_clock(Synchronous, 0, "My NPU");
/// tracing::info_span!("infer", gpu.stream = npu.id()).in_scope(|| ());
/// let summary = telemetry.shutdown(std::time::Duration::from_secs(5)).summary;
/// assert_eq!(summary.timer("infer").unwrap().gpu.unwrap().count, 1);
/// # Ok::<(), tracing_gpu::Error>(())
/// ```
pub trait DeviceClock: Send + Sync + 'static {
    /// A window that has begun.
    type Begun: Send + 'static;
    /// A window that has ended, and whose work may still be queued.
    type Ended: Send + 'static;

    /// Whether each thread's work goes to a queue of its own. Otherwise the device is taken to run
    /// the work of all threads in the order in which it was queued.
    const IS_PER_THREAD: bool = false;

    /// Marks where the device's queue is now. The application waits for this, so it should not wait
    /// for the device.
    fn begin(&self) -> Result<Self::Begun, ClockError>;

    /// Marks the end, on the thread that began the window. It should not wait for the device either.
    fn end(&self, begun: Self::Begun) -> Result<Self::Ended, ClockError>;

    /// Waits until the device has finished the window, and says how long it took. Windows are read
    /// in the order in which they ended.
    fn read(&self, ended: Self::Ended) -> Result<ClockReading, ClockError>;
}

/// What a [`DeviceClock`] measured for one window.
#[derive(Clone, Copy, Debug)]
pub struct ClockReading {
    pub(super) duration: Duration,
    pub(super) start: Option<Duration>,
}

impl ClockReading {
    /// The device spent `duration` between the window's two marks.
    pub fn lasting(duration: Duration) -> Self {
        Self { duration, start: None }
    }

    /// Adds when the window started on the device's own clock, from any fixed moment. The `[gpu]`
    /// spans are then placed more closely.
    #[must_use]
    pub fn starting_at(self, start: Duration) -> Self {
        Self { start: Some(start), ..self }
    }
}

/// Why a [`DeviceClock`] has no time for a window. The first of each kind is logged as a warning.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ClockError {
    /// The device saw no work in it. The span's `gpu.untimed` is `empty`.
    Empty,
    /// This device cannot or should not be timed, for this reason. It is `unsupported`.
    Unsupported(String),
    /// A call failed, for this reason. It is `device_error`.
    Failed(String),
}

impl fmt::Display for ClockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => f.write_str(
                "the device measured no work in a span; it may have had none, or another thread \
                 may have queued it",
            ),
            Self::Unsupported(reason) | Self::Failed(reason) => f.write_str(reason),
        }
    }
}

impl std::error::Error for ClockError {}
