//! The live totals of each timer name. Each thread has its own row of a name, and a reading adds
//! them up.

use std::sync::{Arc, Mutex, MutexGuard, RwLock};
use std::time::Instant;

use foldhash::HashMap;

use crate::analysis::InFlight;
use crate::analysis::TimerTotals;
use crate::analysis::{NameId, OTHER_NAMES, has_room};
use crate::base::{Sharded, Untimed, lock, read, write};

const ADDED_AT_ONCE: usize = 32;
/// This keeps a row's unadded times within 32 KiB.
const MAX_LEFT_FOR_GPU_TIMES: u64 = 4000;

#[derive(Default)]
pub struct Rows {
    by_name: RwLock<HashMap<Arc<str>, Named>>,
    by_id: RwLock<Vec<Arc<str>>>,
    by_thread: Sharded<Mutex<HashMap<Arc<str>, Arc<Row>>>>,
}

#[derive(Default)]
struct Named {
    id: NameId,
    rows: Vec<Arc<Row>>,
    /// On the run's clock.
    taken_at: Option<f64>,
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
        let id = NameId::new(all.len());
        let add = || {
            let named = all.entry(name.clone()).or_insert_with(|| {
                write(&self.by_id).push(name.clone());
                Named { id, ..Named::default() }
            });
            let row = Row::new(name.clone(), named.id);
            named.rows.push(row.clone());
            row
        };
        own.entry(name.clone()).or_insert_with(add).clone()
    }

    /// Every name so far, in the order of their ids.
    pub fn names(&self) -> Vec<Arc<str>> {
        read(&self.by_id).clone()
    }

    pub fn name(&self, id: NameId) -> Arc<str> {
        read(&self.by_id)[id.index()].clone()
    }

    pub fn all(&self) -> Vec<Arc<Row>> {
        read(&self.by_name).values().flat_map(|named| named.rows.iter().cloned()).collect()
    }

    /// Each name's, whether taken or not.
    pub(super) fn whole(&self) -> HashMap<Arc<str>, Reading> {
        let mut readings = HashMap::<_, Reading>::default();
        for row in self.all() {
            let (reading, mut figures) =
                (readings.entry(row.name.clone()).or_default(), lock(&row.figures));
            reading.totals.merge(&figures.taken);
            figures.add_to(reading);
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
            figures.add_to(&mut reading);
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
                figures.unadded.clear();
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

/// A time that goes into a histogram.
#[derive(Clone, Copy)]
pub enum Reported {
    Duration(Clock),
    QueueDelay,
}

impl Reported {
    pub const ALL: [Self; 3] =
        [Self::Duration(Clock::Host), Self::Duration(Clock::Gpu), Self::QueueDelay];

    fn index(self) -> usize {
        match self {
            Self::Duration(clock) => clock as usize,
            Self::QueueDelay => 2,
        }
    }
}

pub struct Row {
    pub name: Arc<str>,
    pub id: NameId,
    figures: Mutex<Figures>,
}

/// How often a row had been reset when a span closed. After one more, its GPU time is unwanted.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Generation(u64);

#[derive(Default)]
pub struct Figures {
    /// These are since the last take, which moves them to `taken`. So a span is added only once.
    fresh: TimerTotals,
    taken: TimerTotals,
    /// Host times that belong in `fresh`. One is left for each GPU time that is pending, and is added
    /// with it, off the span's thread. The processor can overlap the work of adding several others.
    unadded: Vec<f64>,
    generation: Generation,
    pending: u64,
    open: OpenStarts,
    /// The times that their histograms do not have yet.
    unreported: [Vec<f64>; Reported::ALL.len()],
}

/// When the open spans began, added up, which is all that the sum of their ages needs.
#[derive(Default)]
struct OpenStarts {
    count: u64,
    /// The start of the span that opened when none was open.
    first: Option<Instant>,
    nanoseconds_after_first: i128,
}

impl OpenStarts {
    /// Subtracting instants is slow, and spans of one name are seldom open together.
    #[inline(never)]
    fn after_first(&self, moment: Instant) -> i128 {
        match self.first {
            Some(first) if moment > first => (moment - first).as_nanos().cast_signed(),
            Some(first) if moment < first => -(first - moment).as_nanos().cast_signed(),
            _ => 0,
        }
    }

    #[inline]
    fn add(&mut self, start: Instant) {
        if self.count == 0 {
            (self.first, self.nanoseconds_after_first) = (Some(start), 0);
        } else {
            self.nanoseconds_after_first += self.after_first(start);
        }
        self.count += 1;
    }

    #[inline]
    fn remove(&mut self, start: Instant) {
        self.count = self.count.saturating_sub(1);
        if self.count > 0 {
            self.nanoseconds_after_first -= self.after_first(start);
        }
    }

    fn ages(&self, now: Instant) -> Option<f64> {
        let ages = i128::from(self.count) * self.after_first(now) - self.nanoseconds_after_first;
        (self.count > 0).then_some(ages as f64 / 1e9)
    }
}

impl Row {
    fn new(name: Arc<str>, id: NameId) -> Arc<Self> {
        Arc::new(Self { name, id, figures: Mutex::default() })
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Figures> {
        lock(&self.figures)
    }

    /// The span is running until `created` is given to [`Figures::close`] or [`Self::forget`].
    #[inline]
    pub fn open(&self, created: Instant) {
        self.lock().open.add(created);
    }

    pub fn forget(&self, created: Instant) {
        self.lock().open.remove(created);
    }

    pub fn mark_as_sample(&self, one_in: u64) {
        self.lock().fresh.sampled_one_in = Some(one_in);
    }

    pub fn add_bytes(&self, sent: u64, received: u64) {
        self.lock().fresh.add_bytes(sent, received);
    }
}

impl Figures {
    /// With `expects_gpu`, the span is pending until [`Self::add_gpu`].
    #[inline]
    pub fn close(&mut self, created: Instant, seconds: f64, expects_gpu: bool) -> Generation {
        self.open.remove(created);
        self.unadded.push(seconds);
        self.pending += u64::from(expects_gpu);
        let left = self.pending.min(MAX_LEFT_FOR_GPU_TIMES) as usize;
        if self.unadded.len() >= left + ADDED_AT_ONCE {
            self.add_host_times(left);
        }
        self.generation
    }

    /// Adds all but the first `left` of them.
    fn add_host_times(&mut self, left: usize) {
        self.unadded.drain(left..).for_each(|seconds| self.fresh.host.add(seconds));
    }

    pub fn add_gpu(&mut self, closed_in: Generation, seconds: Result<f64, Untimed>) {
        if self.generation == closed_in {
            self.pending = self.pending.saturating_sub(1);
            if let Some(host_seconds) = self.unadded.pop() {
                self.fresh.host.add(host_seconds);
            }
            match seconds {
                Ok(seconds) => self.fresh.gpu.add(seconds),
                Err(Untimed::Skipped) => self.fresh.skipped += 1,
                Err(_) => self.fresh.untimed += 1,
            }
        }
    }

    /// Returns how many there now are.
    #[inline]
    pub fn add_unreported(&mut self, kind: Reported, seconds: f64) -> usize {
        self.unreported[kind.index()].push(seconds);
        self.unreported[kind.index()].len()
    }

    pub fn take_unreported(&mut self, kind: Reported) -> Vec<f64> {
        std::mem::take(&mut self.unreported[kind.index()])
    }

    fn add_to(&mut self, reading: &mut Reading) {
        self.add_host_times(0);
        reading.totals.merge(&self.fresh);
        reading.in_flight.pending += self.pending;
        if let Some(ages) = self.open.ages(Instant::now()) {
            *reading.in_flight.running.get_or_insert(0.0) += ages;
        }
    }
}

#[test]
fn the_ages_of_open_spans_add_up_whichever_closes_first() {
    let (zero, mut open) = (Instant::now(), OpenStarts::default());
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
        let (mut random, mut figures) = (fastrand::Rng::with_seed(seed), Figures::default());
        let (now, mut count, mut total) = (Instant::now(), 0, 0.0);
        for _ in 0..10 {
            for _ in 0..random.usize(..6000) {
                let seconds = f64::from(random.u8(..));
                figures.close(now, seconds, seed > 0 && random.bool());
                (count, total) = (count + 1, total + seconds);
                assert!(figures.unadded.len() <= 4096);
            }
            for _ in 0..random.u64(..=figures.pending) {
                figures.add_gpu(Generation::default(), Ok(1.0));
            }
            if random.bool() {
                let mut reading = Reading::default();
                figures.add_to(&mut reading);
                let host = reading.totals.host.distribution().unwrap();
                assert_eq!((host.count, host.total), (count, total), "seed {seed}");
            }
        }
    }
}
