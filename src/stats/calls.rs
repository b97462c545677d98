//! What is known of a call of an adopted model that is being timed.
//!
//! The layer adds its host time and the summary's consumer its GPU time. From the two,
//! `layer/adoption/budget.rs` learns what timing costs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::layers::Place;
use crate::base::lock;

/// Where a span that stands in for an adopted entry belongs.
#[derive(Clone)]
pub struct AdoptedEntry {
    pub call: Arc<TimedCall>,
    /// It has none if there are too many.
    pub place: Option<Arc<Place>>,
    /// No other adopted entry is around it.
    pub is_outermost: bool,
}

#[derive(Debug)]
pub struct TimedCall {
    /// Its weight in the mean at which the calls that were left out are counted.
    pub weight: f64,
    /// How many times its own length it and the calls left out before it took together.
    pub stands_for: f64,
    /// Timing makes it noticeably slower than those.
    pub is_noticeable: bool,
    seconds: Mutex<Seconds>,
}

/// The first two include the `cost` of timing.
#[derive(Clone, Copy, Debug, Default)]
struct Seconds {
    host: f64,
    gpu: f64,
    cost: f64,
}

impl TimedCall {
    pub fn new(weight: f64, stands_for: f64, is_noticeable: bool) -> Self {
        Self { weight, stands_for, is_noticeable, seconds: Mutex::default() }
    }

    /// Takes that of one outermost entry, and the part of it that timing cost.
    pub fn add_host_time(&self, time: Duration, cost: Duration) {
        let mut seconds = lock(&self.seconds);
        seconds.host += time.as_secs_f64();
        seconds.cost += cost.as_secs_f64();
    }

    pub fn add_gpu_time(&self, seconds: f64) {
        lock(&self.seconds).gpu += seconds;
    }

    /// The cost of timing it, as a fraction of what it would have taken on its slower clock.
    pub fn slowdown(&self) -> Option<f64> {
        let Seconds { host, gpu, cost } = *lock(&self.seconds);
        (host > 0.0).then(|| cost / (host.max(gpu) - cost).max(1e-9))
    }
}
