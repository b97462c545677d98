//! What is known of the calls of an adopted model that are timed, and what follows for the others.
//!
//! The layer adds a call's host time and the summary's consumer its GPU time. From the two,
//! `layer/adoption/budget.rs` learns what timing costs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::layers::Place;
use crate::base::lock;

/// Where a span that stands in for an adopted entry belongs.
#[derive(Clone)]
pub struct AdoptedEntry {
    pub call: Arc<TimedCall>,
    /// This is `None` if the tree of layers is full.
    pub place: Option<Arc<Place>>,
    /// No other adopted entry is around it.
    pub is_outermost: bool,
}

#[derive(Debug)]
pub struct TimedCall {
    /// Its weight in the mean at which the calls that were left out are counted.
    pub weight: f64,
    /// The time of this call and of those left out since the last timed one, in multiples of its own.
    pub stands_for: f64,
    /// Timing makes it noticeably slower than a call that is left out.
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

    /// Takes the host time of one outermost entry, and the part of it that timing cost.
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

/// The calls of adopted models that began directly inside a span.
#[derive(Clone, Copy, Default)]
pub struct CallsInside {
    pub all: u64,
    pub left_out: u64,
    /// The sum of the timed calls' weights.
    pub weight: f64,
}

impl CallsInside {
    /// Adds a call that is `timed`, or else left out.
    pub fn add(&mut self, timed: Option<&TimedCall>) {
        self.all += 1;
        self.left_out += u64::from(timed.is_none());
        self.weight += timed.map_or(0.0, |call| call.weight);
    }
}

/// Finds how much of the cost of timing is in the GPU times of timed calls.
///
/// That is all of it if the GPU waits for the host anyway, and none if its kernels hide the cost. A
/// timed call cannot show which, but the span around it is timed in every call.
#[derive(Default)]
pub struct Calibration {
    /// Weighted sums over the timed calls: their GPU time, and the most that timing may have added.
    weight: f64,
    held: f64,
    delay: f64,
    /// The least GPU time that a span around timed calls has had of its own, for each call.
    beside_call: Option<f64>,
    /// The self time of the spans around calls that were left out, and the calls in those spans.
    around_left_out: f64,
    calls: CallsInside,
}

impl Calibration {
    pub fn add_outermost_entry(&mut self, weight: f64, held: f64, delay: f64) {
        self.held += weight * held;
        self.delay += weight * delay;
    }

    pub fn add_span_around(&mut self, calls: CallsInside, self_time: f64) {
        self.weight += calls.weight;
        if calls.left_out == 0 {
            let each = self_time / calls.all as f64;
            self.beside_call = Some(self.beside_call.map_or(each, |least| least.min(each)));
        } else {
            self.around_left_out += self_time;
            self.calls.all += calls.all;
            self.calls.left_out += calls.left_out;
        }
    }

    /// Estimates the GPU time of some timed entries had they not been timed. They `held` their stream
    /// for so many seconds, of which timing may have added up to `delay`.
    pub fn untimed(&self, held: f64, delay: f64) -> f64 {
        if self.calls.left_out == 0 || self.weight == 0.0 {
            return (held - delay).max(0.0);
        }
        // These are scaled to the weight of the timed calls, to compare with their sums.
        let scale = self.weight / self.calls.left_out as f64;
        let beside = self.beside_call.unwrap_or(0.0) * self.calls.all as f64;
        let [calls, whole] = [beside, 0.0].map(|part| (self.around_left_out - part) * scale);
        let delayed = ((self.held - calls) / self.delay.max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
        // The timed calls may have been long ones, but no call outlasts the span around it.
        let fitting = (whole / (self.held - delayed * self.delay)).min(1.0);
        (fitting * (held - delayed * delay)).max(0.0)
    }
}

#[test]
fn the_span_around_the_calls_shows_how_much_timing_delayed_them() {
    // A timed call holds the stream for 18, of which timing may be 8, and the span has 3 of its own.
    for (untimed_call, found) in
        [(10.0, 10.0), (14.0, 14.0), (18.0, 18.0), (2.0, 5.0), (30.0, 18.0)]
    {
        let mut calibration = Calibration::default();
        calibration.add_outermost_entry(250.0, 18.0, 8.0);
        calibration.add_span_around(CallsInside { all: 1, left_out: 0, weight: 250.0 }, 3.0);
        assert_eq!(calibration.untimed(18.0, 8.0), 10.0);
        let left_out = CallsInside { all: 1, left_out: 1, weight: 0.0 };
        (0..9).for_each(|_| calibration.add_span_around(left_out, 3.0 + untimed_call));
        assert!((calibration.untimed(18.0, 8.0) - found).abs() < 1e-9, "{untimed_call}");
    }
}
