//! What tests can set and read. No real driver has these functions.
//!
//! `simSet` and the variable `CUDA_SIM` (`name=value,…`) take:
//!
//! | Name | Value |
//! |---|---|
//! | `devices` | How many GPUs there are; before `cuInit` |
//! | `reversed` | 1: CUDA numbers them in the opposite order to NVML |
//! | `drift_ppm` | How much faster the device's clock runs; before any work |
//! | `leap_ns` | Moves the device's clock forward, now |
//! | `latency_ns` | From a submission until an idle device starts on it |
//! | `record_ns` | What recording an event costs the caller, and again its stream |
//! | `connections` | How many hardware queues the streams share; by default `CUDA_DEVICE_MAX_CONNECTIONS`, or no limit |
//! | `launch_queue` | With so much work unfinished, launches and records block, and hold up other threads' calls |
//! | `noise_ns` | The most by which an event's time errs |
//! | `negative_one_in` | One pair of events in so many has a negative elapsed time |
//! | `not_ready` | How often each event denies having happened, once it has |
//! | `sticky` | An error that ruins every context |
//! | `never_relaxed` | A fault, if 1: a thread's relaxed mode does not protect other threads' captures |
//! | `early_teardown` | A fault, if 1: each launch registers the driver's exit handler again, so that it runs before all earlier ones |
//! | `release` | Lets every stream that `simHold` stopped go on |
//! | `block.FUNCTION.N` | 1: that CUDA function does not return in GPU N's context, until it is 0 again |
//! | `mig` | 1: every GPU is split, with one instance of 10 GiB; before `cuInit` |
//! | `bare_uuids` | 1: NVML's UUIDs have no prefix, as on Jetson |
//! | `integrated` | 1: CUDA says that the GPUs are part of the host's chip, as on Jetson |
//! | `confidential` | 1: NVML says that Confidential Computing is on |
//! | `driver_535` | NVML's driver is 535 with this minor version. From 43 to 86, listing processes aborts |
//! | `nvml_ns` | What an NVML call costs, while CUDA's calls wait. Those known to be slow then cost more |
//! | `hang` | 1: every NVML call blocks, until it is 0 again |
//! | An NVML function, unversioned | The error that it returns; with `.N`, for NVML's GPU N only |
//! | `error.N` | The error of every NVML call about that GPU |
//! | `temperature.N`, `throttle.N` | Its degrees, and its mask of clock event reasons |
//! | `pcie_bytes.N` | Its count of PCIe bytes, which is then given as a 64-bit number |
//! | `uncorrected.N`, `remap_failed.N` | Its ECC errors, and 1 if a row could not be remapped |
//! | `xid.N` | Raises that Xid error, now |
//! | `sample_period_ns` | The period of utilisation, for which NVML documents 1/6 s to 1 s. It is 1 s by default; before any work |
//! | `sample_lag_ns` | From the end of a period until its sample appears |
//! | `stamp_lag_ns` | From the end of a period to the time in its stamp. It does not appear before that |
//! | `stamp_error_ns` | Is added to the stamps alone, as if they came from another clock |
//! | `samples_kept` | The size of the buffer of samples; 100 by default |
//! | `idle_samples` | 0: the buffer has no samples of an idle card, as users report of DGX Spark |
//! | `utilization_gain` | A fault: NVML counts each second of our kernels as this many hundredths of one |
//! | `other_bytes.N` | The memory that another process holds. It is in the list of processes |
//! | `other_percent.N` | That process keeps the GPU busy for this share of each period, from the present one on. Our kernels are no slower for it |
//! | `mps.N` | 1: all processes go through an MPS server, to which NVML ascribes their contexts and kernels |
//! | `unified.N` | 1: NVML gives its memory a size of 0 |
//! | `foreign_pids.N` | 1: it lists processes under another namespace's ids |
//! | `licensed.N` | Makes it a vGPU, with (1) or without (0) a licence |
//!
//! `simGet` takes the unversioned name of any function for its number of calls, `nvml_calls`,
//! `nvml_calls.N` (about that GPU), `nvml_busy_ns` (what they have cost), `cuda_calls`, `thread_calls` (this thread's, of CUDA), `calls_blocked` (it rises while any is),
//! `calls_during_exit` (of CUDA and NVML), `green_made_current` (how often a green context was),
//! `synchronisations`, `contexts_created`, `calls_in_dead_context`, `events_live`, `events_peak`,
//! `events_captured`, `events_orphaned` (left in a context at its end), `streams_live`, and
//! `kernel_start` and `kernel_end`: the true Unix time in nanoseconds of this thread's last kernel.

use std::ffi::{CStr, c_char};

use crate::abi::*;
use crate::clock::{now, wall};
use crate::cuda::device::Gpu;
use crate::cuda::stream::Kind;
use crate::world::{World, call, world};

const PLAIN_SETTINGS: [&str; 21] = [
    "hang",
    "reversed",
    "latency_ns",
    "record_ns",
    "not_ready",
    "connections",
    "launch_queue",
    "negative_one_in",
    "bare_uuids",
    "integrated",
    "confidential",
    "driver_535",
    "sample_period_ns",
    "sample_lag_ns",
    "stamp_lag_ns",
    "stamp_error_ns",
    "samples_kept",
    "idle_samples",
    "utilization_gain",
    "never_relaxed",
    "early_teardown",
];

const COUNTS: [&str; 9] = [
    "calls_during_exit",
    "green_made_current",
    "calls_blocked",
    "synchronisations",
    "contexts_created",
    "calls_in_dead_context",
    "events_peak",
    "events_captured",
    "events_orphaned",
];

impl World {
    pub fn apply_environment(&mut self) {
        if let Ok(Ok(count)) = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").map(|n| n.parse()) {
            self.set("connections", count);
        }
        let settings = std::env::var("CUDA_SIM").unwrap_or_default();
        for setting in settings.split_terminator(',') {
            match setting.split_once('=').map(|(name, value)| (name, value.parse())) {
                Some((name, Ok(value))) => self.set(name, value),
                _ => undefined(format_args!("CUDA_SIM has {setting:?}, which is not name=integer")),
            }
        }
    }

    fn set(&mut self, name: &str, value: i64) {
        let is_per_card =
            name.rsplit_once('.').is_some_and(|(_, index)| index.parse::<u8>().is_ok());
        match name {
            "devices" => self.gpus = (0..value as u8).map(Gpu::new).collect(),
            "drift_ppm" => self.clock.drift_ppm = value,
            "noise_ns" => self.clock.noise = value as u64,
            "leap_ns" => self.clock.leaps.push((now(), value as u64)),
            "sticky" => self.gpus.iter_mut().for_each(|gpu| gpu.sticky = Some(value as Code)),
            "release" => self.schedule.release(),
            "mig" => self.gpus.iter_mut().for_each(|gpu| gpu.has_mig = value == 1),
            _ if let Some(Ok(index)) = name.strip_prefix("xid.").map(str::parse) => {
                self.event_sets.live.values_mut().for_each(|set| set.raise(index, value as u64));
            }
            _ if let Some((function, Ok(gpu))) = (name.strip_prefix("block."))
                .and_then(|rest| rest.split_once('.'))
                .map(|(function, gpu)| (function.to_owned(), gpu.parse())) =>
            {
                self.blocked.retain(|(known, on)| (known, *on) != (&function, gpu));
                self.blocked.extend((value == 1).then_some((function, gpu)));
            }
            _ if PLAIN_SETTINGS.contains(&name) || is_per_card || name.starts_with("nvml") => {
                _ = self.settings.insert(name.into(), value)
            }
            _ => undefined(format_args!("there is no setting {name:?}")),
        }
    }

    fn get(&mut self, name: &str) -> Option<i64> {
        let is_count = COUNTS.contains(&name) || name.starts_with("cu") || name.starts_with("nvml");
        let created = |kind| matches!(kind, Kind::Blocking | Kind::NonBlocking);
        match name {
            "cuda_calls" => Some(self.threads.iter().map(|thread| thread.calls).sum()),
            "thread_calls" => Some(self.thread().calls),
            "events_live" => Some(self.events.live.len() as i64),
            "streams_live" => {
                Some(self.streams.live.values().filter(|s| created(s.kind)).count() as i64)
            }
            "kernel_start" | "kernel_end" => {
                let (finish, length) = self.thread().last_kernel.clone()?;
                Some(wall(finish.time()? - if name == "kernel_start" { length } else { 0 }))
            }
            _ if let Some(Ok(index)) = name.strip_prefix("nvml_calls.").map(str::parse) => {
                Some(self.nvml_calls.get(&index).copied().unwrap_or(0))
            }
            _ => is_count.then(|| self.counts.get(name).copied().unwrap_or(0)),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn simSet(name: *const c_char, value: i64) {
    let mut world = world();
    // A setting must not change the periods that are over.
    (0..world.gpus.len()).for_each(|index| world.sample_utilization(index));
    // SAFETY: the caller passes a C string.
    world.set(&unsafe { CStr::from_ptr(name) }.to_string_lossy(), value);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn simGet(name: *const c_char) -> i64 {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    world().get(&name).unwrap_or_else(|| undefined(format_args!("{name:?} has no value")))
}

/// Stops a stream, as a kernel that never ends would, until `release` is set.
#[unsafe(no_mangle)]
extern "C" fn simHold(stream: Handle) -> Code {
    call("simHold", |world| {
        let (stream, hold) = (world.stream(stream)?, world.schedule.hold());
        world.enqueue(stream, 0, Some(hold)).map(drop)
    })
}
