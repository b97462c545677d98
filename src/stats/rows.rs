//! The live totals of each timer name.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, RwLock};
use std::time::Instant;

use foldhash::HashMap;

use super::calls::Calibration;
use super::growth::GrowthWatch;
use super::layers::Layers;
use crate::analysis::{InFlight, LeftOut, NameId, OTHER_NAMES, TimerTotals, has_room};
use crate::base::{Untimed, lock, read, write};

#[derive(Default)]
pub struct Rows {
    table: RwLock<Table>,
    pub layers: Layers,
    pub calibration: Arc<Mutex<Calibration>>,
    /// When the first step after the warm-up began.
    pub warm_up_ended: Arc<OnceLock<Instant>>,
}

#[derive(Default)]
struct Table {
    by_name: HashMap<Arc<str>, Arc<Row>>,
    by_id: Vec<Arc<Row>>,
}

impl Table {
    /// `name`, or [`OTHER_NAMES`] if there is no room for it.
    fn fitting<'a>(&self, name: &'a str) -> &'a str {
        let has_row = |name: &str| self.by_name.contains_key(name);
        if has_room(self.by_id.len(), name, has_row) { name } else { OTHER_NAMES }
    }

    fn find(&self, name: &str) -> Option<Arc<Row>> {
        self.by_name.get(name).or_else(|| self.by_name.get(self.fitting(name))).cloned()
    }
}

/// A name's figures, since `since` on the run's clock or else since the last reset.
pub struct RowReading {
    pub id: NameId,
    pub totals: TimerTotals,
    pub in_flight: InFlight,
    pub since: Option<f64>,
}

impl Rows {
    /// The row of `name`, or of [`OTHER_NAMES`] if there is no room for it.
    pub fn named(&self, name: &str) -> Arc<Row> {
        if let Some(row) = read(&self.table).find(name) {
            return row;
        }
        let mut table = write(&self.table);
        table.find(name).unwrap_or_else(|| {
            let (name, id) = (table.fitting(name).into(), NameId::new(table.by_id.len()));
            let row = Arc::new(Row {
                name,
                id,
                figures: Mutex::default(),
                left_out: AtomicU64::new(0),
                calibration: self.calibration.clone(),
                warm_up_ended: self.warm_up_ended.clone(),
            });
            table.by_name.insert(row.name.clone(), row.clone());
            table.by_id.push(row.clone());
            row
        })
    }

    /// Every name so far, in the order of their ids.
    pub fn names(&self) -> Vec<Arc<str>> {
        read(&self.table).by_id.iter().map(|row| row.name.clone()).collect()
    }

    pub fn name(&self, id: NameId) -> Arc<str> {
        read(&self.table).by_id[id.index()].name.clone()
    }

    pub fn all(&self) -> Vec<Arc<Row>> {
        read(&self.table).by_id.clone()
    }

    /// Since it was last taken. With `take_at`, the next reading starts from then.
    pub(super) fn read(&self, name: &str, take_at: Option<f64>) -> Option<RowReading> {
        let row = read(&self.table).by_name.get(name)?.clone();
        let figures = &mut *row.up_to_date();
        let reading = RowReading {
            id: row.id,
            totals: row.calibrated(figures.fresh.clone()),
            in_flight: figures.in_flight(),
            since: figures.taken_at,
        };
        if take_at.is_some() {
            figures.taken_at = take_at;
            figures.taken.merge(&std::mem::take(&mut figures.fresh));
        }
        Some(reading)
    }

    pub(super) fn reset(&self) {
        for row in self.all() {
            let figures = &mut *row.up_to_date();
            (figures.fresh, figures.taken, figures.taken_at, figures.pending) = Default::default();
            figures.growth.clear();
            figures.generation.0 += 1;
        }
        self.layers.reset();
        *lock(&self.calibration) = Calibration::default();
    }
}

pub struct Row {
    pub name: Arc<str>,
    pub id: NameId,
    figures: Mutex<Figures>,
    /// Adopted entries that were not timed, and that `figures` lacks. Counting one does not lock those.
    left_out: AtomicU64,
    calibration: Arc<Mutex<Calibration>>,
    warm_up_ended: Arc<OnceLock<Instant>>,
}

/// How often a row had been reset when a span closed. After one more, its GPU time is unwanted.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Generation(u64);

#[derive(Default)]
struct Figures {
    /// These are since the last take, which moves them to `taken`. So a span is added only once.
    fresh: TimerTotals,
    taken: TimerTotals,
    /// This is on the run's clock.
    taken_at: Option<f64>,
    generation: Generation,
    /// How many closed spans still lack their GPU time.
    pending: u64,
    open: OpenStarts,
    /// The bytes sent and received, which no pause or reset touches, for `timer.io`.
    bytes_since_start: [u64; 2],
    /// By `hw.id`.
    growth: HashMap<Option<Arc<str>>, GrowthWatch>,
}

impl Figures {
    fn in_flight(&self) -> InFlight {
        InFlight { pending: self.pending, running: self.open.ages(Instant::now()) }
    }
}

impl Row {
    /// The span is running until `created` is given to [`Self::close`] or [`Self::forget`].
    pub fn open(&self, created: Instant) {
        lock(&self.figures).open.add(created);
    }

    pub fn forget(&self, created: Instant) {
        lock(&self.figures).open.remove(created);
    }

    /// Counts a span's host time and its self time. With `expects_gpu`, it is pending until [`Self::add_gpu`].
    pub fn close(
        &self,
        created: Instant,
        [seconds, own]: [f64; 2],
        expects_gpu: bool,
    ) -> Generation {
        let mut figures = lock(&self.figures);
        figures.open.remove(created);
        figures.fresh.host.add(seconds);
        if self.is_in_warm_up(created) {
            figures.fresh.warm_up_host.add(seconds);
        }
        figures.fresh.host_self.add(own);
        figures.pending += u64::from(expects_gpu);
        figures.generation
    }

    /// `surplus` is the part of the seconds that is not in its share, and `own` its self time.
    pub fn add_gpu(
        &self,
        created: Instant,
        closed_in: Generation,
        seconds: Result<f64, Untimed>,
        surplus: f64,
        own: f64,
    ) {
        let mut figures = lock(&self.figures);
        if figures.generation == closed_in {
            figures.pending = figures.pending.saturating_sub(1);
            match seconds {
                Ok(seconds) => {
                    figures.fresh.gpu.add(seconds);
                    if self.is_in_warm_up(created) {
                        figures.fresh.warm_up_gpu.add(seconds);
                    }
                    figures.fresh.surplus += surplus;
                    figures.fresh.gpu_self.add(own);
                }
                Err(Untimed::Skipped) => figures.fresh.skipped += 1,
                Err(_) => figures.fresh.untimed += 1,
            }
        }
    }

    fn is_in_warm_up(&self, created: Instant) -> bool {
        self.warm_up_ended.get().is_none_or(|&ended| created < ended)
    }

    /// Whether the row has not been reset since then.
    pub fn is_current(&self, closed_in: Generation) -> bool {
        lock(&self.figures).generation == closed_in
    }

    pub fn add_left_out(&self) {
        self.left_out.fetch_add(1, Ordering::Relaxed);
    }

    /// Takes a timed entry's seconds, for those that are left out. Timing may have added the `delay` to `gpu`.
    pub fn add_sample(&self, weight: f64, seconds: [f64; 3]) {
        let [host, gpu, delay] = seconds.map(|seconds| weight * seconds);
        let sample = LeftOut { count: 0, weight, host, gpu, delay };
        lock(&self.figures).fresh.left_out.merge(&sample);
    }

    /// Takes the bytes that a span left allocated, and all that were allocated `after` it.
    pub fn add_memory(&self, device: Option<&Arc<str>>, change: i64, after: i64) {
        let mut figures = lock(&self.figures);
        figures.fresh.add_memory_change(change);
        figures.growth.entry(device.cloned()).or_default().add(change, after);
    }

    pub fn mark_as_sample(&self, one_in: u64) {
        lock(&self.figures).fresh.sampled_one_in = Some(one_in);
    }

    /// The bytes go into the summary only if `is_counted`.
    pub fn add_bytes(&self, [sent, received]: [u64; 2], is_counted: bool) {
        let mut figures = lock(&self.figures);
        let [all_sent, all_received] = figures.bytes_since_start;
        figures.bytes_since_start =
            [all_sent.saturating_add(sent), all_received.saturating_add(received)];
        if is_counted {
            figures.fresh.add_bytes(sent, received);
        }
    }

    pub fn bytes_since_start(&self) -> [u64; 2] {
        lock(&self.figures).bytes_since_start
    }

    /// Its totals since the last reset, whether taken or not.
    pub(super) fn whole(&self) -> (TimerTotals, InFlight) {
        let figures = self.up_to_date();
        let mut totals = figures.taken.clone();
        totals.merge(&figures.fresh);
        (self.calibrated(totals), figures.in_flight())
    }

    /// Takes the cost of timing out of the GPU time at which left-out entries are counted.
    fn calibrated(&self, mut totals: TimerTotals) -> TimerTotals {
        let LeftOut { gpu, delay, .. } = &mut totals.left_out;
        *gpu = lock(&self.calibration).untimed(*gpu, std::mem::take(delay));
        totals
    }

    fn up_to_date(&self) -> MutexGuard<'_, Figures> {
        let mut figures = lock(&self.figures);
        figures.fresh.left_out.count += self.left_out.swap(0, Ordering::Relaxed);
        let growths = figures.growth.values().filter_map(GrowthWatch::growth);
        figures.fresh.memory_growth = growths.max_by_key(|growth| growth.bytes);
        figures.taken.memory_growth = None;
        figures
    }
}

/// When the open spans began, added up, which is all that the sum of their ages needs.
struct OpenStarts {
    count: u64,
    origin: Instant,
    nanoseconds_after_origin: i128,
}

impl Default for OpenStarts {
    fn default() -> Self {
        Self { count: 0, origin: Instant::now(), nanoseconds_after_origin: 0 }
    }
}

impl OpenStarts {
    /// It is negative for a span that is older than its row, as a renamed one may be.
    fn after_origin(&self, moment: Instant) -> i128 {
        let [after, before] =
            [moment - self.origin, self.origin - moment].map(|time| time.as_nanos().cast_signed());
        after - before
    }

    fn add(&mut self, start: Instant) {
        self.count += 1;
        self.nanoseconds_after_origin += self.after_origin(start);
    }

    fn remove(&mut self, start: Instant) {
        self.count = self.count.saturating_sub(1);
        self.nanoseconds_after_origin -= self.after_origin(start);
    }

    fn ages(&self, now: Instant) -> Option<f64> {
        let ages = i128::from(self.count) * self.after_origin(now) - self.nanoseconds_after_origin;
        (self.count > 0).then_some(ages as f64 / 1e9)
    }
}

#[test]
fn the_ages_of_open_spans_add_up_whichever_closes_first() {
    let (mut open, zero) = (OpenStarts::default(), Instant::now());
    let at = |seconds| zero + std::time::Duration::from_secs(seconds);
    [5, 2, 7].into_iter().for_each(|start| open.add(at(start)));
    open.remove(at(5));
    assert_eq!(open.ages(at(10)), Some(11.0));
    [2, 7].into_iter().for_each(|start| open.remove(at(start)));
    assert_eq!(open.ages(at(10)), None);
    open.add(at(9));
    assert_eq!(open.ages(at(10)), Some(1.0));
}

#[test]
fn every_host_time_is_counted_once_however_far_behind_the_gpu_times_are() {
    for seed in 0..20 {
        let (mut random, row) = (fastrand::Rng::with_seed(seed), Rows::default().named("work"));
        let (now, mut count, mut total) = (Instant::now(), 0, 0.0);
        for _ in 0..10 {
            for _ in 0..random.usize(1..600) {
                let seconds = f64::from(random.u8(..));
                row.close(now, [seconds; 2], random.bool());
                (count, total) = (count + 1, total + seconds);
            }
            for _ in 0..random.u64(..=row.whole().1.pending) {
                row.add_gpu(now, Generation::default(), Ok(1.0), 0.0, 1.0);
            }
            let host = row.whole().0.host.distribution().unwrap();
            assert_eq!((host.count, host.total), (count, total), "seed {seed}");
        }
    }
}
