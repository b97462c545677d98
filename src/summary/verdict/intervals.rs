//! Arithmetic on stretches of time.

use std::ops::Range;
use std::time::Instant;

pub type Interval = Range<Instant>;

/// 0 if it ends before it starts.
pub fn seconds(interval: &Interval) -> f64 {
    interval.end.saturating_duration_since(interval.start).as_secs_f64()
}

pub fn clip(interval: &Interval, to: &Interval) -> Interval {
    interval.start.max(to.start)..interval.end.min(to.end)
}

/// A set of moments, as intervals that are in order and apart.
#[derive(Default)]
pub struct Union(Vec<Interval>);

impl Union {
    pub fn extend(&mut self, more: impl Iterator<Item = Interval>) {
        self.0.extend(more.filter(|interval| !interval.is_empty()));
        self.0.sort_unstable_by_key(|interval| interval.start);
        self.0.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
    }

    /// The intervals that reach into `window`, whole.
    pub fn touching(&self, window: &Interval) -> impl Iterator<Item = &Interval> {
        let (first, end) = (self.0.partition_point(|i| i.end <= window.start), window.end);
        self.0[first..].iter().take_while(move |interval| interval.start < end)
    }

    pub fn seconds_within(&self, window: &Interval) -> f64 {
        self.touching(window).map(|interval| seconds(&clip(interval, window))).sum()
    }

    pub fn forget_before(&mut self, moment: Instant) {
        self.0.retain(|interval| interval.end > moment);
    }

    pub fn end(&self) -> Option<Instant> {
        self.0.last().map(|interval| interval.end)
    }
}

/// Cuts `window` into pieces, and gives each to the last of `items` that covers it, or to none.
/// The items come in the order in which they began.
pub fn innermost<T: Copy>(
    window: &Interval,
    items: impl Iterator<Item = (Interval, T)>,
    mut visit: impl FnMut(Interval, Option<T>),
) {
    let mut now = window.start;
    let mut advance = |to: Instant, open: &mut Vec<(Instant, T)>| {
        while now < to {
            while open.pop_if(|(end, _)| *end <= now).is_some() {}
            let until = open.last().map_or(to, |&(end, _)| end.min(to));
            visit(now..until, open.last().map(|&(_, item)| item));
            now = until;
        }
    };
    let mut open = Vec::new();
    for (interval, item) in items {
        advance(interval.start.min(window.end), &mut open);
        open.push((interval.end, item));
    }
    advance(window.end, &mut open);
}
