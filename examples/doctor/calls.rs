//! What does each driver and NVML call that we make cost?

use std::time::{Instant, UNIX_EPOCH};

use cudarc::driver::{result, sys};
use example_support::Result;
use nvml_wrapper::enum_wrappers::device::{
    Clock, EccCounter, MemoryError, PcieUtilCounter, Sampling, TemperatureSensor,
    TemperatureThreshold,
};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_MEMORY_TEMP;
use nvml_wrapper::{Device, Nvml};

use crate::bench::{Bench, Finding, median};
use crate::witness::{TIMED, elapsed_call};

/// In microseconds. A call that fails costs the program too, so its answer is not looked at.
fn cost(repeats: usize, call: &dyn Fn()) -> Result<f64> {
    let once = |_| {
        let began = Instant::now();
        call();
        began.elapsed().as_secs_f64() * 1e6
    };
    median((0..repeats).map(once).collect())
}

fn listed(costs: &[(&str, f64)]) -> String {
    let each = |(name, cost): &(&str, f64)| format!("{name} {cost:.1}");
    let lines = costs.chunks(4).map(|line| Vec::from_iter(line.iter().map(each)).join(", "));
    Vec::from_iter(lines).join("\n")
}

pub fn driver(bench: &Bench) -> Result<Finding> {
    let Bench { stream, context, .. } = bench;
    let [first, second, spare] = [(); 3].map(|()| stream.record_event(TIMED));
    let (first, second, spare, elapsed) = (first?, second?, spare?, elapsed_call()?);
    stream.synchronize()?;
    // SAFETY: each event and the stream outlive the calls, and the context is current.
    let calls: [(&str, &dyn Fn()); 8] = unsafe {
        [
            ("cuCtxGetCurrent", &|| _ = result::ctx::get_current()),
            ("cuStreamIsCapturing", &|| _ = result::stream::is_capturing(stream.cu_stream())),
            ("cuEventRecord", &|| _ = sys::cuEventRecord(spare.cu_event(), stream.cu_stream())),
            ("cuEventQuery", &|| _ = sys::cuEventQuery(first.cu_event())),
            ("cuEventElapsedTime", &|| _ = elapsed(&first, &second)),
            ("cuEventCreate and Destroy", &|| drop(context.new_event(TIMED))),
            ("cuCtxPushCurrent and Pop", &|| {
                if sys::cuCtxPushCurrent_v2(context.cu_ctx()).result().is_ok() {
                    sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut());
                }
            }),
            ("cuMemGetInfo", &|| _ = result::mem_get_info()),
        ]
    };
    let costs = calls.iter().map(|&(name, call)| Ok((name, cost(101, call)?)));
    let costs = costs.collect::<Result<Vec<_>>>()?;
    // An entry makes each of the first three twice.
    let entry = 2.0 * costs[..3].iter().map(|(_, cost)| cost).sum::<f64>();
    Finding::of(
        entry <= 100.0,
        format!(
            "{entry:.1} µs for an entry on its thread (100 allowed); in µs:\n{}",
            listed(&costs)
        ),
    )
}

type Query = (&'static str, fn(&Device<'_>));

/// As a stamp of NVML's samples.
fn a_second_ago() -> u64 {
    (UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64).saturating_sub(1_000_000)
}

const EACH_SECOND: [Query; 9] = [
    ("temperature", |card| _ = card.temperature(TemperatureSensor::Gpu)),
    ("memory", |card| _ = card.memory_info()),
    ("throttling", |card| _ = card.current_throttle_reasons()),
    ("utilisation", |card| _ = card.utilization_rates()),
    // The wrapper asks for a count first, so these two cost up to twice what ours do.
    ("samples", |card| _ = card.samples(Sampling::GpuUtilization, a_second_ago())),
    ("busy processes", |card| _ = card.process_utilization_stats(a_second_ago())),
    ("SM clock", |card| _ = card.clock_info(Clock::SM)),
    ("memory clock", |card| _ = card.clock_info(Clock::Memory)),
    ("power", |card| _ = card.power_usage()),
];

const EVERY_TEN_SECONDS: [Query; 10] = [
    ("memory temperature", |card| _ = card.field_values_for(&[FieldId(NVML_FI_DEV_MEMORY_TEMP)])),
    ("encoder", |card| _ = card.encoder_utilization()),
    ("decoder", |card| _ = card.decoder_utilization()),
    ("energy", |card| _ = card.total_energy_consumption()),
    ("power limit", |card| _ = card.enforced_power_limit()),
    ("temperature limit", |card| _ = card.temperature_threshold(TemperatureThreshold::Slowdown)),
    ("ECC", |card| _ = card.total_ecc_errors(MemoryError::Corrected, EccCounter::Volatile)),
    ("PCIe replays", |card| _ = card.pcie_replay_counter()),
    ("PCIe rate", |card| _ = card.pcie_throughput(PcieUtilCounter::Send)),
    // Only the count, since some drivers write past the records of a list.
    ("processes", |card| _ = card.running_compute_processes_count()),
];

/// The cards of one machine are nearly always alike, so this asks the first that NVML shows.
pub fn nvml(_: &Bench) -> Result<Finding> {
    let nvml = match Nvml::init() {
        Ok(nvml) => nvml,
        Err(error) => return Ok(Finding::Skipped(format!("NVML did not start: {error}"))),
    };
    let card = (0..nvml.device_count()?).find_map(|index| nvml.device_by_index(index).ok());
    let card = card.ok_or("NVML shows no card")?;
    let costs = |queries: &[Query]| {
        let costs = queries.iter().map(|&(name, ask)| Ok((name, cost(5, &|| ask(&card))?)));
        costs.collect::<Result<Vec<_>>>()
    };
    let (often, seldom) = (costs(&EACH_SECOND)?, costs(&EVERY_TEN_SECONDS)?);
    let each_second = often.iter().map(|(_, cost)| cost / 1e3).sum::<f64>();
    Finding::of(
        each_second <= 20.0,
        format!(
            "{each_second:.2} ms of each second for a card (20 allowed, or set TRACING_GPU_NVML=off); \
             in µs:\n{}\nand every 10 s:\n{}",
            listed(&often),
            listed(&seldom)
        ),
    )
}
