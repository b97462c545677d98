//! The live totals of each timer name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, RwLock};
use std::time::Instant;

use super::totals::{MAX_NAMES, OTHER_NAMES, TimerTotals};
use crate::base::{lock, read, write};

#[derive(Default)]
pub struct Rows(RwLock<HashMap<Arc<str>, Arc<Row>>>);

impl Rows {
    /// The row for `name`, or the row [`OTHER_NAMES`] if there is no room for it.
    pub fn named(&self, name: &str) -> Arc<Row> {
        self.find(name).unwrap_or_else(|| {
            let mut rows = write(&self.0);
            let fits = rows.len() < MAX_NAMES || rows.contains_key(name);
            let name: Arc<str> = if fits { name } else { OTHER_NAMES }.into();
            rows.entry(name.clone()).or_insert_with(|| Arc::new(Row::new(name))).clone()
        })
    }

    pub fn find(&self, name: &str) -> Option<Arc<Row>> {
        read(&self.0).get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Row>> {
        read(&self.0).values().cloned().collect()
    }
}

pub struct Row {
    pub name: Arc<str>,
    origin: Instant,
    figures: Mutex<Figures>,
}

/// How often a row had been reset when a span closed. After one more, its GPU time is unwanted.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Generation(u64);

#[derive(Default)]
struct Figures {
    /// Since the last take, which moves them to `taken`. So a span is added only once.
    fresh: TimerTotals,
    taken: TimerTotals,
    /// On the run's clock.
    taken_at: Option<f64>,
    generation: Generation,
    pending: u64,
    open: u64,
    /// The open spans' starts added up, in nanoseconds from `origin`: all that their ages need.
    open_starts: i128,
}

/// The spans of a row that are not in its totals yet.
#[derive(Clone, Copy, Default)]
pub struct InFlight {
    pub pending: u64,
    pub running: Option<f64>,
}

/// A row since it was last taken, which was at `since` on the run's clock.
pub struct Reading {
    pub totals: TimerTotals,
    pub in_flight: InFlight,
    pub since: Option<f64>,
}

impl Row {
    fn new(name: Arc<str>) -> Self {
        Self { name, origin: Instant::now(), figures: Mutex::default() }
    }

    fn offset(&self, moment: Instant) -> i128 {
        let nanoseconds = |a: Instant, b| a.saturating_duration_since(b).as_nanos().cast_signed();
        nanoseconds(moment, self.origin) - nanoseconds(self.origin, moment)
    }

    /// The span is running until [`Self::close`] or [`Self::forget`].
    pub fn open(&self, created: Instant) {
        let mut figures = lock(&self.figures);
        figures.open += 1;
        figures.open_starts += self.offset(created);
    }

    pub fn forget(&self, created: Instant) {
        lock(&self.figures).stop_running(self.offset(created));
    }

    /// With `expects_gpu`, the span is pending until [`Self::add_gpu`].
    pub fn close(&self, created: Instant, seconds: f64, expects_gpu: bool) -> Generation {
        let mut figures = lock(&self.figures);
        figures.stop_running(self.offset(created));
        figures.fresh.host.add(seconds);
        figures.pending += u64::from(expects_gpu);
        figures.generation
    }

    /// `None` for a span that could not be timed.
    pub fn add_gpu(&self, closed_in: Generation, seconds: Option<f64>) {
        let mut figures = lock(&self.figures);
        if figures.generation == closed_in {
            figures.pending = figures.pending.saturating_sub(1);
            match seconds {
                Some(seconds) => figures.fresh.gpu.add(seconds),
                None => figures.fresh.untimed += 1,
            }
        }
    }

    pub fn mark_as_sample(&self, one_in: u64) {
        lock(&self.figures).fresh.sampled_one_in = Some(one_in);
    }

    pub fn add_bytes(&self, sent: u64, received: u64) {
        lock(&self.figures).fresh.add_bytes(sent, received);
    }

    pub(super) fn whole(&self) -> (TimerTotals, InFlight) {
        let figures = lock(&self.figures);
        let mut totals = figures.taken.clone();
        totals.merge(&figures.fresh);
        (totals, self.in_flight(&figures))
    }

    /// With `take_at`, the next reading starts from then.
    pub(super) fn read(&self, take_at: Option<f64>) -> Reading {
        let figures = &mut *lock(&self.figures);
        let (totals, since) = (figures.fresh.clone(), figures.taken_at);
        if take_at.is_some() {
            figures.taken.merge(&std::mem::take(&mut figures.fresh));
            figures.taken_at = take_at;
        }
        Reading { totals, in_flight: self.in_flight(figures), since }
    }

    pub(super) fn reset(&self) {
        let mut figures = lock(&self.figures);
        let Figures { open, open_starts, generation: Generation(resets), .. } = *figures;
        let generation = Generation(resets + 1);
        *figures = Figures { open, open_starts, generation, ..Figures::default() };
    }

    fn in_flight(&self, figures: &Figures) -> InFlight {
        let ages = i128::from(figures.open) * self.offset(Instant::now()) - figures.open_starts;
        InFlight {
            pending: figures.pending,
            running: (figures.open > 0).then(|| ages as f64 / 1e9),
        }
    }
}

impl Figures {
    fn stop_running(&mut self, start: i128) {
        self.open = self.open.saturating_sub(1);
        self.open_starts -= start;
    }
}
