//! The union of the times for which some streams were busy, so that no moment is counted twice.

use std::ops::Range;
use std::time::Instant;

/// Another thread's entry may be heard of late, and begin among the latest stretches.
const LATEST_KEPT: usize = 64;

/// Compacting joins stretches across their gaps, and then only `seconds` of the time is covered.
#[derive(Clone, Copy)]
struct Stretch {
    first: Instant,
    last: Instant,
    seconds: f64,
}

impl Stretch {
    fn overlap(&self, time: &Range<Instant>) -> f64 {
        (self.last.min(time.end) - self.first.max(time.start)).as_secs_f64().min(self.seconds)
    }

    fn joined(self, other: &Self) -> Self {
        Self {
            first: self.first.min(other.first),
            last: self.last.max(other.last),
            seconds: self.seconds + other.seconds,
        }
    }
}

#[derive(Default)]
pub struct Coverage {
    /// They are in order, and do not overlap.
    stretches: Vec<Stretch>,
    has_grown: bool,
}

impl Coverage {
    /// Returns how many of its seconds had not been counted yet.
    pub fn add(&mut self, time: Range<Instant>) -> f64 {
        let from = self.stretches.partition_point(|old| old.last <= time.start);
        let to = from + self.stretches[from..].partition_point(|old| old.first < time.end);
        let met = &self.stretches[from..to];
        let counted = met.iter().map(|old| old.overlap(&time)).sum::<f64>();
        let seconds = ((time.end - time.start).as_secs_f64() - counted).max(0.0);
        let new = Stretch { first: time.start, last: time.end, seconds };
        let joined = met.iter().fold(new, Stretch::joined);
        self.stretches.splice(from..to, [joined]);
        self.has_grown = true;
        seconds
    }

    /// Keeps only what the entries that are still to come need. They began at `pending`, in order,
    /// and each needs just the sum of what lies after its beginning. Returns whether it is still of use.
    pub fn compact(&mut self, pending: &[Instant]) -> bool {
        let all = &mut self.stretches;
        let begun_by = |moment: Instant| pending.partition_point(|&began| began <= moment);
        let is_needed = all.last().is_some_and(|last| begun_by(last.last) > 0);
        let latest = all.split_off(all.len().saturating_sub(LATEST_KEPT));
        all.retain(|stretch| begun_by(stretch.last) > 0);
        all.dedup_by(|later, earlier| {
            let are_alike = begun_by(earlier.first) == begun_by(later.last);
            if are_alike {
                *earlier = earlier.joined(later);
            }
            are_alike
        });
        all.extend(latest);
        std::mem::take(&mut self.has_grown) || is_needed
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
            let own = coverage.add(at(entry.start)..at(entry.end));
            assert!((own - free.count() as f64 / 1e3).abs() < 1e-9, "seed {seed}, {entry:?}");
        }
        coverage.compact(&[]);
        assert!(coverage.stretches.len() <= LATEST_KEPT);
    }
}
