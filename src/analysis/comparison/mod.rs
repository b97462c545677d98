//! What changed between two runs.

mod report;

use std::collections::BTreeSet;
use std::f64::consts::SQRT_2;

use serde::Serialize;

use super::noise::{Estimate, SIGNIFICANCE, step_length, steps};
use super::snapshot::{DeviceSummary, Summary, TimerSummary};
use super::verdict::Verdict;
use crate::base::names::STEP;

/// Two runs of the same program differ by this much of a timer, however steady each of them is.
const RUN_TO_RUN: f64 = 0.02;
/// A smaller fraction of a step, or of a service's time, is not worth a line.
const SMALLEST_SHARE: f64 = 0.005;

/// From this fraction on, a change is held only against the noise of the steadier run. A few long
/// stalls would otherwise hide behind the noise that they make themselves.
const LARGE_SHARE: f64 = 0.05;

/// What changed from one run to another; from [`Summary::compare`]. `Display` prints a report.
///
/// # Method
///
/// A timer is listed, on each clock, if its time for each step changed by 4 standard errors, by 2%
/// of itself and by 0.5% of a step. Its longest span is left out, since that is often a warm-up. So
/// a timer that is called more often counts, as does one that only one run has. From 5% of a step,
/// only the steadier run's error counts, so that a few long stalls do not hide behind their own
/// noise.
///
/// The regression goes by the time of a step, because a timer can grow only because another has
/// shrunk, as a wait does. That time must have changed by 2%, and by 4 standard errors or with a
/// listed timer that accounts for half of it. With no steps, timers are compared by the call, and
/// the regression is the largest growth of any, as a share of the total of the old run's longest
/// timer on that clock or the GPU's.
///
/// # Blind spots
///
/// - The noise is that within each run. Two machines, or a busy one, can differ by more than the
///   threshold, so find yours by comparing two runs of the same code.
/// - With no steps, a timer that waits for requests is slower under lighter traffic.
/// - Files of versions 1 and 2 have no verdict, and their rates count steps as the host ended them.
///   If the host ran far ahead of the GPU, their step is too short; their GPU times are right.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The seconds of one step, if both runs have a rate.
    pub step: Option<Change>,
    /// Whether that change is beyond the noise of the steps, or is borne out by a timer's.
    pub is_step_beyond_noise: bool,
    /// Whether only one of the runs has a rate, as when the other's GPU never finished a step.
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
    /// use tracing_gpu::Summary;
    ///
    /// let comparison = Summary::read("yesterday.json")?.compare(&Summary::read("today.json")?);
    /// assert!(comparison.slowdown().is_some_and(|slowdown| slowdown < 0.05), "{comparison}");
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
        let step_of = |run: &Self| Some(run.throughput?.steps_per_second?.recip());
        let step = both(&step_of);
        let is_per_step = runs.iter().all(|run| run.throughput.is_some_and(|work| work.steps > 0));
        let timers = changed_timers(runs, is_per_step);
        Comparison {
            is_step_beyond_noise: step.is_some_and(|step| is_beyond_noise(step, runs, &timers)),
            lacks_a_rate: runs.iter().filter(|run| step_of(run).is_some()).count() == 1,
            timers_in_common: self.timers.iter().filter(|t| new.timer(&t.name).is_some()).count(),
            items_per_second: both(&|run| run.throughput?.items_per_second),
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
    /// How much slower the new run is beyond its noise, as a fraction: 0 for no change, and negative
    /// if it is faster. It is absent if only one run has a rate, or they have neither that nor a timer in common.
    ///
    /// It goes by the time of a step, since a timer can grow only because another has shrunk, as
    /// a wait does. With no steps, it is the largest [share](TimerChange::share) of any timer that
    /// both runs have.
    pub fn slowdown(&self) -> Option<f64> {
        if let Some(step) = self.step {
            return if self.is_step_beyond_noise { step.growth() } else { Some(0.0) };
        }
        let in_both = self.timers.iter().filter(|t| t.seconds.old > 0.0 && t.seconds.new > 0.0);
        let most = in_both.map(|timer| timer.share).reduce(f64::max);
        (self.timers_in_common > 0 && !self.lacks_a_rate).then_some(most.unwrap_or(0.0))
    }
}

fn is_beyond_noise(step: Change, runs: [&Summary; 2], timers: &[TimerChange]) -> bool {
    // A file of an earlier format has only the `step` timer, which leaves out the gaps.
    let error = |run: &Summary| {
        let times = run.step_time.or_else(|| run.timer(STEP)?.host)?;
        Some(times.std_dev? / (times.count as f64).sqrt())
    };
    let seconds = step.new - step.old;
    let errors = error(runs[0]).zip(error(runs[1]));
    let explains =
        |t: &TimerChange| (0.5..=2.0).contains(&((t.seconds.new - t.seconds.old) / seconds));
    seconds.abs() > RUN_TO_RUN * step.old
        && (errors.is_some_and(|errors| is_significant(seconds, seconds / step.old, errors.into()))
            || timers.iter().any(explains))
}

fn is_significant(difference: f64, share: f64, [old, new]: [f64; 2]) -> bool {
    let error = if share.abs() >= LARGE_SHARE { old.min(new) * SQRT_2 } else { old.hypot(new) };
    difference.abs() > SIGNIFICANCE * error
}

fn changed_timers(runs: [&Summary; 2], is_per_step: bool) -> Vec<TimerChange> {
    let names = BTreeSet::from_iter(runs.iter().flat_map(|run| &run.timers).map(|t| &*t.name));
    let clocks = names.into_iter().flat_map(|name| [(name, false), (name, true)]);
    let mut changes = Vec::from_iter(
        clocks.filter_map(|(name, is_gpu_time)| change(runs, name, is_gpu_time, is_per_step)),
    );
    changes.sort_by(|a, b| b.share.abs().total_cmp(&a.share.abs()));
    changes
}

fn change(
    runs: [&Summary; 2],
    name: &str,
    is_gpu_time: bool,
    is_per_step: bool,
) -> Option<TimerChange> {
    let clock = |timer: &TimerSummary| timer.on_clock(is_gpu_time);
    // A timer that is there and lacks this clock has an unknown time, not none.
    let [old, new] = runs.map(|run| match run.timer(name) {
        None => Some(Estimate::default()),
        Some(timer) if is_per_step => Estimate::per_step(run, timer, is_gpu_time),
        Some(timer) => clock(timer).map(Estimate::of_mean),
    });
    let (old, mut new) = (old?, new?);
    let counts = runs.map(|run| Some(clock(run.timer(name)?)?.count));
    if is_per_step && counts[0] == counts[1] {
        // Work at the start comes as often in a run of any length.
        new = new.times(steps(runs[1]) / steps(runs[0]));
    }
    let (difference, seconds) =
        (new.seconds - old.seconds, Change { old: old.seconds, new: new.seconds });
    let share = if is_per_step {
        difference / step_length(runs[0])
    } else {
        // A span around the whole run says only how long that was.
        let clocks =
            runs[0].timers.iter().flat_map(|timer| clock(timer).into_iter().chain(timer.gpu));
        let repeated = clocks.filter(|spans| spans.count > 2);
        let longest = repeated.map(|spans| spans.total).reduce(f64::max)?;
        difference * counts[0].or(counts[1]).filter(|&calls| calls > 2)? as f64 / longest
    };
    let has_changed = is_significant(difference, share, [old.error, new.error])
        && difference.abs() > RUN_TO_RUN * seconds.old
        && (SMALLEST_SHARE..f64::INFINITY).contains(&share.abs());
    has_changed.then(|| TimerChange { name: name.into(), is_gpu_time, seconds, share })
}
