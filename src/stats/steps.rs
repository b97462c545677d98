//! What each step's spans added up to, once the last of them has its GPU time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::base::lock;
use crate::device::Origin;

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
    pub host_seconds: f64,
    pub expects_gpu: bool,
    pub gpu_seconds: Option<f64>,
}

struct Sum {
    name: Arc<str>,
    host: f64,
    gpu: Option<f64>,
    has_untimed: bool,
}

/// Shared by a step's spans. The step has its totals when the last of them lets go.
pub struct StepRecord {
    steps: Arc<Steps>,
    number: u64,
    /// Its place among the steps that have begun, which may complete in another order.
    turn: u64,
    sums: Mutex<Vec<Sum>>,
}

impl StepRecord {
    pub fn add(&self, span: Finished) {
        let mut sums = lock(&self.sums);
        let index = sums.iter().position(|sum| Arc::ptr_eq(&sum.name, &span.name));
        let index = index.unwrap_or_else(|| {
            sums.push(Sum { name: span.name.clone(), host: 0.0, gpu: None, has_untimed: false });
            sums.len() - 1
        });
        let sum = &mut sums[index];
        sum.host += span.host_seconds;
        sum.gpu = span.gpu_seconds.into_iter().chain(sum.gpu).reduce(|a, b| a + b);
        sum.has_untimed |= span.expects_gpu && span.gpu_seconds.is_none();
    }
}

impl Drop for StepRecord {
    fn drop(&mut self) {
        if self.steps.origin.is_inherited() {
            return;
        }
        let sums = std::mem::take(&mut *lock(&self.sums));
        let mut state = lock(&self.steps.state);
        if self.turn >= state.first_turn {
            if state.complete.len() == STEPS_KEPT {
                state.complete.pop_front();
            }
            state.complete.push_back((self.number, sums));
        }
    }
}

pub struct Steps {
    state: Mutex<State>,
    turns: AtomicU64,
    origin: Origin,
}

#[derive(Default)]
struct State {
    /// Steps from before this began before a reset.
    first_turn: u64,
    complete: VecDeque<(u64, Vec<Sum>)>,
}

impl Steps {
    pub fn new() -> Self {
        Self { state: Mutex::default(), turns: AtomicU64::new(0), origin: Origin::here() }
    }

    pub fn begin(self: &Arc<Self>, number: u64) -> Arc<StepRecord> {
        let turn = self.turns.fetch_add(1, Ordering::Relaxed);
        Arc::new(StepRecord { steps: self.clone(), number, turn, sums: Mutex::default() })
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
        let first_turn = self.turns.load(Ordering::Relaxed);
        *lock(&self.state) = State { first_turn, ..State::default() };
    }
}
