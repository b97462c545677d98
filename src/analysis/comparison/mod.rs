//! What changed between two runs.

mod report;
mod slowdown;
mod timers;

use serde::Serialize;

pub use slowdown::{GateOutcome, Slowdown};

use super::snapshot::{DeviceSummary, Summary};
use super::verdict::Verdict;
use timers::{TimerPair, largest_growth, timer_pairs};

/// A slowdown that is within its noise counts as none only if it cannot be larger than this.
const SLIGHT_SLOWDOWN: f64 = 0.05;

/// What changed from one run to another; from [`Summary::compare`]. `Display` prints a report.
///
/// # Method
///
/// The [warm-up](crate::Builder::warm_up), and all that came before it, is in no time that is compared.
///
/// **With steps**, what is judged is the time for an item if both runs count items, and otherwise the
/// time of a step. No timer decides, because one can grow only because another has shrunk, as a wait
/// does. The confidence interval comes from how up to 32 stretches of each run differ.
///
/// **With no steps**, the rate may be only that of the traffic. So what is judged is the timer that
/// grew most, for each item if both runs count items and otherwise for each call. Its growth is taken as
/// a share of the total of the old run's longest timer, on that clock or the GPU's. If the rate of items
/// moved the other way by more than the threshold, we cannot tell.
///
/// A timer is **listed**, on each clock, if its time changed by 4 standard errors, by 2% of itself and
/// by 0.5% of a step. So a timer that is called more often counts, as does one that only one run has.
/// Its longest span is left out, so that a single stall is no change. From 5% of a step, only the
/// steadier run's error counts, so that a few long stalls do not hide behind their own noise.
///
/// # Blind spots
///
/// - The noise is that within each run. Two machines, or a busy one, can differ by more than the
///   threshold, so find yours by comparing two runs of the same code.
/// - With no steps there is no warm-up, so call [`reset`](crate::Handle::reset) after yours. A timer
///   that waits for requests is slower under lighter traffic.
/// - In files before version 7, each timer's longest spans are taken for its warm-up, and the steps are
///   taken to be independent, which can make the interval too narrow.
/// - Files of versions 1 and 2 have no verdict, and their rates count steps as the host ended them.
///   If the host ran far ahead of the GPU, their step is too short; their GPU times are right.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The figure that is judged. It is absent if the runs have nothing in common to judge them by.
    pub judged: Option<Slowdown>,
    /// Whether that is of the time for an item, which both runs count.
    pub is_per_item: bool,
    /// The seconds of one step, if both runs have a rate.
    pub step: Option<Change>,
    /// Whether that change is beyond the noise of the steps.
    pub is_step_beyond_noise: bool,
    /// Whether either run has steps, but they do not both have a rate of them. A run has none until its GPU
    /// has finished a step after the warm-up.
    pub lacks_a_rate: bool,
    /// Whether the timers' times are for each step. If either run has none, they are for each call.
    pub is_per_step: bool,
    /// The timers that changed beyond their noise, the largest change first.
    pub timers: Vec<TimerChange>,
    /// How many timers both runs have.
    pub timers_in_common: usize,
    /// Items per second, if both runs count them.
    pub items_per_second: Option<Change>,
    /// The most resident memory of the process, in bytes.
    pub peak_host_memory: Option<Change>,
    /// The most that was allocated on any one device, by the pool and added allocators.
    pub peak_allocated: Option<Change>,
    /// Likewise, the most that they held.
    pub peak_reserved: Option<Change>,
    /// The most in use on any one device, by all processes.
    pub peak_used: Option<Change>,
    /// The old run's verdict, if it has one.
    pub old_verdict: Option<Verdict>,
    /// The new run's.
    pub new_verdict: Option<Verdict>,
}

/// One figure in two runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// In the old run.
    pub old: f64,
    /// In the new run.
    pub new: f64,
}

/// A timer that changed on one clock.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TimerChange {
    /// The spans' name.
    pub name: String,
    /// Whether the times are the GPU's, and not the host's.
    pub is_gpu_time: bool,
    /// Its seconds for each step or call, without its longest span. They are 0 in a run that lacks it.
    pub seconds: Change,
    /// The difference as a fraction of the old step. With no steps, it is of the total of the old
    /// run's longest timer on that clock or the GPU's.
    pub share: f64,
}

impl Change {
    /// How much larger the new figure is, as a fraction of the old. It is absent if that was 0.
    pub fn growth(self) -> Option<f64> {
        Some(self.new / self.old - 1.0).filter(|growth| growth.is_finite())
    }
}

impl Summary {
    /// What changed from this run to a `new` one.
    ///
    /// ```no_run
    /// use tracing_gpu::{GateOutcome, Summary};
    ///
    /// let comparison = Summary::read("yesterday.json")?.compare(&Summary::read("today.json")?);
    /// assert_eq!(comparison.outcome(0.05), GateOutcome::NoRegression, "{comparison}");
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn compare(&self, new: &Self) -> Comparison {
        let runs = [self, new];
        let both = |figure: &dyn Fn(&Self) -> Option<f64>| {
            Some(Change { old: figure(self)?, new: figure(new)? })
        };
        let peak = |of: fn(&DeviceSummary) -> Option<u64>| {
            both(&|run| Some(run.devices.iter().filter_map(of).max()? as f64))
        };
        let step = both(&|run| Some(run.throughput?.steps_per_second?.recip()));
        let items_per_second = both(&|run| run.throughput?.items_per_second);
        let item = both(&|run| Some(run.throughput?.items_per_second?.recip()))
            .filter(|item| (item.old + item.new).is_finite());
        let has_steps = runs.map(|run| run.throughput.is_some_and(|work| work.steps > 0));
        let (is_per_step, lacks_a_rate) =
            (has_steps == [true; 2], has_steps != [false; 2] && step.is_none());
        let pairs = timer_pairs(runs, is_per_step);
        let mut timers = Vec::from_iter(pairs.iter().filter_map(TimerPair::change));
        timers.sort_by(|a, b| b.share.abs().total_cmp(&a.share.abs()));
        let timers_in_common = self.timers.iter().filter(|t| new.timer(&t.name).is_some()).count();

        let of_a_step = step.map(|step| Slowdown::of_rate(runs, step, |noise| noise.step));
        let judged = match (of_a_step, item) {
            // A run that is compared with itself has no sampling error.
            _ if self == new && timers_in_common > 0 => Some(Slowdown::NONE),
            _ if lacks_a_rate => None,
            (Some(_), Some(item)) => Some(Slowdown::of_rate(runs, item, |noise| noise.item)),
            (Some(of_a_step), None) => Some(of_a_step),
            (None, _) => {
                largest_growth(&pairs, item.and(both(&|run| Some(run.throughput?.items as f64))))
            }
        };
        Comparison {
            judged,
            is_per_item: item.is_some(),
            is_step_beyond_noise: of_a_step.is_some_and(Slowdown::is_beyond_noise),
            lacks_a_rate,
            timers_in_common,
            items_per_second,
            peak_host_memory: both(&|run| Some(run.peak_host_memory? as f64)),
            peak_allocated: peak(|device| device.peak_allocated),
            peak_reserved: peak(|device| device.peak_reserved),
            peak_used: peak(|device| device.peak_used),
            old_verdict: self.verdict.clone(),
            new_verdict: new.verdict.clone(),
            step,
            is_per_step,
            timers,
        }
    }
}

impl Comparison {
    /// Whether the new run is slower by more than `threshold`, a fraction such as 0.05. We cannot tell
    /// if the confidence interval of the [judged](Self::judged) figure includes the threshold.
    pub fn outcome(&self, threshold: f64) -> GateOutcome {
        let outcome = self.judged.map_or(GateOutcome::CannotTell, |own| own.against(threshold));
        match (outcome, self.slowdown_of_stepless_items()) {
            (GateOutcome::NoRegression, Some(of_items)) if of_items > threshold => {
                GateOutcome::CannotTell
            }
            (GateOutcome::Regression, Some(of_items)) if of_items < -threshold => {
                GateOutcome::CannotTell
            }
            _ => outcome,
        }
    }

    /// The [judged](Self::judged) figure as one number: 0 if it is within its noise, and negative if the
    /// new run is faster. It is absent if the runs cannot be compared, or if that noise could hide a
    /// slowdown of 5%. For a gate, use [`outcome`](Self::outcome).
    pub fn slowdown(&self) -> Option<f64> {
        let judged = self.judged?;
        if judged.is_beyond_noise() {
            return Some(judged.estimate);
        }
        (self.outcome(SLIGHT_SLOWDOWN) == GateOutcome::NoRegression).then_some(0.0)
    }

    /// With no steps, this may be a change of the traffic as well as of the program.
    fn slowdown_of_stepless_items(&self) -> Option<f64> {
        let rates = self.items_per_second.filter(|_| self.step.is_none())?;
        Some(rates.old / rates.new - 1.0)
    }
}
