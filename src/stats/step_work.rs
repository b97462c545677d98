//! Follows a step until its work is over, on the host and on the GPU.
//!
//! A host can queue hundreds of steps in the time of one, so rates and the verdict go by when a
//! step is complete, not by when it ends.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, Weak};

use super::statistics::Statistics;
use crate::analysis::{CompletedStep, Entry, Lane, Record, StepTimes};
use crate::base::names::STEP;
use crate::base::{lock, thread_number};
use crate::device::Origin;

/// The step holds this until it ends, and each of its entries until the device has answered. The
/// step is complete when the last of them lets go.
pub struct StepWork {
    /// Its spans are futures, which are still waited for between their polls.
    pub is_async: bool,
    statistics: Arc<Statistics>,
    origin: Origin,
    thread: usize,
    began: f64,
    is_warm: bool,
    overlaps: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When it ended on the host, and its items. A cancelled step never does.
    ended: Option<(f64, u64)>,
    last_on_device: Option<(f64, Lane)>,
    is_unfinished: bool,
}

thread_local! {
    /// It has no destructor, so that it still works for a step that begins as its thread ends.
    static BEGINNING: Cell<Option<ManuallyDrop<Weak<StepWork>>>> = const { Cell::new(None) };
}

impl StepWork {
    /// Returns `None` during a pause.
    pub fn begin(statistics: &Arc<Statistics>, is_async: bool) -> Option<Arc<Self>> {
        if statistics.clock.is_paused() {
            return None;
        }
        statistics.activity.expect_steps();
        let (is_warm, overlaps) = statistics.begin_step();
        Some(Arc::new(Self {
            is_async,
            statistics: statistics.clone(),
            origin: Origin::here(),
            thread: thread_number(),
            began: statistics.clock.wall_time(),
            is_warm,
            overlaps,
            state: Mutex::default(),
        }))
    }

    /// Runs `make_span`, during which the layer can [claim](Self::claim) the step's `work`.
    pub fn offer<T>(work: Option<&Arc<Self>>, make_span: impl FnOnce() -> T) -> T {
        BEGINNING.set(work.map(|work| ManuallyDrop::new(Arc::downgrade(work))));
        let span = make_span();
        drop(Self::claim());
        span
    }

    pub fn claim() -> Weak<Self> {
        BEGINNING.take().map(ManuallyDrop::into_inner).unwrap_or_default()
    }

    /// The step has ended on the host.
    pub fn end(&self, items: u64, epoch: Option<u64>) {
        let Statistics { clock, rows, activity, .. } = &*self.statistics;
        let (name, now) = (rows.named(STEP).id, clock.wall_time());
        activity.add_entry(Entry::on_host(name, Lane::Loop, 0, self.began..now));
        lock(&self.state).ended = Some((now, items));
        self.statistics.end_step(items, epoch, self.is_warm);
    }

    /// One of its entries ended on `lane`, at this time since telemetry started.
    pub fn add_finish(&self, at: f64, lane: Lane) {
        let last = &mut lock(&self.state).last_on_device;
        if last.is_none_or(|(latest, _)| latest < at) {
            *last = Some((at, lane));
        }
    }

    /// The GPU is too far behind for us to see one of its entries end.
    pub fn mark_unfinished(&self) {
        lock(&self.state).is_unfinished = true;
    }
}

impl Drop for StepWork {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        let State { ended, last_on_device, is_unfinished } =
            std::mem::take(&mut *lock(&self.state));
        let Some((ended, items)) = ended else { return self.statistics.cancel_step() };
        let last = last_on_device.filter(|&(at, _)| at > ended);
        let (completed, last_lane) = last.unwrap_or((ended, Lane::Loop));
        let times = StepTimes { began: self.began, ended, completed };
        let counted_items = self.is_warm.then_some(items);
        if let Some(windows) = self.statistics.complete_step(&times, counted_items, is_unfinished)
            && self.is_warm
        {
            let (thread, overlaps) = ((!self.is_async).then_some(self.thread), self.overlaps);
            let step =
                CompletedStep { thread, last_lane, completed, windows, overlaps, is_unfinished };
            self.statistics.activity.add(Record::Step(step));
        }
    }
}
