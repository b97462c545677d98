//! The public interface for a device whose time does not come from CUDA events of ours.

use std::fmt;
use std::time::{Duration, Instant};

use crate::cuda::driver::{Driver, Relaxed};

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
/// use tracing_gpu_device::{ClockError, ClockReading, DeviceClock, Stream};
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
/// let npu = Stream::from_clock(Synchronous, 0, "My NPU");
/// tracing::info_span!("infer", gpu.stream = npu.id()).in_scope(|| ());
/// ```
pub trait DeviceClock: Send + Sync + 'static {
    /// A window that has begun.
    type Begun: Send + 'static;
    /// A window that has ended, and whose work may still be queued.
    type Ended: Send + 'static;

    /// Whether each thread's work goes to a queue of its own. Otherwise the device is taken to run
    /// the work of all threads in the order in which it was queued.
    const IS_PER_THREAD: bool = false;

    /// Whether [`read`](Self::read) keeps a processor busy while it waits, as `cuEventSynchronize`
    /// does. Each read is then put off until its window should have finished, by 0.1 to 10 seconds.
    /// That is learnt from [`ClockReading::finished_by`], which such a clock should give. A flush or
    /// a shutdown reads at once.
    fn read_spins(&self) -> bool {
        false
    }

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
    pub(crate) duration: Duration,
    pub(crate) start: Option<Duration>,
    pub(crate) finished_by: Option<Instant>,
}

impl ClockReading {
    /// The device spent `duration` between the window's two marks.
    pub fn lasting(duration: Duration) -> Self {
        Self { duration, start: None, finished_by: None }
    }

    /// Adds when the window started on the device's own clock, from any fixed moment. The `[gpu]`
    /// spans are then placed more closely.
    #[must_use]
    pub fn starting_at(self, start: Duration) -> Self {
        Self { start: Some(start), ..self }
    }

    /// Adds a time on the host's clock by which the window had finished. Without it, that is when
    /// the read returned, so a late read widens `gpu.placement_error`.
    #[must_use]
    pub fn finished_by(self, time: Instant) -> Self {
        Self { finished_by: Some(time), ..self }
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
    /// A graph is being captured, whose work does not run now. It is `capturing`.
    Capturing,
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
            Self::Capturing => f.write_str("the stream is capturing a graph"),
            Self::Unsupported(reason) | Self::Failed(reason) => f.write_str(reason),
        }
    }
}

impl std::error::Error for ClockError {}

/// Keeps this thread in CUDA's relaxed capture mode until it is dropped.
///
/// In the default mode, a call such as `cuEventSynchronize` breaks a graph capture on any other
/// stream of the process. A [`DeviceClock`] needs this where it causes such a call on a thread that
/// is not ours, such as a framework's worker. Drop these in the reverse order of their making.
#[must_use]
pub struct RelaxedCapture {
    _relaxed: Option<Relaxed>,
}

impl RelaxedCapture {
    /// Loads the CUDA driver, but does not initialise it. With no driver, it does nothing.
    pub fn enter() -> Self {
        Self { _relaxed: Driver::get().and_then(Driver::relax).ok() }
    }
}

impl fmt::Debug for RelaxedCapture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RelaxedCapture").finish_non_exhaustive()
    }
}
