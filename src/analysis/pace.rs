//! Items and steps per second.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::rate_noise::Stretches;
use super::samples::Samples;
use super::totals::{Stretch, Work};
use super::verdict::{Interval, Union};

const RECENT_STEPS: usize = 50;
/// Over a shorter time than this, a rate says more about the clock than about the work.
const SHORTEST_SECONDS: f64 = 1e-3;
/// With no step for this long, and for as long as the recent steps took, their rate is stale.
const STALE_AFTER_SECONDS: f64 = 30.0;
/// With no steps, the recent rate is over this many whole seconds and the current one.
const RECENT_SECONDS: u64 = 10;

/// How fast the steps go, or the items in a program with no steps.
///
/// The rates count the steps whose work the GPU has finished, over wall time with the gaps between
/// steps and without the [warm-up](crate::Builder::warm_up). Each is absent until there is
/// something to divide.
///
/// A step with a span that timed out or overflowed counts once a later step does.
///
/// Until a step begins, items count as they are added. Their rates are then over the
/// [run's time](crate::Summary::run_time), with its start-up and its idle times.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Throughput {
    /// How many steps have ended, those of the warm-up included.
    pub steps: u64,
    /// The items of those steps, or all items if there is no step; from
    /// [`Handle::add_items`](crate::Handle::add_items).
    pub items: u64,
    /// That of the last step, from [`Handle::set_epoch`](crate::Handle::set_epoch).
    pub epoch: Option<u64>,
    /// Over the whole run.
    pub steps_per_second: Option<f64>,
    /// Over the whole run.
    pub items_per_second: Option<f64>,
    /// Over the last 50 steps. It is absent once steps have stopped for longer than those took,
    /// and for 30 s. With no steps it is over the last 10 s, and 0 while the program is idle.
    pub recent_items_per_second: Option<f64>,
}

impl Throughput {
    pub(crate) fn of(work: &Work, run_time: f64, recent: Stretch) -> Option<Self> {
        let per_second = |count: u64, over: Stretch| {
            (over.seconds >= SHORTEST_SECONDS).then(|| count as f64 / over.seconds)
        };
        let item_rate = |over: Stretch| per_second(over.items, over).filter(|_| work.items > 0);
        let whole = match work.steps {
            0 => Stretch { steps: 0, items: work.items, seconds: run_time },
            _ => work.after_warm_up,
        };
        (work.steps > 0 || work.items > 0).then(|| Self {
            steps: work.steps,
            items: work.items,
            epoch: work.epoch,
            steps_per_second: per_second(work.after_warm_up.steps, work.after_warm_up),
            items_per_second: item_rate(whole),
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
    /// Each step's time from the completion before it.
    pub step_times: Samples,
    pub stretches: Stretches,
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
    /// The latest seconds of the run that had items, with their counts. The first step ends this.
    stepless: Option<VecDeque<(u64, u64)>>,
}

impl Pace {
    pub fn new(warm_up: u64) -> Self {
        Self {
            work: Work::default(),
            step_times: Samples::default(),
            stretches: Stretches::default(),
            keeps_step_times: true,
            warm_up_left: warm_up,
            reset_at: 0.0,
            last_completed: None,
            last_counted_at: None,
            recent: VecDeque::new(),
            unconfirmed: Default::default(),
            stepless: Some(VecDeque::new()),
        }
    }

    /// Returns whether the step that begins now is past the warm-up.
    pub fn begin_step(&mut self) -> bool {
        if self.stepless.take().is_some() {
            // The items so far will be counted with the first step that ends.
            self.work.items = 0;
        }
        let is_warm = self.warm_up_left == 0;
        self.warm_up_left = self.warm_up_left.saturating_sub(1);
        is_warm
    }

    /// Counts items that were added outside any step, unless there are steps to count them with.
    pub fn add_loose_items(&mut self, count: u64, run_time: f64) {
        let Some(seconds) = &mut self.stepless else { return };
        self.work.items = self.work.items.saturating_add(count);
        let now = run_time as u64;
        match seconds.back_mut() {
            Some((second, items)) if *second == now => *items = items.saturating_add(count),
            _ => {
                seconds.retain(|&(second, _)| second + RECENT_SECONDS >= now);
                seconds.push_back((now, count));
            }
        }
    }

    /// Counts a step that has ended on the host. It is in the rates once it is complete.
    pub fn end_step(&mut self, items: u64, epoch: Option<u64>, is_warm: bool) {
        let warm_up_steps = u64::from(!is_warm);
        self.work.append(&Work { steps: 1, items, epoch, warm_up_steps, ..Work::default() });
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
        self.stretches.add(steps);
        if self.keeps_step_times {
            self.step_times.add(steps.seconds / steps.steps as f64);
        }
    }

    /// `now` is on the run's clock, and `run_time` is since the last reset.
    pub fn recent(&self, now: f64, run_time: f64) -> Stretch {
        if let Some(seconds) = self.stepless.as_ref().filter(|seconds| !seconds.is_empty()) {
            let first = (run_time as u64).saturating_sub(RECENT_SECONDS);
            let recent = seconds.iter().filter(|&&(second, _)| second >= first);
            let items = recent.fold(0, |sum: u64, &(_, items)| sum.saturating_add(items));
            return Stretch { steps: 0, items, seconds: run_time - first as f64 };
        }
        let recent = self.recent.iter().copied().fold(Stretch::default(), Stretch::and);
        let patience = recent.seconds.max(STALE_AFTER_SECONDS);
        if self.last_counted_at.is_some_and(|end| now - end <= patience) {
            recent
        } else {
            Stretch::default()
        }
    }

    /// A program that has warmed up stays warm, and one that has steps goes on counting by them.
    pub fn reset(&mut self, now: f64) {
        let last_completed = self.last_completed;
        let stepless = self.stepless.is_some().then(VecDeque::new);
        *self = Self { reset_at: now, last_completed, stepless, ..Self::new(self.warm_up_left) };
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

#[test]
fn with_no_steps_the_recent_rate_follows_the_load_down_to_nothing_and_back() {
    let mut pace = Pace::new(2);
    let mut rates_after = |tenths: std::ops::Range<u32>, items| {
        let now = f64::from(tenths.end) / 10.0;
        for tenth in tenths.filter(|_| items > 0) {
            pace.add_loose_items(items, f64::from(tenth) / 10.0);
        }
        let throughput = Throughput::of(&pace.work, now, pace.recent(now, now)).unwrap();
        [throughput.items_per_second, throughput.recent_items_per_second].map(Option::unwrap)
    };
    assert_eq!(rates_after(0..50, 10), [100.0, 100.0]);
    assert_eq!(rates_after(50..200, 10), [100.0, 100.0]);
    assert_eq!(rates_after(200..250, 0), [80.0, 50.0]);
    assert_eq!(rates_after(250..1000, 0), [20.0, 0.0]);
    assert_eq!(rates_after(1000..1250, 2), [20.0, 20.0]);
}
