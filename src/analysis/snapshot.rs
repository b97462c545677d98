//! The summary as data.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::active_time::{ActiveTime, CardTime};
use super::layers::LayerSummary;
use super::pace::Throughput;
use super::rate_noise::RateNoise;
use super::samples::Distribution;
use super::saved::State;
use super::totals::{DeviceTotals, MemoryGrowth, SelfTime, ThrottleCounts, TimerTotals, Totals};
use super::verdict::Verdict;
use crate::base::{Error, printable};

/// Statistics of the run, at one moment. `Display` prints them in at most 100 columns, and leaves
/// out `p95` and then `sd` where the names need the room.
///
/// It counts every timer, whether or not its trace was sampled or exported. Times are in seconds and sizes
/// in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The machine's name.
    pub host_name: String,
    /// Since telemetry started or was reset, less pauses, plus that of a loaded state.
    pub run_time: f64,
    /// One row for each timer name, the longest total first.
    pub timers: Vec<TimerSummary>,
    /// The outermost spans of the [adopted](crate::Builder::adopt) models, with those inside them. There
    /// are at most 2,000 in all, 16 deep. From 1,500 on, only a model's blocks get a place, and not their parts.
    #[serde(default)]
    pub layers: Vec<LayerSummary>,
    /// The GPUs that have had a [`Stream`](crate::Stream).
    pub devices: Vec<DeviceSummary>,
    /// The most resident memory that this process was seen to have, in samples a second apart.
    pub peak_host_memory: Option<u64>,
    /// Absent until a step has ended or, with no steps, until there are items.
    pub throughput: Option<Throughput>,
    /// The time from one step's completion to the next one's, after the warm-up. Unlike the `step`
    /// timer, it has the gaps between steps and the work that the GPU finishes later. It leaves out
    /// the steps of any time in which [not all are timed](crate::Builder::time_one_in).
    #[serde(default)]
    pub step_time: Option<Distribution>,
    /// Absent until a step after the warm-up is complete or, with no steps, a GPU span is.
    pub verdict: Option<Verdict>,
    /// The steps that are not in the timers' `after_warm_up`.
    #[serde(default)]
    pub(super) warm_up_steps: u64,
    #[serde(default)]
    pub(super) rate_noise: Option<RateNoise>,
}

impl Summary {
    /// With no recent rate, which totals do not have.
    pub(crate) fn of(
        host_name: String,
        totals: &Totals,
        in_flight: impl Fn(&str) -> InFlight,
    ) -> Self {
        let Totals { run_time, peak_host_memory, work, .. } = *totals;
        // A run that never got past its warm-up has nothing else to go by.
        let is_past_warm_up = work.steps > work.warm_up_steps;
        let row = |(name, timer): (&String, &TimerTotals)| {
            let row = TimerSummary::of(name, timer, in_flight(name), run_time)?;
            let after_warm_up = is_past_warm_up.then(|| timer.after_warm_up()).flatten();
            Some(TimerSummary { after_warm_up: after_warm_up.map(Box::new), ..row })
        };
        let mut timers = Vec::with_capacity(totals.timers.len());
        timers.extend(totals.timers.iter().filter_map(row));
        timers.sort_by_cached_key(|timer| std::cmp::Reverse(timer.longest_total().to_bits()));
        let mut devices: Vec<_> = totals.devices.iter().map(DeviceSummary::of).collect();
        devices.sort_by_key(|device| device.ordinal);
        let throughput = Throughput::of(&totals.work, run_time, Default::default());
        let (step_time, verdict) = (totals.step_times.distribution(), Verdict::of(&totals.verdict));
        Self {
            host_name,
            run_time,
            timers,
            layers: LayerSummary::of_model(&totals.layers),
            devices,
            peak_host_memory,
            throughput,
            step_time,
            verdict,
            warm_up_steps: if is_past_warm_up { work.warm_up_steps } else { 0 },
            rate_noise: totals.stretches.noise(work.after_warm_up.steps),
        }
    }

    /// The summary of a [saved state](crate::Handle::save_state). It needs no running telemetry.
    ///
    /// # Errors
    ///
    /// As [`Handle::load_state`](crate::Handle::load_state).
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let state = State::read(path).map_err(|cause| Error::State { path: path.into(), cause })?;
        Ok(Self::of(state.host_name, &state.totals, |_| InFlight::default()))
    }

    /// The row of the spans called `name`.
    pub fn timer(&self, name: &str) -> Option<&TimerSummary> {
        self.timers.iter().find(|timer| timer.name == name)
    }

    /// How many closed spans are still waiting for their GPU time.
    pub fn pending(&self) -> u64 {
        self.timers.iter().map(|timer| timer.pending).sum()
    }

    /// The totals of `names` on one line, in milliseconds, each divided by `divisor`:
    /// `time (ms) | load: 1.20 | forward: 0.11 (gpu 7.45)`.
    ///
    /// A total that is not known is shown as `-`, as are all if `divisor` is 0.
    pub fn line(&self, names: &[&str], divisor: u64) -> String {
        line_of_timers(names.iter().map(|&name| (name, self.timer(name).cloned())), divisor)
    }
}

pub fn line_of_timers<'a>(
    timers: impl Iterator<Item = (&'a str, Option<TimerSummary>)>,
    divisor: u64,
) -> String {
    let total = |clock: Option<Distribution>| {
        clock
            .filter(|_| divisor > 0)
            .map(|clock| format!("{:.2}", clock.total * 1e3 / divisor as f64))
    };
    timers.fold("time (ms)".into(), |line, (name, timer)| {
        let (host, gpu) =
            timer.as_ref().map(|timer| (total(timer.host), total(timer.gpu))).unwrap_or_default();
        let part = timer.and_then(|timer| timer.timed_part()).map(|part| format!(", {part} timed"));
        let gpu = gpu.map(|gpu| format!(" (gpu {gpu}{})", part.unwrap_or_default()));
        let gpu = gpu.unwrap_or_default();
        format!("{line} | {}: {}{gpu}", printable(name), host.as_deref().unwrap_or("-"))
    })
}

/// Statistics of the spans that share a name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TimerSummary {
    /// The spans' name, or their `otel.name` field.
    pub name: String,
    /// Host time, from a span's creation to its last exit, if any span has closed.
    pub host: Option<Distribution>,
    /// The time for which its spans held a stream, if any has.
    pub gpu: Option<Distribution>,
    /// The part of the host total in which its thread was in no other timer inside it. Adopted calls
    /// that were left out are no timers, so the span around them has their time here. Totals from a
    /// state before version 6 have none.
    #[serde(default)]
    pub host_self_time: Option<f64>,
    /// Likewise for the `gpu` total, and without the time that it shared with another thread's timer.
    #[serde(default)]
    pub gpu_self_time: Option<f64>,
    /// The host total as a fraction of the run time. Spans that overlap can take it above 1.
    pub host_share: Option<f64>,
    /// The fraction of the run time for which it held a stream, with the timers inside it. Its spans
    /// that overlap on one stream count once, and time that it shared with another thread's timer not
    /// at all. Several streams can take it above 1. It is absent if spans were `skipped`.
    pub gpu_share: Option<f64>,
    /// That held time, and how much of it the GPU had work. It includes what open spans have held up to
    /// the end of the last span inside them.
    #[serde(default)]
    pub gpu_active: Option<ActiveTime>,
    /// The same for each card, by `hw.id`.
    #[serde(default)]
    pub devices: BTreeMap<String, ActiveTime>,
    /// The host time so far of the spans that are still open, if any is.
    pub running: Option<f64>,
    /// Closed spans that are still waiting for their GPU time.
    pub pending: u64,
    /// Spans that were on a stream and could not be timed there.
    pub untimed: u64,
    /// Spans that were on a stream, and that [`time_one_in`](crate::Builder::time_one_in) left
    /// untimed there. They are in `host`, and not in `gpu`.
    #[serde(default)]
    pub skipped: u64,
    /// From the spans' `io.sent` fields and [`Handle::add_bytes`](crate::Handle::add_bytes).
    pub bytes_sent: u64,
    /// Likewise, from `io.received`.
    pub bytes_received: u64,
    /// Bytes in both directions per second of GPU time, or of host time if the spans are on no
    /// stream. Spans without their GPU time count as taking the mean.
    pub bandwidth: Option<f64>,
    /// Present if the row has [adopted](crate::Builder::adopt) spans of which only one in so many was
    /// timed. Its counts and totals are then those of the sample, and its shares are scaled up to all calls.
    #[serde(default)]
    pub sampled_one_in: Option<u64>,
    /// How many adopted entries were not timed.
    #[serde(default)]
    pub left_out: u64,
    /// The sum of its spans' `gpu.memory.change`, if any had `gpu.memory.track`.
    #[serde(default)]
    pub memory_change: Option<i64>,
    /// Present if that memory keeps growing, as in a leak.
    #[serde(default)]
    pub memory_growth: Option<MemoryGrowth>,
    /// `host` and `gpu` without the spans of the warm-up, if it had any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) after_warm_up: Option<Box<[Option<Distribution>; 2]>>,
}

impl TimerSummary {
    /// `None` if there is nothing to tell.
    pub(crate) fn of(
        name: &str,
        totals: &TimerTotals,
        in_flight: InFlight,
        run_time: f64,
    ) -> Option<Self> {
        let InFlight { pending, running } = in_flight;
        let TimerTotals { untimed, skipped, bytes_sent, bytes_received, left_out, .. } = *totals;
        let (host, gpu) = (totals.host.distribution(), totals.gpu.distribution());
        let one_in = host.map(|host| (left_out.count as f64 / host.count as f64).ceil() as u64);
        let one_in = one_in.filter(|_| left_out.count > 0).map(|others| others.saturating_add(1));
        let share = |seconds: f64, of_sample: f64| {
            Some((seconds + left_out.seconds(of_sample)?) / run_time).filter(|own| own.is_finite())
        };
        let self_time = |clock: Option<Distribution>, own: SelfTime| {
            clock.filter(|clock| clock.count == own.count).and(Some(own.total))
        };
        let held = gpu.filter(|_| skipped == 0).map(|gpu| (gpu.total - totals.surplus).max(0.0));
        let mut on_all_cards = CardTime::default();
        totals.devices.values().for_each(|&time| on_all_cards += time);
        let cards = totals.devices.iter();
        let seconds = match gpu {
            Some(gpu) => host.map(|host| gpu.mean * host.count as f64),
            // Their host time is only that of the launch.
            None if pending > 0 || untimed > 0 || skipped > 0 => None,
            None => host.map(|host| host.total),
        };
        let bandwidth =
            seconds.map(|seconds| (bytes_sent as f64 + bytes_received as f64) / seconds);
        (!totals.is_empty() || pending > 0 || running.is_some()).then(|| Self {
            name: name.to_owned(),
            host_share: host.and_then(|host| share(host.total, left_out.host)),
            gpu_share: held.and_then(|held| share(held, left_out.gpu)),
            host_self_time: self_time(host, totals.host_self),
            gpu_self_time: self_time(gpu, totals.gpu_self),
            gpu_active: on_all_cards.summary(),
            devices: cards.filter_map(|(id, time)| Some((id.clone(), time.summary()?))).collect(),
            bandwidth: bandwidth.filter(|bandwidth| bandwidth.is_normal()),
            host,
            gpu,
            running,
            pending,
            untimed,
            skipped,
            bytes_sent,
            bytes_received,
            sampled_one_in: totals.sampled_one_in.or(one_in),
            left_out: left_out.count,
            memory_change: totals.memory_change,
            memory_growth: totals.memory_growth,
            after_warm_up: None,
        })
    }

    /// How many of its spans the GPU figures cover, as in `3 of 30`, if any were skipped.
    pub(super) fn timed_part(&self) -> Option<String> {
        let timed = self.gpu.map_or(0, |gpu| gpu.count);
        let all = timed.saturating_add(self.skipped).saturating_add(self.untimed);
        (self.skipped > 0).then(|| format!("{timed} of {all}"))
    }

    /// It is never negative, so its bits are in its order.
    fn longest_total(&self) -> f64 {
        self.host.iter().chain(&self.gpu).map(|clock| clock.total).fold(0.0, f64::max)
    }
}

/// What was seen of one GPU while it had a [`Stream`](crate::Stream), in samples a second apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceSummary {
    /// Its `hw.id`.
    pub id: String,
    /// As the driver names it.
    pub name: String,
    /// CUDA's number for it.
    pub ordinal: usize,
    /// In degrees Celsius, from NVML.
    pub temperature: Option<Distribution>,
    /// The most memory in use on the whole device, by all processes, from NVML.
    pub peak_used: Option<u64>,
    /// As in [`Memory`](crate::Memory). It is the pool's own mark, so it misses no peak.
    pub peak_allocated: Option<u64>,
    /// Likewise.
    pub peak_reserved: Option<u64>,
    /// For each `gpu.throttle.reason` that was seen, the fraction of the samples that had it. It is
    /// absent if NVML never said.
    #[serde(default)]
    pub throttled: Option<BTreeMap<String, f64>>,
    /// For how long any span held any of its streams, and how much of that it had work.
    #[serde(default)]
    pub active: Option<ActiveTime>,
}

impl DeviceSummary {
    fn of((id, totals): (&String, &DeviceTotals)) -> Self {
        let DeviceTotals { ordinal, peak_used, peak_allocated, peak_reserved, .. } = *totals;
        let ThrottleCounts { readings, reasons } = &totals.throttle;
        let share =
            |(reason, count): (&String, &u64)| (reason.clone(), *count as f64 / *readings as f64);
        Self {
            id: id.clone(),
            name: totals.name.clone(),
            temperature: totals.temperature.distribution(),
            throttled: (*readings > 0).then(|| reasons.iter().map(share).collect()),
            active: totals.time.summary(),
            ordinal,
            peak_used,
            peak_allocated,
            peak_reserved,
        }
    }
}

/// The spans of a name that are not in its totals yet.
#[derive(Clone, Copy, Default)]
pub struct InFlight {
    pub pending: u64,
    pub running: Option<f64>,
}
