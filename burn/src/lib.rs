#![doc = include_str!("../README.md")]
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
