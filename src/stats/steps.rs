//! What each step's spans added up to, once the last of them has its GPU time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::base::{Untimed, lock};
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
    index: u64,
    sums: Mutex<Vec<Sum>>,
}

impl StepRecord {
    /// `gpu` is there if the span was on a stream.
    pub fn add(&self, name: &Arc<str>, host_seconds: f64, gpu: Option<Result<f64, Untimed>>) {
        let mut sums = lock(&self.sums);
        let at = sums.iter().position(|sum| Arc::ptr_eq(&sum.name, name));
        let at = at.unwrap_or_else(|| {
            sums.push(Sum { name: name.clone(), host: 0.0, gpu: None, has_untimed: false });
            sums.len() - 1
        });
        let sum = &mut sums[at];
        sum.host += host_seconds;
        sum.gpu = gpu.and_then(Result::ok).into_iter().chain(sum.gpu).reduce(|a, b| a + b);
        sum.has_untimed |= matches!(gpu, Some(Err(_)));
    }
}

impl Drop for StepRecord {
    fn drop(&mut self) {
        if self.steps.origin.is_inherited() {
            return;
        }
        let sums = std::mem::take(&mut *lock(&self.sums));
        let mut state = lock(&self.steps.state);
        if self.index >= state.first_index {
            if state.complete.len() == STEPS_KEPT {
                state.complete.pop_front();
            }
            state.complete.push_back((self.number, sums));
        }
    }
}

pub struct Steps {
    state: Mutex<State>,
    begun: AtomicU64,
    origin: Origin,
}

#[derive(Default)]
struct State {
    /// Steps from before this began before a reset.
    first_index: u64,
    complete: VecDeque<(u64, Vec<Sum>)>,
}

impl Steps {
    pub fn new() -> Self {
        Self { state: Mutex::default(), begun: AtomicU64::new(0), origin: Origin::here() }
    }

    pub fn begin(self: &Arc<Self>, number: u64) -> Arc<StepRecord> {
        let index = self.begun.fetch_add(1, Ordering::Relaxed);
        Arc::new(StepRecord { steps: self.clone(), number, index, sums: Mutex::default() })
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
        let first_index = self.begun.load(Ordering::Relaxed);
        *lock(&self.state) = State { first_index, ..State::default() };
    }
}
