//! The live totals of each timer name. Each thread has its own row of a name, and a reading adds
//! them up.

use std::sync::{Arc, Mutex, RwLock};
use std::time::Instant;

use foldhash::HashMap;

use super::totals::{OTHER_NAMES, TimerTotals, has_room};
use crate::base::{Sharded, lock, read, write};

#[derive(Default)]
pub struct Rows {
    by_name: RwLock<HashMap<Arc<str>, Named>>,
    by_thread: Sharded<Mutex<HashMap<Arc<str>, Arc<Row>>>>,
}

#[derive(Default)]
struct Named {
    rows: Vec<Arc<Row>>,
    /// On the run's clock.
    taken_at: Option<f64>,
}

/// The spans of a name that are not in its totals yet.
#[derive(Clone, Copy, Default)]
pub struct InFlight {
    pub pending: u64,
    pub running: Option<f64>,
}

/// A name's figures, since `since` on the run's clock or else since the last reset.
#[derive(Default)]
pub struct Reading {
    pub totals: TimerTotals,
    pub in_flight: InFlight,
    pub since: Option<f64>,
}

impl Rows {
    /// This thread's row for `name`, or for [`OTHER_NAMES`] if there is no room for it.
    pub fn named(&self, name: &str) -> Arc<Row> {
        let mut own = lock(self.by_thread.own());
        if let Some(row) = own.get(name) {
            return row.clone();
        }
        let fitting = |all: &HashMap<Arc<str>, Named>| {
            if has_room(all.len(), name, |name| all.contains_key(name)) {
                name
            } else {
                OTHER_NAMES
            }
        };
        if let Some(others) = own.get(fitting(&read(&self.by_name))) {
            return others.clone();
        }
        let mut all = write(&self.by_name);
        let name = fitting(&all);
        let name = all.get_key_value(name).map_or_else(|| name.into(), |(name, _)| name.clone());
        let add =
            || all.entry(name.clone()).or_default().rows.push_mut(Row::new(name.clone())).clone();
        own.entry(name.clone()).or_insert_with(add).clone()
    }

    pub fn all(&self) -> Vec<Arc<Row>> {
        read(&self.by_name).values().flat_map(|named| named.rows.iter().cloned()).collect()
    }

    /// Each name's, whether taken or not.
    pub(super) fn whole(&self) -> HashMap<Arc<str>, Reading> {
        let mut readings = HashMap::<_, Reading>::default();
        for row in self.all() {
            let (reading, figures) =
                (readings.entry(row.name.clone()).or_default(), lock(&row.figures));
            reading.totals.merge(&figures.taken);
            row.add_to(reading, &figures);
        }
        readings
    }

    /// Since it was last taken. With `take_at`, the next reading starts from then.
    pub(super) fn read(&self, name: &str, take_at: Option<f64>) -> Option<Reading> {
        let mut all = write(&self.by_name);
        let named = all.get_mut(name)?;
        let mut reading = Reading { since: named.taken_at, ..Reading::default() };
        named.taken_at = take_at.or(named.taken_at);
        for row in &named.rows {
            let figures = &mut *lock(&row.figures);
            row.add_to(&mut reading, figures);
            if take_at.is_some() {
                figures.taken.merge(&std::mem::take(&mut figures.fresh));
            }
        }
        Some(reading)
    }

    pub(super) fn reset(&self) {
        for named in write(&self.by_name).values_mut() {
            named.taken_at = None;
            for mut figures in named.rows.iter().map(|row| lock(&row.figures)) {
                (figures.fresh, figures.taken, figures.pending) = Default::default();
                figures.generation.0 += 1;
            }
        }
    }
}

#[derive(Clone, Copy)]
pub enum Clock {
    Host,
    Gpu,
}

impl Clock {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Gpu => "gpu",
        }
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
    generation: Generation,
    pending: u64,
    open: u64,
    /// The open spans' starts added up, in nanoseconds from `origin`: all that their ages need.
    open_starts: i128,
    /// The times on each [`Clock`] that the histogram does not have yet.
    unreported: [Vec<f64>; 2],
}

impl Row {
    fn new(name: Arc<str>) -> Arc<Self> {
        Arc::new(Self { name, origin: Instant::now(), figures: Mutex::default() })
    }

    fn offset(&self, moment: Instant) -> i128 {
        match moment.checked_duration_since(self.origin) {
            Some(after) => after.as_nanos().cast_signed(),
            None => -(self.origin - moment).as_nanos().cast_signed(),
        }
    }

    /// The span is running until `created` is given to [`Self::close`] or [`Self::forget`].
    pub fn open(&self, created: Instant) {
        let (start, mut figures) = (self.offset(created), lock(&self.figures));
        figures.open += 1;
        figures.open_starts += start;
    }

    pub fn forget(&self, created: Instant) {
        lock(&self.figures).stop_running(self.offset(created));
    }

    /// With `expects_gpu`, the span is pending until [`Self::add_gpu`].
    pub fn close(&self, created: Instant, seconds: f64, expects_gpu: bool) -> Generation {
        let (start, mut figures) = (self.offset(created), lock(&self.figures));
        figures.stop_running(start);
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

    /// Returns how many there now are.
    pub fn add_unreported(&self, clock: Clock, seconds: f64) -> usize {
        let unreported = &mut lock(&self.figures).unreported[clock as usize];
        unreported.push(seconds);
        unreported.len()
    }

    pub fn take_unreported(&self, clock: Clock) -> Vec<f64> {
        std::mem::take(&mut lock(&self.figures).unreported[clock as usize])
    }

    pub fn mark_as_sample(&self, one_in: u64) {
        lock(&self.figures).fresh.sampled_one_in = Some(one_in);
    }

    pub fn add_bytes(&self, sent: u64, received: u64) {
        lock(&self.figures).fresh.add_bytes(sent, received);
    }

    fn add_to(&self, reading: &mut Reading, figures: &Figures) {
        reading.totals.merge(&figures.fresh);
        reading.in_flight.pending += figures.pending;
        if figures.open > 0 {
            let ages = i128::from(figures.open) * self.offset(Instant::now()) - figures.open_starts;
            *reading.in_flight.running.get_or_insert(0.0) += ages as f64 / 1e9;
        }
    }
}

impl Figures {
    fn stop_running(&mut self, start: i128) {
        self.open = self.open.saturating_sub(1);
        self.open_starts -= start;
    }
}
