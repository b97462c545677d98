//! The held and active time of each timer and card, for the summary, the counters and the timeline.
//!
//! Queued time is active at once. The rest waits in each card's `estimator` for NVML's samples, and is
//! settled by whichever thread brings the segment or the sample that makes it due.

mod estimator;
mod late;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;

pub use estimator::{HeldTime, Timers};

use super::clock::RunClock;
use crate::analysis::{CardTime, Interval, NameId, Utilization};
use crate::base::{Deadline, lock};
use crate::device::Device;
use estimator::Estimator;
use late::SettledTime;

/// Looking for what is due takes time in proportion to what is waiting.
const LOOK_EVERY: f64 = 0.25;
/// Settled periods are kept for the timeline, which takes them five times a second.
const PERIODS_KEPT: usize = 256;
/// The sample of the last moment comes within this time, unless NVML lags.
const LAST_SAMPLE_WITHIN: Duration = Duration::from_millis(1500);
/// Shutdown waits for it only if so many seconds, and so much of the held time, would else be unknown.
const WORTH_WAITING: (f64, f64) = (0.04, 0.05);
/// A run that is shorter than this is not made to wait at all.
const SHORTEST_RUN: f64 = 2.0;

pub struct ActiveTimes {
    /// By [`Device::card`].
    cards: Mutex<BTreeMap<usize, Card>>,
    clock: Arc<RunClock>,
}

#[derive(Default)]
struct Card {
    /// Samples may come before its first segment.
    device: Option<Arc<Device>>,
    estimator: Estimator,
    settled: SettledTime,
    looked_at: f64,
    unanswered_since: Option<f64>,
    /// Each timer's own time, which no pause or reset touches. Only settled time is held here.
    since_start: HashMap<Option<NameId>, CardTime>,
    held_since_start: f64,
    /// Each timer's time with that of the timers inside it: since the reset, and since it was last taken.
    timers: HashMap<NameId, [CardTime; 2]>,
    whole: CardTime,
    reset_at: f64,
    periods: VecDeque<(Interval, f64)>,
}

impl Card {
    fn add_to_timers(&mut self, timers: &Timers, time: CardTime) {
        for &name in timers.within.iter().filter(|_| timers.is_counted) {
            self.timers.entry(name).or_default().iter_mut().for_each(|sum| *sum += time);
        }
    }

    fn settle_if_due(&mut self, now: f64) {
        self.looked_at = now;
        if let Some(until) = self.estimator.due(now, self.unanswered_since) {
            self.settle(until);
        }
    }

    fn settle(&mut self, until: f64) {
        let settlement = self.estimator.settle(until);
        for (timers, time) in settlement.timers {
            *self.since_start.entry(timers.own).or_default() += time;
            self.add_to_timers(&timers, CardTime { held: 0.0, ..time });
        }
        self.whole += settlement.card;
        self.settled.add(until, settlement.card.held);
        self.periods.extend(settlement.periods);
        self.periods.drain(..self.periods.len().saturating_sub(PERIODS_KEPT));
    }
}

impl ActiveTimes {
    pub fn new(clock: Arc<RunClock>) -> Self {
        Self { cards: Mutex::default(), clock }
    }

    pub fn add(&self, device: &Arc<Device>, mut time: HeldTime, mut timers: Timers) {
        let mut cards = lock(&self.cards);
        let card = cards.entry(device.card()).or_default();
        card.device.get_or_insert_with(|| device.clone());
        let (ended, queued) = (time.backlog.end, time.queued_seconds);
        // Like the timers' totals, these leave out the work that was queued before a reset.
        timers.is_counted &= time.backlog.start >= card.reset_at;
        let seconds = time.seconds;
        let (unknown, of_card) = card.settled.cut_off(&mut time);
        card.whole.held += if timers.is_counted { of_card } else { 0.0 };
        if seconds > 0.0 {
            let own = card.since_start.entry(timers.own).or_default();
            *own += CardTime { held: queued + unknown, active: queued, idle: 0.0 };
            card.held_since_start += seconds;
            card.add_to_timers(&timers, CardTime { held: seconds, active: queued, idle: 0.0 });
        }
        card.estimator.add(time, &timers);
        if ended > card.looked_at + LOOK_EVERY {
            card.settle_if_due(ended);
        }
    }

    #[cfg_attr(not(feature = "nvml"), expect(dead_code))]
    pub fn add_sample(&self, sample: Utilization) {
        let mut cards = lock(&self.cards);
        let card = cards.entry(sample.ordinal).or_default();
        card.estimator.add_sample(sample);
        card.settle_if_due(self.clock.wall_time());
    }

    /// Takes each pending entry's card, and the start of its time that is not measured yet.
    pub fn set_unanswered(&self, entries: impl Iterator<Item = (usize, Instant)>) {
        let mut earliest = BTreeMap::new();
        for (card, entered) in entries {
            let since = earliest.entry(card).or_insert(entered);
            *since = entered.min(*since);
        }
        for (number, card) in lock(&self.cards).iter_mut() {
            card.unanswered_since = earliest.get(number).map(|&at| self.clock.wall_time_at(at));
        }
    }

    /// Gives `read` each card that has been held, with what is due settled.
    fn read(&self, mut read: impl FnMut(&Arc<Device>, &mut Card)) {
        for card in lock(&self.cards).values_mut() {
            card.settle_if_due(self.clock.wall_time());
            card.device.clone().inspect(|device| read(device, card));
        }
    }

    /// Each timer's own settled time on each card.
    pub fn since_start(&self) -> Vec<(Arc<str>, Option<NameId>, CardTime)> {
        let mut all = Vec::new();
        self.read(|device, card| {
            all.extend(
                card.since_start.iter().map(|(&own, &time)| (device.id().clone(), own, time)),
            );
        });
        all
    }

    /// Gives `visit` each card's time since the reset: as a whole, with no name, and then by timer.
    pub fn visit_totals(&self, mut visit: impl FnMut(&str, Option<NameId>, CardTime)) {
        self.read(|device, card| {
            let mut whole = card.whole;
            whole += card.estimator.unsettled();
            visit(device.id(), None, whole);
            card.timers.iter().for_each(|(&name, times)| visit(device.id(), Some(name), times[0]));
        });
    }

    /// One timer's time on each card, since it was last taken.
    pub fn of_timer(&self, name: NameId, take: bool) -> BTreeMap<String, CardTime> {
        let mut all = BTreeMap::new();
        self.read(|device, card| {
            if let Some([_, fresh]) = card.timers.get_mut(&name) {
                all.insert(
                    device.id().to_string(),
                    if take { std::mem::take(fresh) } else { *fresh },
                );
            }
        });
        all
    }

    /// The periods that have been settled since the last call, with each card's active fraction.
    pub fn take_periods(&self) -> Vec<(usize, Range<Instant>, f64)> {
        let mut all = Vec::new();
        for (&number, card) in lock(&self.cards).iter_mut() {
            for (period, fraction) in card.periods.drain(..) {
                let [start, end] = [period.start, period.end].map(|at| self.clock.moment_at(at));
                all.push((number, start..end, fraction));
            }
        }
        all
    }

    pub fn reset(&self) {
        for card in lock(&self.cards).values_mut() {
            card.estimator.uncount();
            (card.timers, card.whole) = Default::default();
            card.reset_at = self.clock.wall_time();
        }
    }

    /// Waits until a last reading of NVML would cover the latest work, if that is worth the wait.
    pub fn await_last_samples(&self, deadline: Deadline) {
        let now = self.clock.wall_time();
        let needed_until = |card: &Card| {
            let (seconds, until) =
                card.estimator.doubtful_after(card.estimator.sampled_until(now)?);
            let (least, least_part) = WORTH_WAITING;
            (seconds >= least.max(least_part * card.held_since_start)).then_some(until)
        };
        let until = lock(&self.cards).values().filter_map(needed_until).reduce(f64::max);
        if let Some(until) = until.filter(|_| now >= SHORTEST_RUN) {
            let is_covered = || {
                let cards = lock(&self.cards);
                cards
                    .values()
                    .all(|card| card.estimator.sampled_until(now).is_none_or(|end| end >= until))
            };
            let since = Duration::from_secs_f64((now - until).max(0.0));
            deadline.within(LAST_SAMPLE_WITHIN.saturating_sub(since)).poll(is_covered);
        }
    }

    /// Settles all the rest, since no more samples will come.
    pub fn finish(&self) {
        lock(&self.cards).values_mut().for_each(|card| card.settle(f64::INFINITY));
    }
}
