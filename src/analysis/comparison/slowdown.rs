//! How much slower a run is, as a confidence interval, and what a gate makes of that.

use serde::Serialize;

use super::Change;
use crate::analysis::rate_noise::RateNoise;
use crate::analysis::snapshot::Summary;
use crate::base::names::STEP;

/// Two runs of the same program differ by this much, however steady each of them is.
pub const RUN_TO_RUN: f64 = 0.02;

/// How much more time the new run takes for the same work, as a fraction of the old run's. It is
/// negative if the new run is faster.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Slowdown {
    /// As measured.
    pub estimate: f64,
    /// The lower end of its 95% confidence interval.
    pub least: f64,
    /// The upper end, which is infinite if a run has a single step to go by.
    pub most: f64,
}

/// What a gate makes of two runs; from [`Comparison::outcome`](crate::Comparison::outcome).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GateOutcome {
    /// The new run is not slower by more than the threshold.
    NoRegression,
    /// It is.
    Regression,
    /// The runs allow both answers, or cannot be compared at all.
    CannotTell,
}

impl Slowdown {
    pub(super) const NONE: Self = Self { estimate: 0.0, least: 0.0, most: 0.0 };

    /// From the `seconds` that each run takes for the unit of work whose `error` is picked.
    pub(super) fn of_rate(
        runs: [&Summary; 2],
        seconds: Change,
        error: fn(RateNoise) -> f64,
    ) -> Self {
        let margin = match runs.map(rate_noise) {
            [Some(old), Some(new)] => {
                margin(error(old).hypot(error(new)), old.samples.min(new.samples))
            }
            _ => f64::INFINITY,
        };
        // The errors are relative, so the interval is symmetric on a logarithmic scale.
        let ratio = seconds.new / seconds.old;
        Self {
            estimate: ratio - 1.0,
            least: ratio / margin.exp() - 1.0,
            most: ratio * margin.exp() - 1.0,
        }
    }

    pub(super) fn is_beyond_noise(self) -> bool {
        (self.least > 0.0 || self.most < 0.0) && self.estimate.abs() > RUN_TO_RUN
    }

    pub(super) fn against(self, threshold: f64) -> GateOutcome {
        if self.least > threshold {
            GateOutcome::Regression
        } else if self.most <= threshold {
            GateOutcome::NoRegression
        } else {
            GateOutcome::CannotTell
        }
    }
}

/// A state of an older format has only its steps' times, which are then taken to be independent and
/// to have equally many items. The oldest have only the `step` timer, which leaves out the gaps.
fn rate_noise(run: &Summary) -> Option<RateNoise> {
    run.rate_noise.or_else(|| {
        let times = run.step_time.or_else(|| run.timer(STEP)?.on_clock(false))?;
        let error = times.std_dev? / times.mean / (times.count as f64).sqrt();
        error.is_finite().then_some(RateNoise { step: error, item: error, samples: times.count })
    })
}

/// Half the width of a 95% confidence interval, for a standard `error` from so many `samples`.
pub fn margin(error: f64, samples: u64) -> f64 {
    // This is Student's t. Its series is within 1% from 4 degrees of freedom on.
    let t = match samples.saturating_sub(1) as f64 {
        0.0 => return f64::INFINITY,
        1.0 => 12.71,
        2.0 => 4.30,
        3.0 => 3.18,
        degrees => 1.96 + 2.372 / degrees + 2.822 / degrees.powi(2) + 2.556 / degrees.powi(3),
    };
    t * error
}

#[test]
fn the_margin_follows_the_table_of_students_t() {
    for (degrees, t) in [(4, 2.776), (9, 2.262), (30, 2.042), (1000, 1.962)] {
        let ours = margin(1.0, degrees + 1);
        assert!((ours / t - 1.0).abs() < 0.01, "{degrees}: {ours}");
    }
}
