//! Do the trim and the gauges concern the right memory, on the right card?

use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED;
use example_support::{Result, cache_in_pool};
use tracing::info_span;

use crate::bench::{Bench, Finding};
use crate::recording::attribute;

pub fn pool_trim(bench: &Bench) -> Result<Finding> {
    const BYTES: u64 = 256 << 20;
    if !bench.context.has_async_alloc() {
        return Ok(Finding::Skipped("this device has no memory pools".into()));
    }
    cache_in_pool(&bench.stream, BYTES as usize)?;
    let freed = bench.recording.telemetry.reclaim().and_then(|reclaimed| reclaimed.gpu_freed);
    let freed = freed.ok_or("the pool could not be trimmed")?;
    Finding::of(freed >= BYTES, format!("{} MiB returned after 256 MiB were freed", freed >> 20))
}

pub fn nvml_identity(bench: &Bench) -> Result<Finding> {
    drop(info_span!("empty", gpu.stream = bench.gpu.id()).entered());
    let spans = bench.recording.take_spans()?;
    let id = attribute(spans.first("empty")?, "hw.id").ok_or("the span has no hw.id")?;
    let is_jetson = bench.context.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    // NVML can take seconds to start.
    for _ in 0..100 {
        // A MIG instance has only its memory, and its card the rest.
        let parent = bench.recording.parent_of(id)?;
        let card = parent.as_ref().unwrap_or(id);
        if bench.recording.gauge("hw.status", card)?.is_none() {
            std::thread::sleep(Duration::from_millis(100));
            continue;
        }
        let name = parent.as_ref().map_or(id.to_string(), |card| format!("{id}\nof {card}"));
        let Some(celsius) = bench.recording.gauge("hw.temperature", card)? else {
            return Finding::of(
                is_jetson,
                format!("{name}\nis known to NVML, with no temperature"),
            );
        };
        let ours = bench.recording.gauge("gpu.memory.total", id)?.ok_or("no memory gauge")?;
        let [ours, cuda] =
            [ours, bench.context.total_mem()? as f64].map(|bytes| bytes / f64::from(1 << 30));
        // CUDA leaves out what the driver and ECC take.
        return Finding::of(
            (ours / cuda - 1.0).abs() < 0.1,
            format!("{name}\nis at {celsius} °C, with {ours:.1} GiB (CUDA says {cuda:.1})"),
        );
    }
    if is_jetson && nvml_wrapper::Nvml::init().is_err() {
        return Ok(Finding::Skipped("this Jetson has no NVML".into()));
    }
    Finding::of(false, format!("NVML does not know {id}"))
}

/// For comparing with `nvidia-smi -q`.
pub fn gauges(bench: &Bench) -> Result<Finding> {
    let device = format!("cuda{}/", bench.context.ordinal());
    let values = bench.recording.telemetry.resources("").values;
    let line =
        |(key, value): (&String, &f64)| Some(format!("{} = {value}", key.strip_prefix(&device)?));
    Ok(Finding::Measured(values.iter().filter_map(line).collect::<Vec<_>>().join("\n")))
}
