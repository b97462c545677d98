//! Is active time true of kernels of known length?
//!
//! Each span waits for its kernel, so its events cannot tell work from idle time. The figure then
//! rests on NVML's samples alone, of whose period, lag and gaps NVIDIA promises little.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use example_support::Result;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use tracing::info_span;
use tracing_gpu::ActiveTime;

use crate::bench::{Bench, Finding};

/// Time that has no sample by then will have none.
const SAMPLES_WITHIN: Duration = Duration::from_secs(8);

/// So many spans, each around a kernel and some idle time, with a pause after each. All the lengths
/// are in milliseconds.
struct Load {
    timer: &'static str,
    spans: u32,
    kernel: u64,
    idle: u64,
    pause: u64,
}

pub fn with_gaps(bench: &Bench) -> Result<Finding> {
    let load = Load { timer: "with gaps", spans: 200, kernel: 4, idle: 6, pause: 0 };
    check(bench, &load, |held, _| held / 10.0)
}

/// Whole percents of a second may leave out a tenth or two of each burst.
pub fn in_bursts(bench: &Bench) -> Result<Finding> {
    let load = Load { timer: "in bursts", spans: 3, kernel: 100, idle: 200, pause: 950 };
    check(bench, &load, |_, kernels| kernels / 4.0)
}

pub fn saturated(bench: &Bench) -> Result<Finding> {
    let load = Load { timer: "saturated", spans: 20, kernel: 100, idle: 0, pause: 0 };
    check(bench, &load, |held, _| held / 10.0)
}

/// `allowed` gives the error that passes, from the seconds that were held and those of the kernels.
fn check(bench: &Bench, load: &Load, allowed: fn(f64, f64) -> f64) -> Result<Finding> {
    let nvml = match Nvml::init() {
        Ok(nvml) => nvml,
        Err(error) => return Ok(Finding::Skipped(format!("NVML did not start: {error}"))),
    };
    let card = match card_with_samples(bench, &nvml)? {
        Ok(card) => card,
        Err(error) => return Ok(Finding::Skipped(format!("NVML has no samples of it: {error}"))),
    };
    let kernels = f64::from(load.spans) * load.kernel as f64 / 1e3;
    run(bench, load)?;
    let ActiveTime { held, active, unknown, .. } = settled(bench, load.timer)?;
    let allowed = allowed(held, kernels);
    let figures = format!(
        "{kernels:.2} s of kernels in {held:.2} s held: {active:.2} s active (±{allowed:.2} allowed), \
         {unknown:.2} s unknown"
    );
    let is_within_bounds = (active - allowed..=active + unknown + allowed).contains(&kernels);
    Ok(if (active - kernels).abs() <= allowed {
        Finding::Passed(figures)
    } else if is_within_bounds && has_other_users(&card) {
        Finding::Skipped(format!("other processes may use this card: {figures}"))
    } else {
        Finding::Failed(figures)
    })
}

/// The inner error is NVML's reason for having no samples, as under MIG.
fn card_with_samples<'a>(
    bench: &Bench,
    nvml: &'a Nvml,
) -> Result<std::result::Result<Device<'a>, NvmlError>> {
    let (mut address, device) = ([0_u8; 32], bench.context.cu_device());
    // SAFETY: the length is that of the buffer.
    unsafe { sys::cuDeviceGetPCIBusId(address.as_mut_ptr().cast(), 32, device) }.result()?;
    let card = nvml.device_by_pci_bus_id(CStr::from_bytes_until_nul(&address)?.to_str()?);
    Ok(card.and_then(|card| match card.samples(Sampling::GpuUtilization, None) {
        // Some cards keep no samples of idle time.
        Ok(_) | Err(NvmlError::NotFound) => Ok(card),
        Err(error) => Err(error),
    }))
}

/// It asks only for counts, since some drivers write past the records of a list.
fn has_other_users(card: &Device<'_>) -> bool {
    card.running_compute_processes_count().is_ok_and(|count| count > 1)
        || card.running_graphics_processes_count().is_ok_and(|count| count > 0)
        || has_mps_clients(card)
}

/// NVML ascribes their work to their server.
fn has_mps_clients(card: &Device<'_>) -> bool {
    let Ok(list) = &card.nvml().lib().nvmlDeviceGetMPSComputeRunningProcesses_v3 else {
        return false;
    };
    let mut count = 0;
    // SAFETY: the handle is live, and with a count of zero NVML writes only the count.
    unsafe { list(card.handle(), &mut count, std::ptr::null_mut()) };
    count > 0
}

fn run(bench: &Bench, load: &Load) -> Result {
    let [kernel, idle, pause] = [load.kernel, load.idle, load.pause].map(Duration::from_millis);
    for number in 0..load.spans {
        if number > 0 {
            std::thread::sleep(pause);
        }
        let _span =
            info_span!("load", otel.name = load.timer, gpu.stream = bench.gpu.id()).entered();
        bench.spin.launch(&bench.stream, kernel)?;
        bench.stream.synchronize()?;
        std::thread::sleep(idle);
    }
    bench.recording.take_spans().map(drop)
}

/// Waits for the samples, which also keeps the next check's work out of their periods.
fn settled(bench: &Bench, timer: &str) -> Result<ActiveTime> {
    let began = Instant::now();
    loop {
        let time = bench.recording.telemetry.timer(timer).and_then(|timer| timer.gpu_active);
        let time = time.ok_or("the spans have no held time")?;
        if time.unknown <= time.held / 100.0 || began.elapsed() > SAMPLES_WITHIN {
            return Ok(time);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}
