//! Decides which calls of a model are timed, when the user has not chosen.
//!
//! The first calls are all timed, and show what that costs on this driver. After them, as many are
//! timed as cost about 1% of the model's time.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::base::random_fraction;
use crate::stats::TimedCall;

const FIRST_CALLS: u64 = 16;
/// The part of a model's time that timing may cost.
const BUDGET: f64 = 0.01;
/// A call that is slower by this much would show in the service's latency.
pub const NOTICEABLE: f64 = 0.05;
/// Such calls must stay out of the p99, so one in this many is timed. With the jitter, the gap between
/// two is still over 200 calls.
const RARELY: f64 = 256.0;
const AT_LEAST_ONE_IN: f64 = 10_000.0;
/// The cost of timing is estimated from this many of the latest timed calls.
const RECENT_CALLS: usize = 8;

#[derive(Debug, Default)]
pub struct Budget {
    calls: u64,
    since_timed: u64,
    /// From 0 to 1. It varies the gaps, or they could keep in step with a rhythm of the program.
    jitter: f64,
    recent: VecDeque<Arc<TimedCall>>,
}

impl Budget {
    /// Returns the call, if it is to be timed.
    pub fn begin_call(&mut self) -> Option<Arc<TimedCall>> {
        (self.calls, self.since_timed) = (self.calls + 1, self.since_timed + 1);
        let slowdown = self.slowdown();
        let is_noticeable = slowdown.is_none_or(|slowdown| slowdown > NOTICEABLE);
        let least = if is_noticeable { RARELY } else { 1.0 };
        let one_in = (slowdown.unwrap_or(0.0) / BUDGET).clamp(least, AT_LEAST_ONE_IN);
        // The gap varies by a fifth either way, and the last two terms round it at random.
        let is_due = one_in == 1.0
            || self.since_timed as f64 >= one_in * (0.8 + 0.4 * self.jitter) + self.jitter - 1.0;
        let weight = match self.calls {
            // These may still be loading kernels, so they say nothing of the calls that are left out.
            calls if calls <= FIRST_CALLS / 2 => 0.0,
            calls if calls <= FIRST_CALLS => 1.0,
            _ if is_due => self.since_timed as f64,
            _ => return None,
        };
        let calls = std::mem::take(&mut self.since_timed) as f64;
        let stands_for = 1.0 + (calls - 1.0) / (1.0 + slowdown.unwrap_or(0.0));
        let call = Arc::new(TimedCall::new(weight, stands_for, is_noticeable));
        self.jitter = random_fraction();
        self.recent.truncate(RECENT_CALLS - 1);
        self.recent.push_front(call.clone());
        Some(call)
    }

    /// The second worst of the recent calls. The worst may only have been preempted, and the median
    /// would let long prefills hide what timing does to short decodes.
    fn slowdown(&self) -> Option<f64> {
        let mut all: SmallVec<[f64; RECENT_CALLS]> =
            self.recent.iter().filter_map(|call| call.slowdown()).collect();
        all.sort_unstable_by(|a, b| b.total_cmp(a));
        all.get(1).or(all.first()).copied()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The numbers of the timed calls, where timing costs 1 ms and call `n` takes `seconds(n)`.
    fn timed(calls: u64, seconds: impl Fn(u64) -> f64) -> Vec<u64> {
        let (mut budget, cost) = (Budget::default(), Duration::from_millis(1));
        let is_timed = |&n: &u64| {
            let add = |call: &Arc<TimedCall>| {
                call.add_host_time(Duration::from_secs_f64(seconds(n)) + cost, cost)
            };
            budget.begin_call().inspect(add).is_some()
        };
        (1..=calls).filter(is_timed).collect()
    }

    #[test]
    fn timing_costs_one_percent_and_a_call_that_it_slows_is_rarer_than_one_in_200() {
        for (seconds, one_in) in [(1.0, 1.0), (0.04, 2.5), (0.01, 256.0), (0.0002, 500.0)] {
            let all = timed(100_016, |_| seconds);
            assert!(all[..16].iter().copied().eq(1..=16));
            let found = 100_000.0 / (all.len() - 16) as f64;
            assert!((found / one_in - 1.0).abs() < 0.1, "{found} for {seconds} s");
            let shortest = all[15..].windows(2).map(|pair| pair[1] - pair[0]).min().unwrap();
            assert!(one_in < 200.0 || shortest > 200, "{shortest} for {seconds} s");
        }
    }

    #[test]
    fn one_odd_call_changes_nothing_and_long_calls_do_not_hide_short_ones() {
        assert_eq!(timed(1000, |n| if n == 30 { 1e-4 } else { 1.0 }).len(), 1000);
        let mixed = timed(100_000, |n| if n % 2 == 0 { 1.0 } else { 0.002 });
        let slowed = mixed.iter().filter(|&n| n % 2 == 1).count();
        assert!((50..250).contains(&slowed), "{slowed} of 50,000");
    }
}
