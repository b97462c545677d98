//! The live totals that the timing layer adds to.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, RwLock};

use super::{Durations, Summary, TimerSummary};
use crate::base::{lock, read, write};

/// Names are also metric labels, and an instrument holds 2,000 series.
pub const MAX_NAMES: usize = 500;
/// The row for all names past [`MAX_NAMES`].
pub const OTHER_NAMES: &str = "(other)";

#[derive(Default)]
pub struct Statistics {
    rows: RwLock<HashMap<Arc<str>, Arc<Row>>>,
    devices: RwLock<BTreeMap<i32, String>>,
}

pub struct Row {
    pub name: Arc<str>,
    totals: Mutex<Totals>,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    host: Sum,
    gpu: Sum,
    pending: u64,
    untimed: u64,
}

#[derive(Clone, Copy, Default)]
struct Sum {
    count: u64,
    seconds: f64,
}

impl Sum {
    fn add(&mut self, seconds: f64) {
        self.count += 1;
        self.seconds += seconds;
    }

    fn durations(self) -> Option<Durations> {
        let Self { count, seconds: total } = self;
        (count > 0).then(|| Durations { count, total, mean: total / count as f64 })
    }
}

impl Row {
    /// With `expects_gpu`, the span is pending until [`Self::add_gpu`].
    pub fn add_host(&self, seconds: f64, expects_gpu: bool) {
        let mut totals = lock(&self.totals);
        totals.host.add(seconds);
        totals.pending += u64::from(expects_gpu);
    }

    /// `None` for a span that could not be timed.
    pub fn add_gpu(&self, seconds: Option<f64>) {
        let mut totals = lock(&self.totals);
        totals.pending = totals.pending.saturating_sub(1);
        match seconds {
            Some(seconds) => totals.gpu.add(seconds),
            None => totals.untimed += 1,
        }
    }

    fn summary(&self) -> Option<TimerSummary> {
        let Totals { host, gpu, pending, untimed } = *lock(&self.totals);
        let (host, gpu) = (host.durations()?, gpu.durations());
        Some(TimerSummary { name: self.name.to_string(), host, gpu, pending, untimed })
    }
}

impl Statistics {
    /// The row for `name`, or the row [`OTHER_NAMES`] if there is no room for it.
    pub fn row(&self, name: &str) -> Arc<Row> {
        if let Some(row) = read(&self.rows).get(name) {
            return row.clone();
        }
        let mut rows = write(&self.rows);
        let fits = rows.len() < MAX_NAMES || rows.contains_key(name);
        let name: Arc<str> = if fits { name } else { OTHER_NAMES }.into();
        let new_row = || Arc::new(Row { name: name.clone(), totals: Mutex::default() });
        rows.entry(name.clone()).or_insert_with(new_row).clone()
    }

    pub fn note_device(&self, ordinal: i32, name: &str) {
        if !read(&self.devices).contains_key(&ordinal) {
            write(&self.devices).insert(ordinal, format!("{name} (device {ordinal})"));
        }
    }

    pub fn summary(&self) -> Summary {
        let longest = |t: &TimerSummary| t.gpu.map_or(0.0, |gpu| gpu.total).max(t.host.total);
        let mut timers: Vec<_> =
            read(&self.rows).values().filter_map(|row| row.summary()).collect();
        timers.sort_by(|a, b| longest(b).total_cmp(&longest(a)).then_with(|| a.name.cmp(&b.name)));
        Summary { timers, devices: read(&self.devices).values().cloned().collect() }
    }
}
