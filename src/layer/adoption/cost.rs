//! The time that goes into making and closing stand-ins, which the spans around them are longer by.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::budget::NOTICEABLE;
use crate::stats::TimedCall;

thread_local! {
    static COST: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// What this thread has spent so far.
pub fn thread_cost() -> Duration {
    COST.get()
}

/// What all threads have spent on the calls that timing makes noticeably slower.
///
/// A request may wait for such a call on another thread, so any span that is open meanwhile may be slowed.
#[derive(Debug, Default)]
pub struct NoticeableCost {
    nanoseconds: AtomicU64,
}

impl NoticeableCost {
    /// Adds `time` to this thread's cost, and to this one if the call is such a call.
    pub(super) fn spend(&self, time: Duration, call: &TimedCall) {
        COST.set(COST.get() + time);
        if call.is_noticeable {
            self.nanoseconds.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
        }
    }

    pub fn so_far(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Ordering::Relaxed))
    }

    /// Whether a span of so many `seconds` may be noticeably longer for the cost since its start, when
    /// [`Self::so_far`] was `before`.
    pub fn has_slowed(&self, before: Duration, seconds: f64) -> bool {
        let cost = (self.so_far() - before).as_secs_f64();
        cost > NOTICEABLE * (seconds - cost)
    }
}
