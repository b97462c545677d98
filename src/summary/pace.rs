//! Items and steps per second.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::totals::{Stretch, Work};

const RECENT_STEPS: usize = 50;
/// Over a shorter time than this, a rate says more about the clock than about the work.
const SHORTEST_SECONDS: f64 = 1e-3;
/// With no step for this long, and for as long as the recent steps took, their rate is stale.
const STALE_AFTER_SECONDS: f64 = 30.0;

/// How fast the steps go.
///
/// The rates are over the host's wall time, with the gaps between steps and without the
/// [warm-up](crate::Builder::warm_up). Each is absent until there is something to divide.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Throughput {
    /// How many steps have ended, those of the warm-up included.
    pub steps: u64,
    /// The items of those steps, from [`Handle::add_items`](crate::Handle::add_items).
    pub items: u64,
    /// That of the last step, from [`Handle::set_epoch`](crate::Handle::set_epoch).
    pub epoch: Option<u64>,
    /// Over the whole run.
    pub steps_per_second: Option<f64>,
    /// Over the whole run.
    pub items_per_second: Option<f64>,
    /// Over the last 50 steps. It is absent once steps have stopped for longer than those took,
    /// and for 30 s.
    pub recent_items_per_second: Option<f64>,
}

impl Throughput {
    pub(super) fn of(work: &Work, recent: Stretch) -> Option<Self> {
        let per_second = |count: u64, over: Stretch| {
            (over.seconds >= SHORTEST_SECONDS).then(|| count as f64 / over.seconds)
        };
        let item_rate = |over: Stretch| per_second(over.items, over).filter(|_| work.items > 0);
        (work.steps > 0).then(|| Self {
            steps: work.steps,
            items: work.items,
            epoch: work.epoch,
            steps_per_second: per_second(work.after_warm_up.steps, work.after_warm_up),
            items_per_second: item_rate(work.after_warm_up),
            recent_items_per_second: item_rate(recent),
        })
    }
}

/// Its times are on the run's clock.
pub struct Pace {
    pub work: Work,
    warm_up_left: u64,
    last_end: Option<f64>,
    recent: VecDeque<Stretch>,
}

impl Pace {
    pub fn new(warm_up: u64) -> Self {
        Self {
            work: Work::default(),
            warm_up_left: warm_up,
            last_end: None,
            recent: VecDeque::new(),
        }
    }

    pub fn add_step(&mut self, began: f64, now: f64, items: u64, epoch: Option<u64>) {
        let seconds = now - self.last_end.replace(now).unwrap_or(began);
        let mut step = Work { steps: 1, items, epoch, after_warm_up: Stretch::default() };
        if let Some(left) = self.warm_up_left.checked_sub(1) {
            self.warm_up_left = left;
        } else {
            step.after_warm_up = Stretch { steps: 1, items, seconds };
            if self.recent.len() == RECENT_STEPS {
                self.recent.pop_front();
            }
            self.recent.push_back(step.after_warm_up);
        }
        self.work.append(&step);
    }

    pub fn recent(&self, now: f64) -> Stretch {
        let recent = self.recent.iter().copied().fold(Stretch::default(), Stretch::and);
        let patience = recent.seconds.max(STALE_AFTER_SECONDS);
        if self.last_end.is_some_and(|end| now - end <= patience) {
            recent
        } else {
            Stretch::default()
        }
    }

    /// A program that has warmed up stays warm.
    pub fn reset(&mut self) {
        *self = Self::new(self.warm_up_left);
    }
}
