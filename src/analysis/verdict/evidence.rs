//! The sums that a verdict rests on, in seconds. They add up across restarts, and their serial form
//! is part of the saved state.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::analysis::names::row_in;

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
    pub utilization: Mean,
    /// The time that throttle readings cover, and the part of it that was throttled.
    pub watched: f64,
    pub throttled: f64,
    pub throttle_reasons: BTreeSet<String>,
}

/// The time for which something was on the critical path.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Spent {
    /// If only the waits that are certain are real, and if the doubtful ones are too.
    pub path: [Sides; 2],
    /// On the steps' thread, until a backlog ended. This is no part of the critical path.
    pub waiting: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sides {
    pub gpu: f64,
    pub host: f64,
    /// The host was in a GPU span whose stream kept up with it. Events cannot tell whether the
    /// launches there were small, or something synchronised.
    pub paced: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Mean {
    count: u64,
    sum: f64,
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
        }
        self.waiting += other.waiting;
    }

    pub fn figures(&self) -> impl Iterator<Item = f64> {
        let sides = self.path.iter().flat_map(|sides| [sides.gpu, sides.host, sides.paced]);
        sides.chain([self.waiting])
    }
}

impl Evidence {
    pub fn has_steps(&self) -> bool {
        [self.steps, self.steps_left_out, self.steps_unfinished] != [0; 3]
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
        self.watched += later.watched;
        self.throttled += later.throttled;
        self.throttle_reasons.extend(later.throttle_reasons.iter().cloned());
    }

    /// Whether figures that were read from a file could be a judge's.
    pub fn is_sound(&self) -> bool {
        let all = || self.timers.values().chain([&self.between_steps, &self.outside_spans]);
        let sums =
            [self.seconds, self.seconds_left_out, self.queue_delay.sum, self.utilization.sum];
        let parts = [self.busy, self.idle, self.watched, self.throttled].into_iter();
        let mut figures = parts.chain(sums).chain(all().flat_map(Spent::figures));
        let adds_up = |reading: usize| {
            let sides = all().map(|spent| spent.path[reading]);
            let sum: f64 = sides.map(|sides| sides.gpu + sides.host + sides.paced).sum();
            (sum - self.seconds).abs() <= self.seconds * 1e-3 + 1e-6
        };
        figures.all(|figure| (0.0..1e100).contains(&figure)) && adds_up(0) && adds_up(1)
    }
}
