//! Each timer in two runs: which of them changed, and what that makes of a run with no steps.

use std::collections::BTreeSet;
use std::f64::consts::SQRT_2;

use super::slowdown::{RUN_TO_RUN, Slowdown, margin};
use super::{Change, TimerChange};
use crate::analysis::noise::{Estimate, SIGNIFICANCE, step_length, steps};
use crate::analysis::snapshot::{Summary, TimerSummary};

/// A smaller fraction of a step, or of a service's time, is not worth a line.
const SMALLEST_SHARE: f64 = 0.005;
/// From this fraction on, a change is held only against the noise of the steadier run. A few long
/// stalls would otherwise hide behind the noise that they make themselves.
const LARGE_SHARE: f64 = 0.05;
/// With fewer calls, a timer is a span around the whole run or its start, and has no noise to go by.
const FEWEST_CALLS: u64 = 3;

/// One timer on one clock, in the old run and the new.
pub struct TimerPair<'a> {
    name: &'a str,
    is_gpu_time: bool,
    /// These are for each step, or else for each call.
    times: [Estimate; 2],
    /// How many spans each time rests on, and how many there were on either clock.
    measured: [u64; 2],
    calls: [f64; 2],
    /// The share that one second more of those times would be.
    share_of_a_second: f64,
}

pub fn timer_pairs(runs: [&Summary; 2], is_per_step: bool) -> Vec<TimerPair<'_>> {
    let names = BTreeSet::from_iter(runs.iter().flat_map(|run| &run.timers).map(|t| &*t.name));
    let clocks = names.into_iter().flat_map(|name| [(name, false), (name, true)]);
    clocks.filter_map(|(name, is_gpu)| TimerPair::new(runs, name, is_gpu, is_per_step)).collect()
}

impl<'a> TimerPair<'a> {
    fn new(
        runs: [&Summary; 2],
        name: &'a str,
        is_gpu_time: bool,
        is_per_step: bool,
    ) -> Option<Self> {
        let clock = |timer: &TimerSummary| timer.on_clock(is_gpu_time);
        // A timer that is there and lacks this clock has an unknown time, not none.
        let [old, new] = runs.map(|run| match run.timer(name) {
            None => Some(Estimate::default()),
            Some(timer) if is_per_step => Estimate::per_step(run, timer, is_gpu_time),
            Some(timer) => clock(timer).map(Estimate::of_mean),
        });
        let (old, mut new) = (old?, new?);
        let measured = runs.map(|run| run.timer(name).and_then(clock).map_or(0, |own| own.count));
        let calls = runs.map(|run| run.timer(name).map_or(0.0, |timer| timer.calls(is_gpu_time)));
        let share_of_a_second = if is_per_step {
            // Work at the start or the end comes as often in a run of any length.
            let all_calls = runs.map(|run| Some(run.timer(name)?.host?.count));
            if all_calls[0] == all_calls[1] && calls.contains(&0.0) {
                // One run knows that it was warm-up, which a state of an older format does not.
                return None;
            } else if calls[0] == calls[1] {
                new = new.times(steps(runs[1]) / steps(runs[0]));
            }
            step_length(runs[0]).recip()
        } else {
            let timers = runs[0].timers.iter();
            let clocks = timers.flat_map(|timer| clock(timer).into_iter().chain(timer.gpu));
            let repeated = clocks.filter(|spans| spans.count >= FEWEST_CALLS);
            let longest = repeated.map(|spans| spans.total).reduce(f64::max)?;
            let count = measured.into_iter().find(|&count| count > 0);
            count.filter(|&count| count >= FEWEST_CALLS)? as f64 / longest
        };
        Some(Self { name, is_gpu_time, times: [old, new], measured, calls, share_of_a_second })
    }

    /// It is `None` unless the timer changed beyond its noise.
    pub fn change(&self) -> Option<TimerChange> {
        let [old, new] = self.times;
        let difference = new.seconds - old.seconds;
        let share = difference * self.share_of_a_second;
        let error = match share.abs() >= LARGE_SHARE {
            true => old.error.min(new.error) * SQRT_2,
            false => old.error.hypot(new.error),
        };
        let has_changed = difference.abs() > (SIGNIFICANCE * error).max(RUN_TO_RUN * old.seconds)
            && (SMALLEST_SHARE..f64::INFINITY).contains(&share.abs());
        has_changed.then(|| TimerChange {
            name: self.name.into(),
            is_gpu_time: self.is_gpu_time,
            seconds: Change { old: old.seconds, new: new.seconds },
            share,
        })
    }

    /// Its growth as a share: for each of the runs' `items` if they have any, or else for each call.
    fn growth(&self, items: Option<Change>) -> Option<Slowdown> {
        let samples = self.measured[0].min(self.measured[1]);
        let calls_for_an_item =
            items.map_or(1.0, |items| (self.calls[1] / items.new) / (self.calls[0] / items.old));
        let (old, new) = (self.times[0], self.times[1].times(calls_for_an_item));
        let estimate = (new.seconds - old.seconds) * self.share_of_a_second;
        // The longest span is in neither time.
        let error = old.error.hypot(new.error) * self.share_of_a_second;
        let margin = margin(error, samples.saturating_sub(1));
        (samples >= FEWEST_CALLS && estimate.is_finite()).then_some(Slowdown {
            estimate,
            least: estimate - margin,
            most: estimate + margin,
        })
    }
}

/// The largest growth of any timer that both runs have called often enough.
pub fn largest_growth(pairs: &[TimerPair<'_>], items: Option<Change>) -> Option<Slowdown> {
    let all = Vec::from_iter(pairs.iter().filter_map(|pair| pair.growth(items)));
    // The many small timers that stay as they were must not hide that the large ones got faster.
    let matters = |growth: &Slowdown| growth.most.max(-growth.least) >= SMALLEST_SHARE;
    let largest = all.iter().copied().filter(matters).reduce(|a, b| Slowdown {
        estimate: a.estimate.max(b.estimate),
        least: a.least.max(b.least),
        most: a.most.max(b.most),
    });
    largest.or(all.first().map(|_| Slowdown::NONE))
}
