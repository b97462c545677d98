//! The sums that a verdict rests on, in seconds. They add up across restarts, and their serial form
//! is part of the saved state.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::analysis::names::row_in;
use crate::base::is_zero;

/// A file with more cards than this is damaged.
const MAX_CARDS: usize = 4096;

/// What limits the steps, or a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bound {
    /// Steps wait for the GPU for at least 70% of the time, or mostly for one span on it. A
    /// service's GPU is saturated: it has work for at least 70% of the time.
    Gpu,
    /// Steps wait for the GPU for less than half of the time, or do not use it. A service's GPU is
    /// idle for more than half of the time.
    Host,
    /// The figures lie in between, can be read in more than one way, or are missing.
    Unclear,
}

/// The last lasting change of bottleneck in a run, from [`Verdict::shift`](crate::Verdict::shift).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shift {
    /// Roughly the number of the first step after the change, if the steps have spans in them.
    pub step: Option<i64>,
    /// How much time had been judged by then.
    pub seconds: f64,
    /// What has limited the steps since. It is never [`Bound::Unclear`].
    pub bound: Bound,
    /// The timer that has, or `None` if that time is in no span.
    pub span: Option<String>,
    /// The mean seconds of a step since.
    pub step_time: f64,
    /// What limited them before.
    pub bound_before: Bound,
    /// The timer that did, or `None` if that is unclear or in no span.
    pub span_before: Option<String>,
    /// The mean seconds of a step before.
    pub step_time_before: f64,
}

/// With no steps, the figures are those of a service's busiest GPU.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evidence {
    pub steps: u64,
    /// Steps that overlapped another, or in whose time the GPU had work that was not placed.
    pub steps_left_out: u64,
    /// Steps that the GPU was not seen to finish. Their time is left out too.
    pub steps_unfinished: u64,
    /// The time that was judged, and that of the steps which were left out.
    pub seconds: f64,
    pub seconds_left_out: f64,
    /// Some of that was left out because the user chose to time only some spans.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
    /// Of the judged time, a stream had a backlog for so long, and no GPU span was open or
    /// unfinished for so long.
    pub busy: f64,
    pub idle: f64,
    /// These three cover the judged time once. A service's idle time counts as between steps.
    pub timers: BTreeMap<String, Spent>,
    pub between_steps: Spent,
    pub outside_spans: Spent,
    pub queue_delay: Mean,
    /// Only files of versions 3 and 4 have readings here, each of a second of the busiest card.
    pub utilization: Mean,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub cards: BTreeMap<usize, Card>,
    /// The program had a CUDA stream, whether or not any span was on it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_stream: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shift: Option<Shift>,
    /// The time that throttle readings cover, and the part of it that was throttled.
    pub watched: f64,
    pub throttled: f64,
    pub throttle_reasons: BTreeSet<String>,
}

/// What one card did in the judged time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Card {
    /// One of its streams had a backlog, and a span on one was open or unfinished.
    pub busy: f64,
    pub held: f64,
    /// It had no backlog, and was held by a second stream as well.
    pub overlapped: f64,
    /// The time that NVML's samples cover, and the part of it in which kernels ran.
    pub sampled: f64,
    pub work: f64,
    /// The part of that work which may have been another process's.
    pub shared_work: f64,
}

/// The time for which something was on the critical path.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spent {
    /// If only the waits that are certain are real, and if the doubtful ones are too.
    pub path: [Sides; 2],
    /// On the steps' thread, until a backlog ended. This is no part of the critical path.
    pub waiting: f64,
    /// The paced time by card, as the mean of the two paths.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub paced_on: BTreeMap<usize, f64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sides {
    pub gpu: f64,
    pub host: f64,
    /// The host was in a GPU span whose stream kept up with it. Events cannot tell whether the
    /// launches there were small, or something synchronised.
    pub paced: f64,
    /// The part of the last two in which there was a backlog: on any card, and on the span's own.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub hidden: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Mean {
    count: u64,
    sum: f64,
}

impl Card {
    fn merge(&mut self, other: &Self) {
        self.busy += other.busy;
        self.held += other.held;
        self.overlapped += other.overlapped;
        self.sampled += other.sampled;
        self.work += other.work;
        self.shared_work += other.shared_work;
    }

    fn figures(&self) -> [f64; 6] {
        [self.busy, self.held, self.overlapped, self.sampled, self.work, self.shared_work]
    }
}

impl Sides {
    pub fn part_hidden(self) -> f64 {
        if self.hidden > 0.0 { (self.hidden / (self.host + self.paced)).min(1.0) } else { 0.0 }
    }
}

impl Mean {
    pub fn add(&mut self, value: f64) {
        self.merge(Self { count: 1, sum: value });
    }

    fn merge(&mut self, other: Self) {
        (self.count, self.sum) = (self.count.saturating_add(other.count), self.sum + other.sum);
    }

    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

impl Spent {
    pub fn merge(&mut self, other: &Self) {
        for (ours, theirs) in self.path.iter_mut().zip(&other.path) {
            ours.gpu += theirs.gpu;
            ours.host += theirs.host;
            ours.paced += theirs.paced;
            ours.hidden += theirs.hidden;
        }
        for (&card, seconds) in &other.paced_on {
            *self.paced_on.entry(card).or_default() += seconds;
        }
        self.waiting += other.waiting;
    }

    pub fn figures(&self) -> impl Iterator<Item = f64> {
        let sides = self.path.iter().flat_map(|s| [s.gpu, s.host, s.paced, s.hidden]);
        sides.chain([self.waiting]).chain(self.paced_on.values().copied())
    }
}

impl Evidence {
    pub fn has_steps(&self) -> bool {
        [self.steps, self.steps_left_out, self.steps_unfinished] != [0; 3]
    }

    pub fn has_gpu_spans(&self) -> bool {
        self.queue_delay.get().is_some()
    }

    pub fn all(&self) -> impl Iterator<Item = &Spent> {
        self.timers.values().chain([&self.between_steps, &self.outside_spans])
    }

    /// Files of earlier versions do not tell cards apart, so their figures go to the only one.
    pub fn cards_or_whole(&self) -> BTreeMap<usize, Card> {
        let Mean { count, sum } = self.utilization;
        if self.cards.len() > 1 || self.cards.is_empty() && count == 0 && !self.has_gpu_spans() {
            return self.cards.clone();
        }
        let (number, mut card) = self.cards.clone().pop_first().unwrap_or_default();
        if self.has_gpu_spans() {
            (card.busy, card.held) = (self.busy, (self.seconds - self.idle).max(0.0));
        }
        card.merge(&Card { sampled: count as f64, work: sum, ..Card::default() });
        [(number, card)].into()
    }

    /// How many steps were not judged, for either reason.
    pub fn steps_lost(&self) -> u64 {
        self.steps_left_out.saturating_add(self.steps_unfinished)
    }

    pub fn is_empty(&self) -> bool {
        !self.has_steps() && self.seconds + self.seconds_left_out == 0.0
    }

    /// Adds what came after. Steps say more than a service's reading, and the two do not mix.
    pub fn append(&mut self, later: &Self) {
        match (self.has_steps(), later.has_steps()) {
            (true, false) => return,
            (false, true) => *self = Self::default(),
            _ => {}
        }
        self.steps = self.steps.saturating_add(later.steps);
        self.steps_left_out = self.steps_left_out.saturating_add(later.steps_left_out);
        self.steps_unfinished = self.steps_unfinished.saturating_add(later.steps_unfinished);
        if let Some(shift) = &later.shift {
            self.shift = Some(Shift { seconds: self.seconds + shift.seconds, ..shift.clone() });
        }
        self.seconds += later.seconds;
        self.seconds_left_out += later.seconds_left_out;
        self.is_partial |= later.is_partial;
        self.busy += later.busy;
        self.idle += later.idle;
        for (name, spent) in &later.timers {
            row_in(&mut self.timers, name).merge(spent);
        }
        self.between_steps.merge(&later.between_steps);
        self.outside_spans.merge(&later.outside_spans);
        self.queue_delay.merge(later.queue_delay);
        self.utilization.merge(later.utilization);
        for (&number, card) in &later.cards {
            self.cards.entry(number).or_default().merge(card);
        }
        self.has_stream |= later.has_stream;
        self.watched += later.watched;
        self.throttled += later.throttled;
        self.throttle_reasons.extend(later.throttle_reasons.iter().cloned());
    }

    /// Whether figures that were read from a file could be a judge's.
    pub fn is_sound(&self) -> bool {
        let sums =
            [self.seconds, self.seconds_left_out, self.queue_delay.sum, self.utilization.sum];
        let parts = [self.busy, self.idle, self.watched, self.throttled].into_iter();
        let of_shift = self.shift.iter().flat_map(|s| [s.seconds, s.step_time, s.step_time_before]);
        let mut figures = (parts.chain(sums).chain(of_shift))
            .chain(self.all().flat_map(Spent::figures))
            .chain(self.cards.values().flat_map(Card::figures));
        let adds_up = |reading: usize| {
            let sides = self.all().map(|spent| spent.path[reading]);
            let sum: f64 = sides.map(|sides| sides.gpu + sides.host + sides.paced).sum();
            (sum - self.seconds).abs() <= self.seconds * 1e-3 + 1e-6
        };
        figures.all(|figure| (0.0..1e100).contains(&figure))
            && adds_up(0)
            && adds_up(1)
            && self.cards.len() <= MAX_CARDS
    }
}
