//! Keeps periodic reclaim from costing the program more than it gives back.

use std::time::{Duration, Instant};

/// Trims of the host's allocator may take this share of the run, and this much besides.
const SHARE_OF_RUN: f64 = 0.005;
const FREE_SECONDS: f64 = 0.02;
/// The program pays again for what it takes back: about a microsecond for each page of 4 KiB.
const SECONDS_PER_BYTE_FREED: f64 = 0.25e-9;

/// A smaller pool grows back in well under a millisecond.
const NOTABLE_BYTES: u64 = 32 << 20;
const REGROWN_IN_A_ROW: u32 = 3;

/// What the host's trims have cost so far.
pub struct TrimBudget {
    began: Instant,
    spent: f64,
    last: f64,
}

impl TrimBudget {
    pub fn new(began: Instant) -> Self {
        Self { began, spent: 0.0, last: 0.0 }
    }

    /// Whether another trim like the last would stay within the share.
    pub fn allows(&self, now: Instant) -> bool {
        self.spent + self.last <= FREE_SECONDS + (now - self.began).as_secs_f64() * SHARE_OF_RUN
    }

    pub fn charge(&mut self, took: Duration, freed: u64) {
        self.last = took.as_secs_f64() + freed as f64 * SECONDS_PER_BYTE_FREED;
        self.spent += self.last;
    }
}

/// Whether the CUDA pools take back what each trim returns.
#[derive(Default)]
pub struct Regrowth {
    /// What the pools held after the last trim and what that freed, until they are looked at again.
    trimmed: Option<(u64, u64)>,
    in_a_row: u32,
}

impl Regrowth {
    pub fn note_trim(&mut self, after: u64, freed: u64) {
        self.trimmed = (freed >= NOTABLE_BYTES).then_some((after, freed));
        if self.trimmed.is_none() {
            self.in_a_row = 0;
        }
    }

    pub fn take_trim(&mut self) -> Option<(u64, u64)> {
        self.trimmed.take()
    }

    /// Takes what the pools hold soon after that trim. Returns whether they keep growing back.
    pub fn keeps_growing_back(&mut self, (after, freed): (u64, u64), held: u64) -> bool {
        let has_regrown = held.saturating_sub(after) >= freed / 4 * 3;
        self.in_a_row = if has_regrown { self.in_a_row.saturating_add(1) } else { 0 };
        self.in_a_row >= REGROWN_IN_A_ROW
    }
}

#[test]
fn trims_of_any_cost_stay_within_their_share_and_never_stop_for_good() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (cost, gap) = (0.3 * random.f64().powi(3), 0.003 + random.f64().powi(3));
        let (zero, mut now, mut spent, mut last_trim) = (Instant::now(), 0.0, 0.0, 0.0);
        let mut budget = TrimBudget::new(zero);
        while now < 600.0 {
            now += gap;
            if budget.allows(zero + Duration::from_secs_f64(now)) {
                budget.charge(Duration::from_secs_f64(cost), 0);
                (now, spent, last_trim) = (now + cost, spent + cost, now);
            }
        }
        assert!(spent < now * 0.006 && last_trim > 500.0, "seed {seed}: {spent} s, {last_trim}");
    }
}
