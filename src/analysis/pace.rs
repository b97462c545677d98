//! Items and steps per second.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::samples::Samples;
use super::totals::{Stretch, Work};
use super::verdict::{Interval, Union};

const RECENT_STEPS: usize = 50;
/// Over a shorter time than this, a rate says more about the clock than about the work.
const SHORTEST_SECONDS: f64 = 1e-3;
/// With no step for this long, and for as long as the recent steps took, their rate is stale.
const STALE_AFTER_SECONDS: f64 = 30.0;

/// How fast the steps go.
///
/// The rates count the steps whose work the GPU has finished, over wall time with the gaps between
/// steps and without the [warm-up](crate::Builder::warm_up). Each is absent until there is
/// something to divide.
///
/// A step with a span that timed out or overflowed counts once a later step does.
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
    pub(crate) fn of(work: &Work, recent: Stretch) -> Option<Self> {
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

/// The times of a step whose work is over, in seconds since telemetry started.
pub struct StepTimes {
    /// These two are on the host.
    pub began: f64,
    pub ended: f64,
    pub completed: f64,
}

pub struct Pace {
    pub work: Work,
    /// Each step's time from the completion before it, which says how noisy the rate is.
    pub step_times: Samples,
    /// While only some steps are timed on the GPU, those seem to take the time of all the others.
    pub keeps_step_times: bool,
    warm_up_left: u64,
    reset_at: f64,
    last_completed: Option<f64>,
    /// This one is on the run's clock, so that a pause does not make the recent rate stale.
    last_counted_at: Option<f64>,
    recent: VecDeque<Stretch>,
    /// The steps that the GPU was not seen to finish, and when the last of them began.
    unconfirmed: (Stretch, f64),
}

impl Pace {
    pub fn new(warm_up: u64) -> Self {
        Self {
            work: Work::default(),
            step_times: Samples::default(),
            keeps_step_times: true,
            warm_up_left: warm_up,
            reset_at: 0.0,
            last_completed: None,
            last_counted_at: None,
            recent: VecDeque::new(),
            unconfirmed: Default::default(),
        }
    }

    /// Returns whether the step that begins now is past the warm-up.
    pub fn begin_step(&mut self) -> bool {
        let is_warm = self.warm_up_left == 0;
        self.warm_up_left = self.warm_up_left.saturating_sub(1);
        is_warm
    }

    /// Counts a step that has ended on the host. It is in the rates once it is complete.
    pub fn end_step(&mut self, items: u64, epoch: Option<u64>) {
        self.work.append(&Work { steps: 1, items, epoch, after_warm_up: Stretch::default() });
    }

    /// Returns the step's time: that since the last completion, less the `pauses` since a moment.
    /// A step from before the last reset has none.
    pub fn complete_step(
        &mut self,
        step: &StepTimes,
        pauses: impl FnOnce(f64) -> Union,
    ) -> Option<SmallVec<[Interval; 1]>> {
        let mut from = self.last_completed.unwrap_or(step.began);
        if from < self.reset_at {
            from = step.began;
        }
        let until = from.max(step.completed);
        self.last_completed = Some(until);
        // What the GPU does for a step that has ended is that step's time, paused or not.
        let pauses = Union::from_iter(pauses(from).intervals().filter(|p| p.start < step.ended));
        (step.began >= self.reset_at).then(|| pauses.gaps(from..until).collect())
    }

    /// Adds a step to the rates. One that `is_unfinished` waits for a later step to be complete, which
    /// shows that it is too. `now` is on the run's clock.
    pub fn count_step(&mut self, step: Stretch, began: f64, is_unfinished: bool, now: f64) {
        let (earlier, last_began) = self.unconfirmed;
        if is_unfinished {
            self.unconfirmed = (earlier.and(step), last_began.max(began));
            return;
        }
        if earlier.steps > 0 && began > last_began {
            self.unconfirmed = Default::default();
            self.add(earlier);
        }
        self.add(step);
        self.last_counted_at = Some(now);
    }

    fn add(&mut self, steps: Stretch) {
        if self.recent.len() == RECENT_STEPS {
            self.recent.pop_front();
        }
        self.recent.push_back(steps);
        self.work.after_warm_up = self.work.after_warm_up.and(steps);
        if self.keeps_step_times {
            self.step_times.add(steps.seconds / steps.steps as f64);
        }
    }

    pub fn recent(&self, now: f64) -> Stretch {
        let recent = self.recent.iter().copied().fold(Stretch::default(), Stretch::and);
        let patience = recent.seconds.max(STALE_AFTER_SECONDS);
        if self.last_counted_at.is_some_and(|end| now - end <= patience) {
            recent
        } else {
            Stretch::default()
        }
    }

    /// A program that has warmed up stays warm.
    pub fn reset(&mut self, now: f64) {
        let last_completed = self.last_completed;
        *self = Self { reset_at: now, last_completed, ..Self::new(self.warm_up_left) };
    }
}

#[test]
fn steps_that_were_queued_at_once_take_the_time_between_their_completions() {
    let (mut pace, pauses) = (Pace::new(0), |_| Union::from_iter([2.0..3.0, 9.0..50.0]));
    let mut complete = |began, ended, completed| {
        pace.complete_step(&StepTimes { began, ended, completed }, pauses).unwrap().to_vec()
    };
    assert_eq!(complete(1.0, 4.0, 8.0), [1.0..2.0, 3.0..8.0]);
    assert_eq!(complete(4.0, 5.0, 12.0).pop(), Some(8.0..12.0));
    assert_eq!(complete(5.0, 6.0, 6.0), []);
    assert_eq!(complete(50.0, 51.0, 53.0).pop(), Some(50.0..53.0));
}
