//! When the work of a span, a batch or a request was on a GPU, in a bounded amount of memory.
//!
//! A request may be in 100,000 batches. So only its longest gaps and its latest ones are kept, and of
//! the others only their sum. Work that is heard of late may fall among those, and the sum is then
//! known only between two bounds.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Instant;

use smallvec::SmallVec;

use super::holds::Location;
use crate::analysis::NameId;
use crate::device::Measurement;

const MAX_STRETCHES: usize = 64;
/// Compacting keeps so many of the latest gaps, and as many of the longest before them. It also
/// keeps the first, since a request that joins a running batch has work from before it opened.
const GAPS_KEPT: usize = 16;
/// Batches of further names are in no run.
const MAX_RUN_NAMES: usize = 4;
const MAX_LOCATIONS: usize = 16;

#[derive(Clone, Default)]
pub struct Work {
    /// They are in order, with a gap between each and the next.
    pub(super) stretches: Vec<Stretch>,
    pub(super) locations: SmallVec<[Location; 1]>,
    /// Any part of it may have run so many seconds later.
    pub(super) placement_error: f64,
    /// A part is missing, so a gap may not be one.
    pub(super) is_incomplete: bool,
}

#[derive(Clone)]
pub(super) struct Stretch {
    pub time: Range<Instant>,
    /// Bounds on the seconds of the gaps that it was joined across, and on the longest of them.
    pub least_idle: f64,
    pub most_idle: f64,
    pub longest_idle: f64,
    pub runs: Runs,
}

/// Consecutive batches of one name.
#[derive(Clone)]
pub(super) struct Run {
    pub name: NameId,
    pub time: Range<Instant>,
    pub batches: u64,
}

#[derive(Clone, Default)]
pub(super) struct Runs(pub SmallVec<[Run; 1]>);

/// It is 0 for a range that ends before it starts.
pub(super) fn seconds(time: &Range<Instant>) -> f64 {
    (time.end - time.start).as_secs_f64()
}

pub(super) fn overlap(a: &Range<Instant>, b: &Range<Instant>) -> Range<Instant> {
    a.start.max(b.start)..a.end.min(b.end)
}

fn hull(a: &Range<Instant>, b: &Range<Instant>) -> Range<Instant> {
    a.start.min(b.start)..a.end.max(b.end)
}

impl Work {
    pub fn of_entry(location: Location, measurement: &Measurement) -> Self {
        let stretch = measurement.ran.map(|(start, end)| Stretch::of(start.instant..end.instant));
        Self {
            is_incomplete: stretch.is_none(),
            stretches: stretch.into_iter().collect(),
            locations: [location].into(),
            placement_error: measurement.placement_error.unwrap_or(0.0),
        }
    }

    /// From the start of its first part to the end of its last.
    pub(super) fn extent(&self) -> Option<Range<Instant>> {
        Some(self.stretches.first()?.time.start..self.stretches.last()?.time.end)
    }

    /// Makes all of it count as one batch.
    pub(super) fn into_batch(mut self, name: NameId) -> Self {
        if let Some(time) = self.extent() {
            self.stretches[0].runs.add(&Run { name, time, batches: 1 });
        }
        self
    }

    pub fn add(&mut self, other: &Self) {
        self.is_incomplete |= other.is_incomplete;
        self.placement_error = self.placement_error.max(other.placement_error);
        for location in &other.locations {
            if self.locations.len() < MAX_LOCATIONS && !self.locations.contains(location) {
                self.locations.push(*location);
            }
        }
        other.stretches.iter().for_each(|stretch| self.insert(stretch.clone()));
        if self.stretches.len() > MAX_STRETCHES {
            self.compact();
        }
    }

    pub(super) fn insert(&mut self, new: Stretch) {
        let from = self.stretches.partition_point(|old| old.time.end < new.time.start);
        let to = self.stretches.partition_point(|old| old.time.start <= new.time.end);
        let joined = self.stretches.drain(from..to).fold(new, |all, old| all.joined(&old));
        self.stretches.insert(from, joined);
    }

    /// The gaps between its stretches, in order.
    pub(super) fn gaps(&self) -> impl Iterator<Item = Range<Instant>> {
        self.stretches.windows(2).map(|pair| pair[0].time.end..pair[1].time.start)
    }

    fn compact(&mut self) {
        let mut older = Vec::from_iter(self.gaps());
        let middle = older[1].start..older[older.len() - GAPS_KEPT].start;
        older.truncate(older.len() - GAPS_KEPT);
        older.select_nth_unstable_by_key(GAPS_KEPT, |gap| Reverse(gap.end - gap.start));
        let is_kept = |start: Instant| {
            !middle.contains(&start) || older[..GAPS_KEPT].iter().any(|gap| gap.start == start)
        };
        self.stretches.dedup_by(|later, earlier| {
            let is_joined = !is_kept(earlier.time.end);
            if is_joined {
                *earlier = earlier.clone().joined(later);
            }
            is_joined
        });
    }
}

impl Stretch {
    pub fn of(time: Range<Instant>) -> Self {
        let time = time.start..time.end.max(time.start);
        Self { time, least_idle: 0.0, most_idle: 0.0, longest_idle: 0.0, runs: Runs::default() }
    }

    /// Where the two overlap, the work of each may or may not fill the gaps of the other.
    fn joined(mut self, other: &Self) -> Self {
        let common = overlap(&self.time, &other.time);
        let (both, gap) = (seconds(&common), seconds(&(common.end..common.start)));
        let least = |own: &Self| (own.least_idle - both).max(0.0);
        let most_outside = |own: &Self| own.most_idle.min(seconds(&own.time) - both);
        let most_inside = both.min(self.most_idle).min(other.most_idle);
        let most = most_outside(&self) + most_outside(other) + most_inside;
        let most_idle = gap + most.min(self.most_idle + other.most_idle);
        other.runs.0.iter().for_each(|run| self.runs.add(run));
        Self {
            time: hull(&self.time, &other.time),
            least_idle: gap + least(&self) + least(other),
            most_idle,
            longest_idle: gap.max(self.longest_idle).max(other.longest_idle).min(most_idle),
            runs: self.runs,
        }
    }
}

impl Runs {
    pub fn add(&mut self, run: &Run) {
        if let Some(own) = self.0.iter_mut().find(|own| own.name == run.name) {
            (own.time, own.batches) = (hull(&own.time, &run.time), own.batches + run.batches);
        } else if self.0.len() < MAX_RUN_NAMES {
            self.0.push(run.clone());
        }
    }
}

#[test]
fn the_true_gaps_are_within_the_bounds_and_exact_if_work_comes_nearly_in_order() {
    let zero = Instant::now();
    let at = |tick: usize| zero + std::time::Duration::from_millis(tick as u64);
    for seed in 0..200 {
        let (mut random, is_in_order) = (fastrand::Rng::with_seed(seed), seed % 2 == 0);
        let part = |_| {
            let start = random.usize(..20_000);
            start..start + random.usize(1..30)
        };
        let mut parts = Vec::from_iter((0..1000).map(part));
        if is_in_order {
            parts.sort_by_key(|part| part.start);
            parts.chunks_mut(8).for_each(|near| random.shuffle(near));
        }
        let (mut sums, mut is_busy) = ([Work::default(), Work::default()], vec![false; 20_030]);
        for part in parts {
            let stretches = vec![Stretch::of(at(part.start)..at(part.end))];
            let sum = &mut sums[usize::from(!is_in_order && random.bool())];
            sum.add(&Work { stretches, ..Work::default() }.into_batch(NameId::new(0)));
            assert!(sum.stretches.len() <= MAX_STRETCHES);
            is_busy[part].fill(true);
        }
        let [mut work, other] = sums;
        work.add(&other);

        let idle = Vec::from_iter(is_busy.split(|&busy| busy).map(|gap| gap.len() as f64 / 1e3));
        let idle = &idle[1..idle.len() - 1];
        let (truth, longest) = (idle.iter().sum::<f64>(), idle.iter().copied().fold(0.0, f64::max));
        let (all, kept) = (&work.stretches, Vec::from_iter(work.gaps().map(|gap| seconds(&gap))));
        let least = all.iter().map(|own| own.least_idle).chain(kept.clone()).sum::<f64>();
        let most = all.iter().map(|own| own.most_idle).chain(kept.clone()).sum::<f64>();
        assert!(
            (least - 1e-9..most + 1e-9).contains(&truth),
            "seed {seed}: {least} {most} {truth}"
        );
        let bound = all.iter().map(|own| own.longest_idle).chain(kept.clone()).fold(0.0, f64::max);
        assert!(longest < bound + 1e-9, "seed {seed}: {longest} {bound}");
        if is_in_order {
            assert!(most - least < 1e-9, "seed {seed}: {least} {most}");
            assert!(kept.iter().any(|gap| (gap - longest).abs() < 1e-9), "seed {seed}");
        }
        assert_eq!(
            all.iter().flat_map(|own| &own.runs.0).map(|run| run.batches).sum::<u64>(),
            1000
        );
    }
}
