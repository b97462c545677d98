//! A timer's time for each step, and how far chance alone could move that figure.

use super::samples::Distribution;
use super::snapshot::{Summary, TimerSummary};

/// A difference counts if it is this many standard errors.
pub const SIGNIFICANCE: f64 = 4.0;
/// Fewer spans say little about their own noise.
const FEWEST_SPANS: u64 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub seconds: f64,
    /// Its standard error.
    pub error: f64,
}

impl Estimate {
    /// The mean without the longest span, which may be a stall whose error would hide a real change. Any
    /// other single stall adds as much error as time, so it never counts.
    pub fn of_mean(spans: Distribution) -> Self {
        let Some(std_dev) = spans.std_dev.filter(|_| spans.count > 2) else {
            return Self { seconds: spans.min, error: spans.max };
        };
        let rest = (spans.count - 1) as f64;
        let seconds = ((spans.total - spans.max) / rest).max(0.0);
        let squares = std_dev.powi(2) * rest - (spans.max - spans.mean) * (spans.max - seconds);
        let error = (squares.max(0.0) / (rest - 1.0) / rest).sqrt();
        let least = if spans.count < FEWEST_SPANS { seconds / rest.sqrt() } else { 0.0 };
        Self { seconds, error: error.max(least) }
    }

    /// The timer's time on one clock for each of the run's [`steps`], or in all if it has none.
    pub fn per_step(run: &Summary, timer: &TimerSummary, is_gpu_time: bool) -> Option<Self> {
        let calls = timer.calls(is_gpu_time);
        match timer.on_clock(is_gpu_time) {
            Some(spans) => Some(Self::of_mean(spans).times(calls / steps(run))),
            // It has this clock, and ran only in the warm-up.
            None if calls == 0.0 => timer.all_spans(is_gpu_time).map(|_| Self::default()),
            None => None,
        }
    }

    pub fn times(self, factor: f64) -> Self {
        Self { seconds: self.seconds * factor, error: self.error * factor }
    }
}

impl TimerSummary {
    /// Its spans on one clock, with those of the warm-up.
    pub(super) fn all_spans(&self, is_gpu_time: bool) -> Option<Distribution> {
        if is_gpu_time { self.gpu } else { self.host }
    }

    /// Its spans that are judged: those after the warm-up, if the run got that far.
    pub(super) fn on_clock(&self, is_gpu_time: bool) -> Option<Distribution> {
        let [host, gpu] = self.after_warm_up.as_deref().copied().unwrap_or([self.host, self.gpu]);
        if is_gpu_time { gpu } else { host }
    }

    /// How many calls those spans stand for, with the ones that were not timed on that clock.
    pub(super) fn calls(&self, is_gpu_time: bool) -> f64 {
        let count = |spans: Option<Distribution>| spans.map_or(0.0, |spans| spans.count as f64);
        let all = count(self.host).max(1.0);
        // GPU times that are missing count as the mean, unless those spans were on no stream.
        let missing = self.untimed as f64 + self.skipped as f64 + self.pending as f64;
        let missing = if is_gpu_time { missing * count(self.on_clock(false)) / all } else { 0.0 };
        (count(self.on_clock(is_gpu_time)) + missing) * (1.0 + self.left_out as f64 / all)
    }
}

/// How many steps the spans that are judged belong to.
pub fn steps(run: &Summary) -> f64 {
    let all = run.throughput.map_or(1, |throughput| throughput.steps);
    all.saturating_sub(run.warm_up_steps).max(1) as f64
}

/// The seconds of one step, or of the whole run if it has none.
pub fn step_length(run: &Summary) -> f64 {
    let rate = run.throughput.and_then(|throughput| throughput.steps_per_second);
    rate.map_or_else(|| run.run_time / steps(run), f64::recip)
}

#[test]
fn the_longest_span_is_left_out_of_the_mean_and_its_error() {
    let mut samples = super::samples::Samples::default();
    [1.0, 2.0, 3.0, 4.0, 5.0, 1000.0].into_iter().for_each(|seconds| samples.add(seconds));
    let Estimate { seconds, error } = Estimate::of_mean(samples.distribution().unwrap());
    assert!((seconds - 3.0).abs() < 1e-9 && (error - 0.5f64.sqrt()).abs() < 1e-6);
}
