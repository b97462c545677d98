//! Collects what every thread and stream did, for the judge.
//!
//! Any thread leaves records in a queue. A thread of ours weighs them once there are
//! enough. Whoever asks for a summary weighs the rest, without keeping the result.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use super::clock::RunClock;
use super::rows::Rows;
use crate::analysis::{Entry, Evidence, Interval, Judge, Record};
use crate::base::{Deadline, Error, Loss, Queue, Weigh, lock};
use crate::device::contexts_in_use;

const WAKE_AT: usize = 1024;
const MAX_WAITING: usize = 131_072;

impl Weigh for Record {}

pub struct Activity {
    records: Queue<Record>,
    first_step: OnceLock<Instant>,
    state: Mutex<State>,
    /// Since when only some spans have been timed, as far as the judge has not been told.
    partial_since: Mutex<Option<f64>>,
    is_partial: AtomicBool,
    /// These two are set by threads that must not wait for a weighing.
    unseen_since: Mutex<Option<f64>>,
    stopped_at: OnceLock<f64>,
    clock: Arc<RunClock>,
    rows: Arc<Rows>,
}

#[derive(Default)]
struct State {
    judge: Judge,
    collected_at: f64,
    /// How many records had been lost by then.
    lost: u64,
}

impl Activity {
    pub fn new(clock: Arc<RunClock>, rows: Arc<Rows>) -> Self {
        let (first_step, state, unseen_since, stopped_at) = Default::default();
        Self {
            records: Queue::new(MAX_WAITING, 0, WAKE_AT),
            first_step,
            state,
            partial_since: Mutex::default(),
            is_partial: AtomicBool::new(false),
            unseen_since,
            stopped_at,
            clock,
            rows,
        }
    }

    pub fn start(self: &Arc<Self>) -> Result<(), Error> {
        let own = self.clone();
        self.records.start("tgpu-verdict", move || {
            let mut state = own.collect();
            let now = state.collected_at;
            state.judge.weigh_if_due(now, &own.clock.pauses_since(0.0), &own.rows.names());
            None
        })
    }

    /// The evidence is as it stands now from here on.
    pub fn stop(&self, deadline: Deadline) {
        self.records.stop(deadline);
        self.stopped_at.get_or_init(|| self.clock.wall_time());
    }

    pub fn has_steps(&self) -> bool {
        self.first_step.get().is_some()
    }

    /// Spans that are on no stream matter only to steps, so the judge gets none from before the first.
    pub fn had_steps_at(&self, moment: Instant) -> bool {
        self.first_step.get().is_some_and(|&first| first <= moment)
    }

    /// A stream has been in one piece of work for this long, or none has.
    pub fn set_unseen_for(&self, seconds: Option<f64>) {
        *lock(&self.unseen_since) = seconds.map(|seconds| self.clock.wall_time() - seconds);
    }

    /// Says whether only some spans are timed from now on, and runs `apply`, which makes that so. The
    /// GPU's other work would pass for idle time, so none of that time is judged.
    pub fn set_partial(&self, is_partial: bool, apply: impl FnOnce()) {
        let (mut since, now) = (lock(&self.partial_since), self.clock.wall_time());
        if let Some(since) = std::mem::replace(&mut *since, is_partial.then_some(now)) {
            self.add(Record::Partial(since..now));
        }
        self.is_partial.store(is_partial, Ordering::Relaxed);
        apply();
    }

    pub fn is_partial(&self) -> bool {
        self.is_partial.load(Ordering::Relaxed)
    }

    pub fn expect_steps(&self) {
        self.first_step.get_or_init(Instant::now);
    }

    pub fn add_entry(&self, entry: Entry) {
        if !self.is_partial() || entry.device.is_some() {
            self.add(Record::Entry(entry));
        }
    }

    /// The host gave the GPU work in this time, and we will not learn when that ran.
    pub fn add_blind(&self, host: Interval) {
        const SHORTEST: f64 = 1e-6;
        self.add(Record::Blind(host.start..host.end.max(host.start + SHORTEST)));
    }

    pub fn add(&self, record: Record) {
        self.records.push(record);
    }

    fn collect(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        let since = std::mem::replace(&mut state.collected_at, self.clock.wall_time());
        if self.has_steps() {
            state.judge.expect_steps();
            if !contexts_in_use().is_empty() {
                state.judge.note_stream();
            }
        }
        state.judge.unseen_since = *lock(&self.unseen_since);
        self.records.take_all(|record| state.judge.add(record));
        if let Some(since) = lock(&self.partial_since).as_mut() {
            let now = self.clock.wall_time();
            state.judge.add(Record::Partial(std::mem::replace(since, now)..now));
        }
        let lost = self.records.lost().of(Loss::QueueFull);
        if std::mem::replace(&mut state.lost, lost) < lost {
            state.judge.add(Record::Blind(since..self.clock.wall_time()));
        }
        state
    }

    /// With `is_gpu_quiet`, no GPU span is unfinished, so a service has been idle until now.
    pub fn evidence(&self, is_gpu_quiet: bool) -> Evidence {
        let mut state = self.collect();
        let quiet_at =
            is_gpu_quiet.then_some(*self.stopped_at.get().unwrap_or(&state.collected_at));
        let (now, paused, names) =
            (state.collected_at, self.clock.pauses_since(0.0), self.rows.names());
        // A program that asks often keeps the queue from ever waking the thread.
        state.judge.weigh_if_due(now, &paused, &names);
        state.judge.evidence(quiet_at, &paused, &names)
    }

    pub fn reset(&self) {
        self.collect().judge = Judge::starting_at(self.clock.wall_time());
    }
}
