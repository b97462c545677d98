//! GPU time on `tracing` spans for [burn](https://burn.dev), through [`tracing_gpu`].
//!
//! ```no_run
//! use burn::{backend::Dispatch, tensor::Device}; // with burn's `extension` feature
//! use tracing_gpu::tracing::info_span;
//!
//! let (telemetry, device) = (tracing_gpu::init()?, Device::default());
//! let gpu = tracing_gpu_burn::stream::<Dispatch>(&telemetry, device.as_dispatch());
//!
//! let _step = telemetry.step(1);
//! let _forward = info_span!("forward", gpu.stream = gpu.id()).entered();
//! # Ok::<(), tracing_gpu::Error>(())
//! ```
//!
//! **This costs more than CUDA events do.** Each edge of a span waits for burn's worker threads and
//! ends a fusion, so time a few coarse spans. Only those that name the stream are timed, and only the
//! work that their own thread queues.
//!
//! - Spans inside `burn::tensor::capture` are untimed (`capturing`) and leave the graph as it would
//!   be without them. Time the graph's replay.
//! - On CUDA and HIP, GPU times arrive 0.1 to 10 s late, because burn can wait for one only by
//!   spinning. A flush or a shutdown reads them at once.
//! - On wgpu a span with no work is untimed (`empty`), and the verdict leaves its steps out.
//! - On Metal, and on an adapter with no timestamps, burn waits for the GPU at both edges. Timing is
//!   off there, with one warning, unless you use [`stream_with`] and [`Options::may_wait`].
//! - Compiling and tuning a kernel can count as GPU time, so call `reset()` after the first steps.
//! - A span's `hw.id` is a name such as `burn-cuda-0` and not the GPU's UUID, so it does not join
//!   NVML's gauges and has no throttle reasons.
//! - burn's pool shows in the `gpu.memory.pool.*` gauges, and [`cleanup`] lets a reclaim shrink it.

#![deny(unsafe_code)]

mod clock;
mod runtime;

use burn_backend::{Backend, DeviceOps};
use clock::BurnClock;
use runtime::Runtime;
use tracing_gpu::{Handle, Stream};

/// The `gpu.memory.pool.name` of burn's pool.
const POOL: &str = "burn";

/// What [`stream_with`] does differently from [`stream`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    may_wait: bool,
    device_number: Option<usize>,
}

impl Options {
    /// Times spans even where burn waits for the GPU at each of their edges: on Metal, and on an
    /// adapter that has no timestamps. Without this, they get one warning and no GPU time there.
    pub fn may_wait(self, may_wait: bool) -> Self {
        Self { may_wait, ..self }
    }

    /// The device's `gpu.device`. The default is its index among those of its kind, so set this if
    /// you use two kinds, such as a discrete and an integrated GPU.
    pub fn device_number(self, number: usize) -> Self {
        Self { device_number: Some(number), ..self }
    }
}

/// A stream for spans around work on `device`. It also adds burn's pool to the memory gauges.
///
/// Call it once for each device, while setting up: it may wait for work that is already queued.
/// If the device cannot be timed, its spans say why in `gpu.untimed`.
pub fn stream<B: Backend>(telemetry: &Handle, device: &B::Device) -> Stream {
    stream_with::<B>(telemetry, device, Options::default())
}

/// Like [`stream`], with options.
pub fn stream_with<B: Backend>(telemetry: &Handle, device: &B::Device, options: Options) -> Stream {
    // wgpu keeps the graphics API in the index's high bits.
    let number = options.device_number.unwrap_or(usize::from(device.id().index_id & 0xff));
    let (runtime, own) = (Runtime::of::<B>(device), device.clone());
    telemetry.add_allocator(POOL, number, move |memory| {
        let usage = B::memory_pool_usage(&own).map(|pool| (pool.bytes_in_use, pool.bytes_reserved));
        (memory.allocated, memory.reserved) = usage.unzip();
    });
    let name = format!("burn-{}", runtime.name);
    let clock = BurnClock::<B>::new(device.clone(), runtime, options.may_wait);
    Stream::from_clock(clock, number, &name)
}

/// A hook for [`Handle::on_reclaim`] that returns burn's spare memory to the device.
///
/// **It waits for the kernels that are queued**, which is why [`stream`] does not add it. It does
/// nothing on a thread that is inside `burn::tensor::capture`.
///
/// ```no_run
/// # use burn::{backend::Dispatch, tensor::Device};
/// # let (telemetry, device) = (tracing_gpu::init()?, Device::default());
/// telemetry.on_reclaim("burn", tracing_gpu_burn::cleanup::<Dispatch>(device.as_dispatch()));
/// # Ok::<(), tracing_gpu::Error>(())
/// ```
pub fn cleanup<B: Backend>(device: &B::Device) -> impl Fn() -> Option<u64> + Send + Sync + use<B> {
    let (runtime, device) = (Runtime::of::<B>(device), device.clone());
    move || {
        // burn itself refuses while it records a graph, but not during the warm-up, whose memory
        // the recording needs.
        if runtime.is_capturing() {
            return None;
        }
        let reserved = || B::memory_pool_usage(&device).map(|pool| pool.bytes_reserved);
        let before = reserved();
        runtime.relaxed(|| B::memory_cleanup(&device));
        Some(before?.saturating_sub(reserved()?))
    }
}
