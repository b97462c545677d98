//! Which segments of one stream's time have been counted, so that none is counted twice.
//!
//! Entries are answered in the order in which they end. So an inner one comes first and takes its
//! time, and the one around it gets what is left. The same holds where two threads share a stream.

use std::time::Instant;

/// Two placements may disagree by this much, since each may have an anchor of its own.
const PLACEMENT_ERROR: f64 = 500e-6;
/// Another thread's entry may be heard of late, and begin among the latest segments.
const LATEST_KEPT: usize = 64;

#[derive(Clone, Copy)]
pub struct Segment {
    /// These put it in order with the others: for an entry, when the host recorded its marks.
    pub first: Instant,
    pub last: Instant,
    pub seconds: f64,
    /// When it began and ended on the device, if that is known.
    pub ran: Option<(Instant, Instant)>,
}

impl Segment {
    pub fn between(first: Instant, last: Instant) -> Self {
        Self { first, last, seconds: (last - first).as_secs_f64(), ran: Some((first, last)) }
    }

    /// Where one lies inside the other its duration tells, which is far finer than placements are.
    fn overlap(&self, other: &Self) -> f64 {
        let contains =
            |outer: &Self, inner: &Self| outer.first <= inner.first && inner.last <= outer.last;
        let is_nested = contains(self, other) || contains(other, self);
        let whole = self.seconds.min(other.seconds);
        let placed = (self.ran.zip(other.ran))
            .map(|(a, b)| a.1.min(b.1).saturating_duration_since(a.0.max(b.0)).as_secs_f64());
        if is_nested && placed.is_none_or(|placed| placed + PLACEMENT_ERROR >= whole) {
            return whole;
        }
        placed.unwrap_or(0.0).min(whole)
    }

    fn joined(self, other: &Self) -> Self {
        let ran = self.ran.into_iter().chain(other.ran);
        Self {
            first: self.first.min(other.first),
            last: self.last.max(other.last),
            seconds: self.seconds + other.seconds,
            ran: ran.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))),
        }
    }
}

/// The segments are in order, and do not overlap.
#[derive(Default)]
pub struct Coverage(Vec<Segment>);

impl Coverage {
    /// Returns how many of its seconds had not been counted yet.
    pub fn add(&mut self, new: Segment) -> f64 {
        let from = self.0.iter().rposition(|old| old.last <= new.first).map_or(0, |at| at + 1);
        let to = from + self.0[from..].partition_point(|old| old.first < new.last);
        let met = &self.0[from..to];
        let seconds = (new.seconds - met.iter().map(|old| old.overlap(&new)).sum::<f64>()).max(0.0);
        let joined = met.iter().fold(Segment { seconds, ..new }, Segment::joined);
        self.0.splice(from..to, [joined]);
        seconds
    }

    pub fn end(&self) -> Option<Instant> {
        self.0.last().map(|segment| segment.last)
    }

    /// Keeps only what the entries that are still to come need. They began at `pending`, in order,
    /// and each needs just the sum of what lies after its beginning.
    pub fn compact(&mut self, pending: &[Instant]) {
        let latest = self.0.split_off(self.0.len().saturating_sub(LATEST_KEPT));
        let begun_by = |moment: Instant| pending.partition_point(|&began| began <= moment);
        self.0.retain(|segment| begun_by(segment.last) > 0);
        self.0.dedup_by(|later, earlier| {
            let are_alike = begun_by(earlier.first) == begun_by(later.last);
            if are_alike {
                *earlier = earlier.joined(later);
            }
            are_alike
        });
        self.0.extend(latest);
    }
}

#[test]
fn each_entry_gets_the_moments_that_no_earlier_one_took_however_often_it_is_compacted() {
    let zero = Instant::now();
    let at = |tick: usize| zero + std::time::Duration::from_millis(tick as u64);
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let entry = |_| {
            let (start, longest) =
                (random.usize(..20_000), if random.u8(..60) == 0 { 9000 } else { 9 });
            start..start + random.usize(1..longest)
        };
        let mut entries = Vec::from_iter((0..600).map(entry));
        entries.sort_by_key(|entry| entry.end);
        let (mut coverage, mut is_taken) = (Coverage::default(), vec![false; 30_000]);
        for (done, entry) in entries.iter().enumerate() {
            if random.u8(..20) == 0 {
                let mut pending = Vec::from_iter(entries[done..].iter().map(|e| at(e.start)));
                pending.sort();
                coverage.compact(&pending);
            }
            let free = entry.clone().filter(|&tick| !std::mem::replace(&mut is_taken[tick], true));
            let own = coverage.add(Segment::between(at(entry.start), at(entry.end)));
            assert!((own - free.count() as f64 / 1e3).abs() < 1e-9, "seed {seed}, {entry:?}");
        }
        coverage.compact(&[]);
        assert!(coverage.0.len() <= LATEST_KEPT);
    }
}
