//! The driver's buffer of utilisation samples, and the three calls that read it.
//!
//! NVML documents the range of the period and that the percents are whole. It is silent on the
//! buffer's size, on rounding, on gaps and on lag, so percents are rounded down and the rest is set.

use std::collections::VecDeque;

use super::{Card, INSUFFICIENT_SIZE, INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED, ask};
use crate::abi::{Code, Handle, Out, Outcome, give};
use crate::clock::{now, wall};
use crate::schedule::Finish;
use crate::world::World;

/// The longest that NVML documents.
const PERIOD_NS: i64 = 1_000_000_000;
const SAMPLES_KEPT: i64 = 100;
/// The driver was sampling before this process started.
const PERIODS_BEFORE_START: i64 = 3;

/// One card's kernels, and the samples that have been made of them.
#[derive(Default)]
pub struct Meter {
    /// The finish and length of each kernel that is not wholly in a sample yet.
    kernels: Vec<(Finish, u64)>,
    samples: VecDeque<Sample>,
    sampled_until: Option<i64>,
}

struct Sample {
    /// From this host time on, NVML shows it.
    appears: i64,
    /// Microseconds since 1970.
    stamp: u64,
    own_percent: u32,
    other_percent: u32,
}

impl Sample {
    /// Processes take turns on a card, so their shares add up.
    fn percent(&self) -> u32 {
        (self.own_percent + self.other_percent).min(100)
    }
}

impl Meter {
    pub fn add_kernel(&mut self, finish: Finish, length: u64) {
        self.kernels.push((finish, length));
    }

    /// For how long at least one kernel ran in a period. Periods must be asked for in order.
    fn take_busy_time(&mut self, from: i64, until: i64) -> i64 {
        let run = |(finish, length): &(Finish, u64)| {
            finish.time().map(|end| ((end - length) as i64, end as i64))
        };
        let mut runs: Vec<_> = self.kernels.iter().filter_map(run).collect();
        runs.sort_unstable();
        let (mut busy, mut counted) = (0, from);
        for (start, end) in runs {
            busy += (end.min(until) - start.max(counted)).max(0);
            counted = counted.max(end);
        }
        self.kernels.retain(|kernel| run(kernel).is_none_or(|(_, end)| end > until));
        busy
    }
}

impl World {
    /// Samples every period that has ended. Nothing can be added to those, since work that is
    /// launched or released from now on also starts from now on.
    pub fn sample_utilization(&mut self, index: usize) {
        let period = self.setting("sample_period_ns").unwrap_or(PERIOD_NS);
        let mut from =
            self.gpus[index].meter.sampled_until.unwrap_or(-PERIODS_BEFORE_START * period);
        while from + period <= now() as i64 {
            let until = from + period;
            let [lag, stamp_lag, stamp_error] = ["sample_lag_ns", "stamp_lag_ns", "stamp_error_ns"]
                .map(|name| self.setting(name).unwrap_or(0));
            let other_percent = self.setting(&format!("other_percent.{index}")).unwrap_or(0) as u32;
            let kept = self.setting("samples_kept").unwrap_or(SAMPLES_KEPT) as usize;
            let gain = self.setting("utilization_gain").unwrap_or(100);
            let meter = &mut self.gpus[index].meter;
            let own_percent = (meter.take_busy_time(from, until) * gain / period) as u32;
            meter.samples.push_back(Sample {
                appears: until + lag.max(stamp_lag),
                stamp: (wall(0) + until + stamp_lag + stamp_error) as u64 / 1000,
                own_percent,
                other_percent,
            });
            let present = now() as i64;
            let shown = meter.samples.iter().filter(|sample| sample.appears <= present).count();
            meter.samples.drain(..shown.saturating_sub(kept));
            (meter.sampled_until, from) = (Some(until), until);
        }
    }
}

impl Card<'_> {
    /// Oldest first.
    fn samples_since(&self, stamp: u64) -> Outcome<Vec<&Sample>> {
        if self.gpu.has_mig {
            return Err(NOT_SUPPORTED);
        }
        let (all, now) = (self.gpu.meter.samples.iter(), now() as i64);
        Ok(all.filter(|sample| sample.appears <= now && sample.stamp > stamp).collect())
    }
}

/// The percentages of kernels and of memory traffic.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(handle: Handle, rates: Out<[u32; 2]>) -> Code {
    ask("nvmlDeviceGetUtilizationRates", handle, |card| {
        give(rates, [card.samples_since(0)?.last().map_or(0, |sample| sample.percent()), 12])
    })
}

#[repr(C)]
struct CardSample {
    stamp: u64,
    percent: u32,
    /// The rest of a union, which a reader of the wrong member would take in.
    undefined: u32,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetSamples(
    handle: Handle,
    kind: u32,
    last_seen: u64,
    value_type: Out<u32>,
    count: Option<&mut u32>,
    buffer: *mut CardSample,
) -> Code {
    const GPU_UTILIZATION: u32 = 1;
    const UNSIGNED_INT: u32 = 1;
    ask("nvmlDeviceGetSamples", handle, |card| {
        let count = count.filter(|room| buffer.is_null() || **room > 0).ok_or(INVALID_ARGUMENT)?;
        if kind != GPU_UTILIZATION {
            return Err(NOT_SUPPORTED);
        }
        let mut samples = card.samples_since(last_seen)?;
        if card.world.setting("idle_samples") == Some(0) {
            samples.retain(|sample| sample.percent() > 0);
        }
        if samples.is_empty() {
            return Err(NOT_FOUND);
        }
        if !buffer.is_null() {
            samples.truncate(*count as usize);
            for (index, sample) in samples.iter().enumerate() {
                let (stamp, percent) = (sample.stamp, sample.percent());
                // SAFETY: NVML's contract gives `buffer` room for `count` samples.
                unsafe { buffer.add(index).write(CardSample { stamp, percent, undefined: !0 }) };
            }
        }
        *count = samples.len() as u32;
        give(value_type, UNSIGNED_INT)
    })
}

#[repr(C)]
struct ProcessSample {
    pid: u32,
    stamp: u64,
    percent: u32,
    memory_encoder_and_decoder: [u32; 3],
}

/// One record for each process that was busy since `last_seen`, with its mean over that time.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetProcessUtilization(
    handle: Handle,
    buffer: *mut ProcessSample,
    count: Option<&mut u32>,
    last_seen: u64,
) -> Code {
    ask("nvmlDeviceGetProcessUtilization", handle, |card| {
        let (count, samples) = (count.ok_or(INVALID_ARGUMENT)?, card.samples_since(last_seen)?);
        let record = |pid, share: fn(&Sample) -> u32| {
            let stamp = samples.iter().rfind(|sample| share(sample) > 0)?.stamp;
            let sum: u32 = samples.iter().map(|sample| share(sample)).sum();
            let percent = sum.div_ceil(samples.len() as u32);
            Some(ProcessSample { pid, stamp, percent, memory_encoder_and_decoder: [0; 3] })
        };
        let records = match card.mps_server() {
            Some(server) => [record(server, Sample::percent), None],
            None => [
                record(card.other_pid(), |sample| sample.other_percent),
                record(card.own_pid(), |sample| sample.own_percent),
            ],
        };
        let records: Vec<_> = records.into_iter().flatten().collect();
        if records.is_empty() {
            return Err(NOT_FOUND);
        }
        let room = std::mem::replace(count, records.len() as u32);
        if buffer.is_null() || room < *count {
            return Err(INSUFFICIENT_SIZE);
        }
        // SAFETY: NVML's contract gives `buffer` room for `room` records, and there are no more.
        unsafe { buffer.copy_from_nonoverlapping(records.as_ptr(), records.len()) };
        Ok(())
    })
}
