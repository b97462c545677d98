//! Arithmetic on stretches of time, in seconds since telemetry started.

use std::ops::Range;

pub type Interval = Range<f64>;

/// This is 0 if the interval ends before it starts.
pub fn length(interval: &Interval) -> f64 {
    (interval.end - interval.start).max(0.0)
}

pub fn clip(interval: &Interval, to: &Interval) -> Interval {
    interval.start.max(to.start)..interval.end.min(to.end)
}

/// A set of moments, as intervals that are in order and apart.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Union(Vec<Interval>);

impl FromIterator<Interval> for Union {
    fn from_iter<I: IntoIterator<Item = Interval>>(intervals: I) -> Self {
        let mut all = Vec::from_iter(intervals.into_iter().filter(|i| i.start < i.end));
        all.sort_by(|a, b| a.start.total_cmp(&b.start));
        all.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(all)
    }
}

impl Union {
    /// Adds `time`, and closes the gaps of up to `tolerance` on either side of it.
    pub fn add(&mut self, time: Interval, tolerance: f64) {
        if !time.is_empty() {
            let from = self.0.partition_point(|old| old.end + tolerance < time.start);
            let to = self.0.partition_point(|old| old.start <= time.end + tolerance);
            let hull = |a: Interval, b: Interval| a.start.min(b.start)..a.end.max(b.end);
            let joined = self.0.drain(from..to).fold(time, hull);
            self.0.insert(from, joined);
        }
    }

    /// Removes the part before `moment`, and returns it.
    pub fn take_until(&mut self, moment: f64) -> Self {
        let earlier = self.within(f64::NEG_INFINITY..moment).collect();
        *self = self.within(moment..f64::INFINITY).collect();
        earlier
    }

    pub fn intervals(&self) -> impl DoubleEndedIterator<Item = Interval> + ExactSizeIterator {
        self.0.iter().cloned()
    }

    /// From its first moment to its last.
    pub fn extent(&self) -> Option<Interval> {
        Some(self.0.first()?.start..self.0.last()?.end)
    }

    /// The parts that lie in `window`.
    pub fn within(&self, window: Interval) -> impl Iterator<Item = Interval> {
        let first = self.0.partition_point(|interval| interval.end <= window.start);
        let parts = self.0[first..].iter().map(move |interval| clip(interval, &window));
        parts.take_while(|part| part.start < part.end)
    }

    pub fn overlaps(&self, window: Interval) -> bool {
        self.within(window).next().is_some()
    }

    /// The parts of `window` that are not in this set.
    pub fn gaps(&self, window: Interval) -> impl Iterator<Item = Interval> {
        let mut from = window.start;
        let parts = self.within(window.clone()).chain(std::iter::once(window.end..window.end));
        let gaps = parts.map(move |part| std::mem::replace(&mut from, part.end)..part.start);
        gaps.filter(|gap| gap.start < gap.end)
    }

    pub fn without(&self, other: &Self) -> Self {
        self.intervals().flat_map(|window| other.gaps(window)).collect()
    }

    pub fn seconds_within(&self, window: Interval) -> f64 {
        self.within(window).map(|part| length(&part)).sum()
    }

    pub fn seconds_shared_with(&self, other: &Self) -> f64 {
        other.intervals().map(|window| self.seconds_within(window)).sum()
    }

    pub fn seconds(&self) -> f64 {
        self.0.iter().map(length).sum()
    }
}

#[test]
fn a_window_is_its_parts_and_its_gaps() {
    let union = Union::from_iter([4.0..6.0, 1.0..2.0, 5.0..7.0, 9.0..9.0]);
    assert!(union.within(1.5..5.0).eq([1.5..2.0, 4.0..5.0]));
    assert!(union.gaps(1.5..8.0).eq([2.0..4.0, 7.0..8.0]));
    assert_eq!((union.seconds(), union.seconds_within(6.0..5.0)), (4.0, 0.0));
}

#[test]
fn intervals_that_are_added_in_any_order_are_joined_across_small_gaps() {
    let mut union = Union::default();
    for time in [8.0..9.0, 1.0..2.0, 4.0..5.0, 7.0..7.0, 2.5..3.5] {
        union.add(time, 0.5);
    }
    assert_eq!(union.0, [1.0..5.0, 8.0..9.0]);
    assert_eq!(union.take_until(8.5).0, [1.0..5.0, 8.0..8.5]);
    assert_eq!(union.extent(), Some(8.5..9.0));
}
