//! The public name for a stream.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use crate::clock::device_clock::DeviceClock;
use crate::clock::stream::ClockStream;
use crate::cuda::device::Device;
use crate::cuda::driver::{Driver, Raw};
use crate::device_stream::DeviceStream;
use crate::fork::guard_global_locks;
use crate::registry::{HOST_STREAM_ID, Handle, device_of_clock, register, register_clock};

/// A CUDA stream that spans can be timed on, or the queue of a device with [another clock](Self::from_clock).
///
/// Give its [`id`](Self::id) to a span as the field `gpu.stream`. That span, and the timers
/// entered inside it on the same thread, then get the time that the stream spent between their
/// start and their end.
///
/// ```
/// # let gpu = tracing_gpu_device::Stream::host();
/// let _forward = tracing::info_span!("forward", gpu.stream = gpu.id()).entered();
/// ```
///
/// Keep a `Stream`, or a clone of it, for as long as you make spans with its id. It may be made
/// before telemetry starts. It keeps a cudarc stream alive, as does every span that names it.
///
/// An *entry* is one enter of a span and its exit, and has one pair of CUDA events.
///
/// | Case | GPU time |
/// |---|---|
/// | A future (`.instrument(span)`) | The sum over its polls, on whichever threads. Its `[gpu]` child covers them all |
/// | A future that is polled over and over while its stream is busy | Once 1,024 of its polls wait for the device, further ones share a pair of events, unless another entry comes between them. Work that is launched between those polls, in no span or directly in one around it, then counts as its own |
/// | A span inherits the stream, and leaves its thread in another device's context | That call is `gpu.untimed = "other_device"`. Later ones are timed on that device, if it has exactly one `Stream` |
/// | A span entered again inside itself | Counted once |
/// | `gpu.stream` set by `record` while entered | From the `record` on |
/// | The stream is capturing a graph | None: `gpu.untimed = "capturing"`, and the graph is untouched. Time the graph's launch instead |
/// | A stream of a green context | None: `gpu.untimed = "unsupported"`. Only one thread may use such a context at a time, so ours cannot read its events |
/// | Work that a library queues from its own thread | Missed. The events are recorded by the thread that enters the span |
#[derive(Clone)]
pub struct Stream(Option<Arc<Handle>>);

impl Stream {
    /// Wraps a stream of a supported binding: with the `cudarc` feature, an `Arc<CudaStream>`.
    ///
    /// If the stream cannot be timed, its spans say why in `gpu.untimed`.
    pub fn new(stream: &impl StreamSource) -> Self {
        stream.wrap()
    }

    /// Wraps a `CUstream` or `cudaStream_t` from any binding.
    ///
    /// Null and `CU_STREAM_LEGACY` mean the legacy stream, and `CU_STREAM_PER_THREAD` the
    /// per-thread stream, of the context that is current on this thread now.
    ///
    /// # Safety
    ///
    /// `stream` must be one of those or a live stream. Before you destroy the stream or its
    /// context, drop every clone of the result and every span timed on it, and then let
    /// `Handle::flush` return `true`, or shut telemetry down and find `Report::streams_released`
    /// true. If several telemetries have timed it, do that for each. A library that cannot reach
    /// the application's telemetry should never destroy the stream, or should use [`Stream::new`].
    ///
    /// That field is true whatever the deadline, and dropping the guard is as good, unless the
    /// driver is blocking one of our calls, which we cannot take back. It may do that while the GPU
    /// is hung or has work queued, so synchronise first if you cannot look at the report.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        let raw = Raw::of(stream);
        let current = || Driver::get().and_then(Driver::current_context).unwrap_or_default();
        // Telemetry may start later, and could then not find out which context was meant.
        let needs_context = raw.is_default_stream() && cfg!(feature = "_telemetry");
        let context = if needs_context { current() } else { Raw::NULL };
        // SAFETY: the caller vouches for the stream and its context.
        Self::registered(|| unsafe { register(raw, context, None) })
    }

    /// A stream that `clock` times, on the device with this number and name.
    ///
    /// **Only the spans that name it are timed on it**; those inside them are host timers. Streams of
    /// one device take the same name and number, which is CUDA's if it has one. Their `hw.id` is
    /// `NAME-NUMBER`. Once telemetry runs, the stream has a thread of its own, which drops the
    /// clock in the end.
    ///
    /// It also differs from a CUDA stream in these ways:
    ///
    /// - Each `[gpu]` child has a `gpu.placement_error`. It is placed as early as it can have run,
    ///   given when the host began it and when its reading came.
    /// - A stall report cannot say whether the device has begun the span.
    /// - The options that synchronise do nothing.
    pub fn from_clock(clock: impl DeviceClock, device: usize, device_name: &str) -> Self {
        let device = || device_of_clock(device, device_name);
        Self::registered(|| register_clock(ClockStream::new(clock), device()))
    }

    /// A stream whose device is the calling thread. Its spans get all that a GPU's do, so bills and
    /// batches work in a unit test and for a model on the CPU. It needs no CUDA.
    ///
    /// ```
    /// let cpu = tracing_gpu_device::Stream::cpu();
    /// tracing::info_span!("forward", gpu.stream = cpu.id()).in_scope(|| { /* compute */ });
    /// ```
    ///
    /// A span's GPU time is that for which its thread was inside it, and the timers inside it inherit
    /// the stream. Each thread is a device of its own, so threads never share time. Whether a thread
    /// computed or slept is not known, so all of that time is `gpu.active_time.unknown`, and the verdict
    /// takes it for the host's. Its `hw.id` is `cpu`, and where a device needs a number it has 900.
    ///
    /// Each call makes a new stream, which has a thread of its own once telemetry runs. So make one,
    /// and clone it.
    pub fn cpu() -> Self {
        Self::registered(|| register_clock(ClockStream::cpu(), Device::cpu().into()))
    }

    /// `register` takes the global locks, which must be safe from a `fork` by then.
    fn registered(register: impl FnOnce() -> Arc<DeviceStream>) -> Self {
        guard_global_locks();
        Self(Some(Handle::new(register())))
    }

    /// No stream: a span with this id is a host timer only, even inside a GPU span, and so are the
    /// timers inside it. It lets one code path serve machines with and without a GPU. For
    /// bills and batches without one, use [`Stream::cpu`].
    pub fn host() -> Self {
        Self(None)
    }

    /// Names the stream, for every clone. Spans timed on it get the name as `gpu.stream.name`.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        if let Some(stream) = &self.0 {
            stream.0.label.set_name(name);
        }
        self
    }

    /// The value for a span's `gpu.stream` field. The same live stream always has the same id,
    /// and no other stream ever gets it.
    pub fn id(&self) -> i64 {
        self.0.as_ref().map_or(HOST_STREAM_ID, |stream| stream.0.label.id())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Handle(stream)) = self.0.as_deref() else { return f.write_str("Stream::host()") };
        f.debug_struct("Stream")
            .field("id", &stream.label.id())
            .field("name", &stream.label.name())
            .field("device", &stream.label.device())
            .finish()
    }
}

/// A stream type that [`Stream::new`] accepts. Only this crate implements it; for any other
/// binding, use [`Stream::from_raw`].
#[diagnostic::on_unimplemented(
    note = "`Stream::new` takes `&Arc<cudarc::driver::CudaStream>` of cudarc 0.19, with the `cudarc` feature",
    note = "for another binding or cudarc release, use `Stream::from_raw`"
)]
pub trait StreamSource: sealed::Wrap {}

mod sealed {
    pub trait Wrap {
        fn wrap(&self) -> super::Stream;
    }
}

impl<T: StreamSource> StreamSource for &T {}

impl<T: StreamSource> sealed::Wrap for &T {
    fn wrap(&self) -> Stream {
        T::wrap(self)
    }
}

#[cfg(feature = "cudarc")]
impl StreamSource for Arc<cudarc::driver::CudaStream> {}

#[cfg(feature = "cudarc")]
impl sealed::Wrap for Arc<cudarc::driver::CudaStream> {
    fn wrap(&self) -> Stream {
        // Unlike most of cudarc, these accessors have no side effects.
        let raw = Raw::of(self.cu_stream().cast());
        let context = Raw::of(self.context().cu_ctx().cast());
        // cudarc makes a new `Arc` for every `default_stream()`; what lasts is the context.
        let owner: crate::poller::thread::Owner =
            if raw.is_default_stream() { self.context().clone() } else { self.clone() };
        // SAFETY: a `CudaStream` keeps its stream and context alive, and a `CudaContext` its
        // context and default streams.
        Stream::registered(|| unsafe { register(raw, context, Some(owner)) })
    }
}
