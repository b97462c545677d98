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
    /// The mean without the longest span, which is often a warm-up, and whose error would hide a real
    /// change. Any other single stall adds as much error as time, so it never counts.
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

    /// The timer's time on one clock for each of the run's steps, or in all if it has none.
    pub fn per_step(run: &Summary, timer: &TimerSummary, is_gpu_time: bool) -> Option<Self> {
        let mean = Self::of_mean(timer.on_clock(is_gpu_time)?);
        // GPU times that are missing count as the mean, unless those spans were on no stream.
        let on_gpu = timer.gpu.map(|gpu| {
            [timer.untimed, timer.skipped, timer.pending]
                .into_iter()
                .fold(gpu.count, u64::saturating_add)
        });
        let spans = if is_gpu_time { on_gpu? } else { timer.host?.count };
        let left_out = timer.left_out as f64 / timer.host.map_or(1, |host| host.count) as f64;
        Some(mean.times(spans as f64 * (1.0 + left_out) / steps(run)))
    }

    pub fn times(self, factor: f64) -> Self {
        Self { seconds: self.seconds * factor, error: self.error * factor }
    }
}

pub fn steps(run: &Summary) -> f64 {
    run.throughput.map_or(1.0, |throughput| throughput.steps.max(1) as f64)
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
