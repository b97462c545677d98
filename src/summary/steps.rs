//! What each step's spans added up to, once the last of them has its GPU time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::verdict::{Judge, OnDevice, Timeline, Verdict};
use crate::base::{Throttle, lock};
use crate::sys::Origin;

const STEPS_KEPT: usize = 1024;

/// The seconds that one step spent in each timer; from
/// [`Handle::take_steps`](crate::Handle::take_steps).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepTotals {
    /// The step's number.
    pub number: u64,
    /// Host time by timer name. `step` is the step itself.
    pub host: BTreeMap<String, f64>,
    /// GPU time by timer name. A name is absent if any of its spans could not be timed.
    pub gpu: BTreeMap<String, f64>,
}

/// A span of a step, once everything about it is known.
pub struct Finished {
    pub name: Arc<str>,
    pub is_the_step: bool,
    pub host_seconds: f64,
    /// Its first entry and last exit, unless it was never entered.
    pub on_host: Option<(Instant, Instant)>,
    pub expects_gpu: bool,
    pub gpu_seconds: Option<f64>,
    pub on_device: Option<OnDevice>,
    pub throttle: Option<Throttle>,
}

struct Sum {
    name: Arc<str>,
    host: f64,
    gpu: Option<f64>,
    has_untimed: bool,
}

/// Shared by a step's spans. The step is complete when the last of them lets go.
pub struct StepRecord {
    steps: Arc<Steps>,
    number: u64,
    /// Its place among the steps that have begun, which may complete in another order.
    turn: u64,
    contents: Mutex<(Vec<Sum>, Timeline)>,
}

impl StepRecord {
    /// The step has GPU work that it will not hear about.
    pub fn spoil(&self) {
        lock(&self.contents).1.spoil();
    }

    pub fn add(&self, span: Finished) {
        let (sums, timeline) = &mut *lock(&self.contents);
        let sum = match sums.iter().position(|sum| Arc::ptr_eq(&sum.name, &span.name)) {
            Some(index) => &mut sums[index],
            None => sums.push_mut(Sum {
                name: span.name.clone(),
                host: 0.0,
                gpu: None,
                has_untimed: false,
            }),
        };
        sum.host += span.host_seconds;
        sum.gpu = span.gpu_seconds.into_iter().chain(sum.gpu).reduce(|a, b| a + b);
        sum.has_untimed |= span.expects_gpu && span.gpu_seconds.is_none();

        timeline.add_throttle(span.throttle);
        if span.expects_gpu && span.on_device.is_none() {
            timeline.spoil();
        }
        if let Some((entered, exited)) = span.on_host {
            timeline.add(span.name, span.is_the_step, entered..exited, span.on_device);
        }
    }
}

impl Drop for StepRecord {
    fn drop(&mut self) {
        if self.steps.origin.is_inherited() {
            return;
        }
        let (sums, timeline) = std::mem::take(&mut *lock(&self.contents));
        let mut state = lock(&self.steps.state);
        if self.turn >= state.first_turn {
            if state.complete.len() == STEPS_KEPT {
                state.complete.pop_front();
            }
            state.complete.push_back((self.number, sums));
            state.judge.hear(self.turn, timeline);
        }
    }
}

pub struct Steps {
    state: Mutex<State>,
    turns: AtomicU64,
    warm_up: u64,
    gap_is_unknown: AtomicBool,
    origin: Origin,
}

struct State {
    /// Steps from before this began before a reset.
    first_turn: u64,
    complete: VecDeque<(u64, Vec<Sum>)>,
    judge: Judge,
}

impl State {
    fn new(first_turn: u64, warm_up: u64) -> Self {
        Self { first_turn, complete: VecDeque::new(), judge: Judge::new(first_turn.max(warm_up)) }
    }
}

impl Steps {
    pub fn new(warm_up: u64) -> Self {
        let state = Mutex::new(State::new(0, warm_up));
        let (turns, gap_is_unknown) = Default::default();
        Self { state, turns, warm_up, gap_is_unknown, origin: Origin::here() }
    }

    pub fn begin(self: &Arc<Self>, number: u64) -> Arc<StepRecord> {
        let timeline = Timeline::new(!self.gap_is_unknown.swap(false, Ordering::Relaxed));
        Arc::new(StepRecord {
            steps: self.clone(),
            number,
            turn: self.turns.fetch_add(1, Ordering::Relaxed),
            contents: Mutex::new((Vec::new(), timeline)),
        })
    }

    /// Keeps the time since the last step from counting as idle: it was paused, or the GPU had
    /// work outside any step, such as an evaluation.
    pub fn excuse_gap(&self) {
        if !self.gap_is_unknown.load(Ordering::Relaxed) {
            self.gap_is_unknown.store(true, Ordering::Relaxed);
        }
    }

    #[cfg(feature = "nvml")]
    pub fn add_utilization(&self, fraction: f64) {
        lock(&self.state).judge.add_utilization(fraction);
    }

    pub fn verdict(&self) -> Option<Verdict> {
        lock(&self.state).judge.verdict()
    }

    pub fn take(&self) -> Vec<StepTotals> {
        let complete = std::mem::take(&mut lock(&self.state).complete);
        let totals = |(number, sums): (u64, Vec<Sum>)| {
            let timed = sums.iter().filter(|sum| !sum.has_untimed);
            StepTotals {
                number,
                host: sums.iter().map(|sum| (sum.name.to_string(), sum.host)).collect(),
                gpu: timed.filter_map(|sum| Some((sum.name.to_string(), sum.gpu?))).collect(),
            }
        };
        complete.into_iter().map(totals).collect()
    }

    pub fn reset(&self) {
        *lock(&self.state) = State::new(self.turns.load(Ordering::Relaxed), self.warm_up);
    }
}
