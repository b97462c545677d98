//! Puts off the reads of a clock that spins while it waits, until their windows should have finished.
//!
//! Such a clock cannot be asked whether a window has finished, and a read cannot be interrupted. But
//! each reading says afterwards when its window finished, so the clock's thread sleeps for longer
//! than the recent windows needed. A read then spins only for a window far longer than those.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// A read is put off by this many times the longest recent wait, and by this much besides.
const MARGIN: f64 = 1.5;
const LEAST_DELAY: Duration = Duration::from_millis(100);
/// This keeps one stall from holding up the readings after it by as much again.
const MOST_DELAY: Duration = Duration::from_secs(10);
/// A wait is remembered for this many times its length, so one that keeps coming back after it has
/// been forgotten spins for about 1% of the time.
const REMEMBERED_FOR: u32 = 100;
const WAKE_EVERY: Duration = Duration::from_millis(10);

/// When [`hurry_reads`] was last called, in nanoseconds after `EPOCH`. It has no lock for a forked
/// child to inherit.
static HURRIED_AT: AtomicU64 = AtomicU64::new(0);
static EPOCH: OnceLock<Instant> = OnceLock::new();

/// Has every window that has ended so far read without delay, since someone is waiting for it.
pub fn hurry_reads() {
    if let Some(epoch) = EPOCH.get() {
        HURRIED_AT.fetch_max(epoch.elapsed().as_nanos() as u64, Ordering::Relaxed);
    }
}

pub struct ReadPacing {
    epoch: Instant,
    /// When the device finished the last of the windows read so far.
    finished: Instant,
    /// The longest that a recent window took, after both its end and the windows before it.
    longest_wait: Duration,
    remembered_until: Instant,
}

impl ReadPacing {
    /// No window ends before this is called.
    pub fn new() -> Self {
        let epoch = *EPOCH.get_or_init(Instant::now);
        Self { epoch, finished: epoch, longest_wait: Duration::ZERO, remembered_until: epoch }
    }

    /// Sleeps until it is time to read the next window, which the host ended at `exited`.
    pub fn await_turn(&self, exited: Instant) {
        let due = self.due(exited);
        let hurried_at = || self.epoch + Duration::from_nanos(HURRIED_AT.load(Ordering::Relaxed));
        while let Some(left) = due.checked_duration_since(Instant::now())
            && hurried_at() <= exited
        {
            std::thread::sleep(left.min(WAKE_EVERY));
        }
    }

    /// It counts from when the last window finished, and not from when that was read, so the delays
    /// do not add up.
    fn due(&self, exited: Instant) -> Instant {
        let delay = LEAST_DELAY + self.longest_wait.mul_f64(MARGIN);
        exited.max(self.finished) + delay.min(MOST_DELAY)
    }

    /// Learns from a window that the host ended at `exited` and the device at `finished`.
    pub fn note(&mut self, exited: Instant, finished: Instant) {
        let wait = finished.saturating_duration_since(exited.max(self.finished)).min(MOST_DELAY);
        self.finished = self.finished.max(finished);
        if finished > self.remembered_until {
            self.longest_wait = Duration::ZERO;
        }
        if wait >= self.longest_wait / 2 {
            self.longest_wait = self.longest_wait.max(wait);
            self.remembered_until = finished + self.longest_wait * REMEMBERED_FOR;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs windows of `lengths` milliseconds on a device whose host is `ahead` of it by so many
    /// windows. Returns the share of the time spent spinning, and how late the last was read.
    fn run(lengths: impl Iterator<Item = u64>, ahead: usize) -> (f64, Duration) {
        let (mut pacing, began) = (ReadPacing::new(), Instant::now());
        let (mut ends, mut now, mut spun) = (vec![began; ahead], began, Duration::ZERO);
        for length in lengths {
            let exited = ends[ends.len() - ahead];
            let finished = ends[ends.len() - 1] + Duration::from_millis(length);
            ends.push(finished);
            now = now.max(pacing.due(exited));
            spun += finished.saturating_duration_since(now);
            now = now.max(finished);
            pacing.note(exited, finished);
        }
        (spun.div_duration_f64(now - began), now - ends[ends.len() - 1])
    }

    #[test]
    fn steps_of_any_shape_spin_for_at_most_a_fiftieth_of_the_time() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let sections = Vec::from_iter((0..3).map(|_| 1 << random.u32(0..12)));
            let (evaluation, every) = (random.u64(1..6000), random.usize(10..3000));
            let ahead = random.usize(1..50);
            let length = |n: usize| match n % every {
                0 => evaluation,
                _ => sections[n % 3] * random.u64(80..120) / 100 + 1,
            };
            let (share, _) = run((1..100_000).map(length), ahead);
            assert!(share < 0.02, "seed {seed}: {share}");
        }
    }

    #[test]
    fn a_stall_delays_later_readings_by_ten_seconds_at_most_and_not_for_good() {
        let late_after =
            |windows| run([3_600_000].into_iter().chain(std::iter::repeat_n(10, windows)), 1).1;
        assert_eq!(late_after(10), Duration::from_millis(9990));
        assert_eq!(late_after(110_000), Duration::from_millis(105));
    }
}
