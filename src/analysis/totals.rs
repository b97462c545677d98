//! The figures that add up across readings and restarts. Their serial form is the saved state.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::active_time::CardTime;
use super::layers::LayerTotals;
use super::names::row_in;
use super::rate_noise::Stretches;
use super::samples::{Distribution, Samples};
use super::verdict::Evidence;
use crate::base::is_zero;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    /// A length and not a start, so that the time between two runs is not counted.
    pub run_time: f64,
    pub peak_host_memory: Option<u64>,
    pub work: Work,
    pub timers: BTreeMap<String, TimerTotals>,
    /// By `hw.id`.
    pub devices: BTreeMap<String, DeviceTotals>,
    /// The time from each step's completion to the next one's, after the warm-up.
    #[serde(default, skip_serializing_if = "Samples::is_empty")]
    pub step_times: Samples,
    #[serde(default, skip_serializing_if = "Stretches::is_empty")]
    pub stretches: Stretches,
    #[serde(default, skip_serializing_if = "Evidence::is_empty")]
    pub verdict: Evidence,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<LayerTotals>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TimerTotals {
    pub host: Samples,
    pub gpu: Samples,
    /// The parts of those two that began before the first step after the warm-up.
    #[serde(default, skip_serializing_if = "Samples::is_empty")]
    pub warm_up_host: Samples,
    #[serde(default, skip_serializing_if = "Samples::is_empty")]
    pub warm_up_gpu: Samples,
    pub untimed: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sampled_one_in: Option<u64>,
    /// The part of the `gpu` total that may be another timer's, or that is in it twice.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub surplus: f64,
    /// By `hw.id`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub devices: BTreeMap<String, CardTime>,
    #[serde(default, skip_serializing_if = "SelfTime::is_empty")]
    pub host_self: SelfTime,
    #[serde(default, skip_serializing_if = "SelfTime::is_empty")]
    pub gpu_self: SelfTime,
    #[serde(default, skip_serializing_if = "LeftOut::is_empty")]
    pub left_out: LeftOut,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_change: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_growth: Option<MemoryGrowth>,
}

/// The self time of so many spans. Those from a file of an older format have none.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SelfTime {
    pub count: u64,
    pub total: f64,
}

/// The adopted entries that were not timed. The rest are weighted sums over those that were, less the
/// cost of timing, which give the mean that these are counted at.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LeftOut {
    pub count: u64,
    pub weight: f64,
    pub host: f64,
    pub gpu: f64,
    /// The part of `gpu` that may yet turn out to be the cost of timing. Only a live row has any.
    #[serde(skip)]
    pub delay: f64,
}

/// What a timer's latest spans have left allocated, while the device's allocated memory rose with it.
///
/// Those spans are about the later half of at least eight. Memory must have risen all through them, by
/// at least half of `bytes`. So a forward pass whose activations are freed later is not growing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryGrowth {
    /// How many spans that is.
    pub spans: u64,
    /// The sum of their `gpu.memory.change`.
    pub bytes: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeviceTotals {
    pub name: String,
    pub ordinal: usize,
    pub temperature: Samples,
    pub peak_used: Option<u64>,
    pub peak_allocated: Option<u64>,
    pub peak_reserved: Option<u64>,
    #[serde(default)]
    pub throttle: ThrottleCounts,
    #[serde(default, skip_serializing_if = "CardTime::is_empty")]
    pub time: CardTime,
}

/// How many readings there were, and how many of them had each reason.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ThrottleCounts {
    pub readings: u64,
    pub reasons: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Work {
    pub steps: u64,
    pub items: u64,
    pub epoch: Option<u64>,
    /// How many of the steps were of a warm-up. The others are in `after_warm_up` once they are complete.
    #[serde(default)]
    pub warm_up_steps: u64,
    pub after_warm_up: Stretch,
}

/// Consecutive steps, with the gaps between them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Stretch {
    pub steps: u64,
    pub items: u64,
    pub seconds: f64,
}

impl Totals {
    /// Adds what came after.
    pub fn append(&mut self, later: &Self) {
        self.run_time += later.run_time;
        self.peak_host_memory = self.peak_host_memory.max(later.peak_host_memory);
        self.work.append(&later.work);
        self.step_times.merge(&later.step_times);
        self.stretches.append(&later.stretches);
        self.verdict.append(&later.verdict);
        LayerTotals::merge_trees(&mut self.layers, &later.layers);
        for (name, timer) in &later.timers {
            row_in(&mut self.timers, name).merge(timer);
        }
        for (id, device) in &later.devices {
            self.devices.entry(id.clone()).or_default().append(device);
        }
    }
}

impl TimerTotals {
    pub fn is_empty(&self) -> bool {
        let counts = [self.untimed, self.skipped, self.bytes_sent, self.bytes_received];
        self.host.is_empty() && self.gpu.is_empty() && counts == [0; 4]
    }

    /// The host's and the GPU's times without the warm-up, if that had any.
    pub fn after_warm_up(&self) -> Option<[Option<Distribution>; 2]> {
        let clocks = [(&self.host, &self.warm_up_host), (&self.gpu, &self.warm_up_gpu)];
        let has_any = clocks.iter().any(|(_, warm_up)| !warm_up.is_empty());
        has_any.then(|| clocks.map(|(all, warm_up)| all.without(warm_up).distribution()))
    }

    pub fn add_bytes(&mut self, sent: u64, received: u64) {
        self.bytes_sent = self.bytes_sent.saturating_add(sent);
        self.bytes_received = self.bytes_received.saturating_add(received);
    }

    pub fn add_memory_change(&mut self, bytes: i64) {
        self.memory_change = Some(self.memory_change.unwrap_or(0).saturating_add(bytes));
    }

    /// `other` is the later one.
    pub fn merge(&mut self, other: &Self) {
        self.host_self.merge(other.host_self);
        self.gpu_self.merge(other.gpu_self);
        self.left_out.merge(&other.left_out);
        if let Some(bytes) = other.memory_change {
            self.add_memory_change(bytes);
            self.memory_growth = None;
        }
        self.memory_growth = other.memory_growth.or(self.memory_growth);
        self.host.merge(&other.host);
        self.gpu.merge(&other.gpu);
        self.warm_up_host.merge(&other.warm_up_host);
        self.warm_up_gpu.merge(&other.warm_up_gpu);
        self.untimed = self.untimed.saturating_add(other.untimed);
        self.skipped = self.skipped.saturating_add(other.skipped);
        self.sampled_one_in = self.sampled_one_in.max(other.sampled_one_in);
        self.surplus += other.surplus;
        for (id, &time) in &other.devices {
            *self.devices.entry(id.clone()).or_default() += time;
        }
        self.add_bytes(other.bytes_sent, other.bytes_received);
    }
}

impl SelfTime {
    fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn add(&mut self, total: f64) {
        self.merge(Self { count: 1, total });
    }

    fn merge(&mut self, other: Self) {
        (self.count, self.total) =
            (self.count.saturating_add(other.count), self.total + other.total);
    }
}

impl LeftOut {
    fn is_empty(&self) -> bool {
        self.count == 0 && self.weight == 0.0
    }

    pub fn merge(&mut self, other: &Self) {
        self.count = self.count.saturating_add(other.count);
        self.weight += other.weight;
        self.host += other.host;
        self.gpu += other.gpu;
        self.delay += other.delay;
    }

    /// What they took on the clock that has this `sum`, unless no timed entry can stand for them.
    pub fn seconds(&self, sum: f64) -> Option<f64> {
        match self.count {
            0 => Some(0.0),
            count => (self.weight > 0.0).then(|| count as f64 * sum / self.weight),
        }
    }
}

impl DeviceTotals {
    pub fn append(&mut self, later: &Self) {
        (self.name, self.ordinal) = (later.name.clone(), later.ordinal);
        self.temperature.merge(&later.temperature);
        self.time += later.time;
        self.peak_used = self.peak_used.max(later.peak_used);
        self.peak_allocated = self.peak_allocated.max(later.peak_allocated);
        self.peak_reserved = self.peak_reserved.max(later.peak_reserved);
        self.throttle.readings = self.throttle.readings.saturating_add(later.throttle.readings);
        for (reason, count) in &later.throttle.reasons {
            let ours = self.throttle.reasons.entry(reason.clone()).or_default();
            *ours = ours.saturating_add(*count);
        }
    }
}

impl Work {
    pub fn append(&mut self, later: &Self) {
        self.steps = self.steps.saturating_add(later.steps);
        self.items = self.items.saturating_add(later.items);
        self.warm_up_steps = self.warm_up_steps.saturating_add(later.warm_up_steps);
        self.epoch = later.epoch.or(self.epoch);
        self.after_warm_up = self.after_warm_up.and(later.after_warm_up);
    }
}

impl Stretch {
    pub fn and(self, other: Self) -> Self {
        Self {
            steps: self.steps.saturating_add(other.steps),
            items: self.items.saturating_add(other.items),
            seconds: self.seconds + other.seconds,
        }
    }
}
