//! What the steps of one program share: the epoch, the items, and their metrics and log line.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use opentelemetry::metrics::{Counter, Meter};

use super::SharedSteps;
use super::cadence::Cadence;
use crate::analysis::{Throughput, rate};
use crate::base::names::{STEP_ITEMS, TARGET};
use crate::base::{PerProvider, lock};
use crate::device::Origin;
use crate::gauges::Gauges;
use crate::reclaim::Reclaimer;
use crate::stats::{Statistics, StepWork};

pub struct Progress {
    pub reclaimer: Arc<Reclaimer>,
    pub(super) statistics: Arc<Statistics>,
    pub(super) origin: Origin,
    pub(super) shared: Option<SharedSteps>,
    gauges: Arc<Gauges>,
    state: Mutex<LoopState>,
    /// Added outside any step, for the next one that ends.
    loose_items: AtomicU64,
    items: PerProvider<Counter<u64>>,
}

struct LoopState {
    step: Option<u64>,
    epoch: Option<u64>,
    reclaims: Cadence,
    logs: Cadence,
    last_step_reclaims: bool,
}

/// What is settled about a step as it begins.
#[derive(Clone, Copy)]
pub(super) struct StepPlan {
    pub epoch: Option<u64>,
    pub reclaims: bool,
    pub follows_reclaim: bool,
    logs: bool,
}

impl Progress {
    pub fn new(
        reclaimer: Arc<Reclaimer>,
        statistics: Arc<Statistics>,
        gauges: Arc<Gauges>,
        log_every: u64,
        shared: Option<SharedSteps>,
    ) -> Self {
        let (loose_items, items) = Default::default();
        let state = Mutex::new(LoopState {
            step: None,
            epoch: None,
            reclaims: Cadence::new(reclaimer.options.steps_between()),
            logs: Cadence::new(log_every),
            last_step_reclaims: false,
        });
        Self {
            reclaimer,
            statistics,
            origin: Origin::here(),
            shared,
            gauges,
            state,
            loose_items,
            items,
        }
    }

    pub fn register_metrics(&self, meter: &Meter) {
        let counter = meter.u64_counter(STEP_ITEMS).with_unit("{item}");
        self.items.add(counter.with_description("Items that the program has counted").build());
        let statistics = Arc::downgrade(&self.statistics);
        meter
            .f64_observable_gauge("step.throughput")
            .with_unit("{item}/s")
            .with_description("Items per second over the last 50 steps, or 10 s with no steps")
            .with_callback(move |gauge| {
                let recent = || statistics.upgrade()?.throughput()?.recent_items_per_second;
                if let Some(items) = recent() {
                    gauge.observe(items, &[]);
                }
            })
            .build();
    }

    pub fn set_epoch(&self, epoch: u64) {
        lock(&self.state).epoch = Some(epoch);
    }

    pub fn last_step(&self) -> Option<u64> {
        lock(&self.state).step
    }

    pub(super) fn begin(&self, number: u64) -> StepPlan {
        let mut state = lock(&self.state);
        state.step = Some(number);
        let (reclaims, logs) = (state.reclaims.chooses(number), state.logs.chooses(number));
        let follows_reclaim = std::mem::replace(&mut state.last_step_reclaims, reclaims);
        StepPlan { epoch: state.epoch, reclaims, follows_reclaim, logs }
    }

    /// The metric has these at once, since no step may ever come.
    pub(super) fn add_loose_items(&self, count: u64) {
        add_saturating(&self.loose_items, count);
        self.count_in_metric(count);
        self.statistics.add_loose_items(count);
    }

    fn count_in_metric(&self, items: u64) {
        if items > 0 {
            self.items.iter().for_each(|counter| counter.add(items, &[]));
        }
    }

    /// Returns the step's items. A step that began during a pause has no `work`.
    pub(super) fn end(
        &self,
        number: u64,
        plan: StepPlan,
        work: Option<Arc<StepWork>>,
        own_items: u64,
    ) -> u64 {
        let items = own_items.saturating_add(self.loose_items.swap(0, Ordering::Relaxed));
        self.count_in_metric(own_items);
        if let Some(work) = work {
            work.end(items, plan.epoch);
            // A step with nothing left on the GPU is now complete, and so in the line below.
            drop(work);
            if plan.logs
                && let Some(throughput) = self.statistics.throughput()
            {
                self.log(number, &throughput);
            }
        }
        items
    }

    fn log(&self, number: u64, throughput: &Throughput) {
        let Throughput { epoch, items_per_second, recent_items_per_second, .. } = *throughput;
        if throughput.items == 0 {
            return;
        }
        // The GPU may have finished no step yet.
        let [lifetime, recent] =
            [items_per_second, recent_items_per_second].map(|known| known.map_or("-".into(), rate));
        let mut parts = Vec::from_iter(epoch.map(|epoch| format!("epoch {epoch}")));
        parts.push(format!("step {number}: {lifetime} items/s, lately {recent}"));
        let in_use = ["RAM", "swap"].into_iter().zip(self.gauges.ram_and_swap());
        parts.extend(
            in_use.filter_map(|(kind, used)| Some(format!("{kind} {:.0}%", used? * 100.0))),
        );
        tracing::info!(target: TARGET, "{}", parts.join(", "));
    }
}

pub(super) fn add_saturating(items: &AtomicU64, count: u64) {
    let add = |items: u64| Some(items.saturating_add(count));
    _ = items.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add);
}
