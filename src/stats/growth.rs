//! Tells whether the memory that a timer's spans leave allocated keeps growing.
//!
//! A forward pass always ends with more than it began with, and the backward pass frees that. So a
//! timer's own changes prove nothing, unless the device's allocated memory rises with them.

use crate::analysis::MemoryGrowth;

/// The spans so far are kept in up to so many stretches of equal length, and at least half as many.
const STRETCHES: usize = 16;

#[derive(Clone, Copy)]
struct Stretch {
    spans: u64,
    change: i64,
    /// The least that was allocated after any of its spans. A cache that is emptied keeps this level.
    floor: i64,
}

impl Stretch {
    fn and(self, later: Self) -> Self {
        Self {
            spans: self.spans + later.spans,
            change: self.change.saturating_add(later.change),
            floor: self.floor.min(later.floor),
        }
    }
}

#[derive(Default)]
pub struct GrowthWatch {
    complete: Vec<Stretch>,
    latest: Option<Stretch>,
}

impl GrowthWatch {
    /// Takes a span's change, and what was allocated `after` it.
    pub fn add(&mut self, change: i64, after: i64) {
        let own = Stretch { spans: 1, change, floor: after };
        self.latest = Some(self.latest.map_or(own, |latest| latest.and(own)));
        let length = self.complete.first().map_or(1, |first| first.spans);
        self.complete.extend(self.latest.take_if(|latest| latest.spans == length));
        if self.complete.len() == STRETCHES {
            self.complete = self.complete.chunks(2).map(|pair| pair[0].and(pair[1])).collect();
        }
    }

    /// Only the later half counts, since caches fill during the first.
    pub fn growth(&self) -> Option<MemoryGrowth> {
        let half = self.complete.len() / 2;
        let (before, later) = (self.complete.get(half.checked_sub(1)?)?, &self.complete[half..]);
        let rises = |pair: &[Stretch]| pair[1].change > 0 && pair[1].floor > pair[0].floor;
        let sum = later.iter().copied().reduce(Stretch::and)?;
        let rise = later.last()?.floor.saturating_sub(before.floor);
        let is_growing = self.complete.len() >= STRETCHES / 2
            && self.complete[half - 1..].windows(2).all(rises)
            && rise >= sum.change / 2;
        is_growing.then_some(MemoryGrowth { spans: sum.spans, bytes: sum.change.unsigned_abs() })
    }
}

#[test]
fn only_a_timer_whose_changes_stay_allocated_is_growing() {
    let watched = |spans: i64, span: fn(i64) -> (i64, i64)| {
        let mut watch = GrowthWatch::default();
        (1..=spans).map(span).for_each(|(change, after)| watch.add(change, after));
        watch.growth().map(|growth| growth.bytes as f64 / growth.spans as f64)
    };
    for spans in [8, 9, 100, 5000] {
        assert_eq!(watched(spans, |n| (10, 10 * n)), Some(10.0), "a leak");
        assert_eq!(watched(spans, |n| (1000, 1000 + 10 * n)), None, "beside another's leak");
        assert_eq!(watched(spans, |n| (0, 10 * n)), None, "it allocates nothing");
        assert_eq!(watched(spans, |n| (10 * i64::from(n < 7), 10 * n.min(6))), None, "a warm-up");
    }
    assert_eq!(watched(7, |n| (10, 10 * n)), None);
    assert_eq!(watched(5000, |n| (10, 10 * (n % 200))), None, "a cache that is emptied");
    assert!(
        watched(5000, |n| (100 * i64::from(n % 50 == 0), n / 50 * 100)).is_some(),
        "now and then"
    );
}
