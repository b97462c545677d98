//! The state of one span, shared by the layer, the resolver and the span processor.
//!
//! A span closes, its exported form ends and its entries resolve in any order, on any threads.
//! Whichever comes last completes the work, so nobody waits.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use opentelemetry::trace::{SpanContext, SpanId, TraceId};
use opentelemetry_sdk::trace::SpanData;

use super::enrich::Findings;
use super::fields::{Fields, Place};
use super::outlet::Release;
use super::recorder::Recorder;
use crate::base::{Untimed, lock};
use crate::summary::Row;
use crate::sys::{DeviceStream, Measurement};

/// As many as the attributes that a span keeps by default.
const MAX_UNSIGNED: usize = 128;

type ExportedId = (TraceId, SpanId);

/// What all the timers of one layer share.
pub struct Books {
    pub recorder: Recorder,
    by_exported_id: Mutex<HashMap<ExportedId, Weak<Timer>>>,
    processor_works: AtomicBool,
}

impl Books {
    pub fn new(recorder: Recorder) -> Self {
        Self { recorder, by_exported_id: Mutex::default(), processor_works: AtomicBool::new(false) }
    }

    /// The timer of a span that the SDK has just ended, if it has anything to add.
    pub fn claim(&self, span: &SpanContext) -> Option<Arc<Timer>> {
        if !self.processor_works.load(Ordering::Relaxed) {
            self.processor_works.store(true, Ordering::Relaxed);
        }
        let timer = lock(&self.by_exported_id).remove(&(span.trace_id(), span.span_id()));
        timer?.upgrade()
    }
}

pub struct Timer {
    pub books: Arc<Books>,
    created: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    name: Cow<'static, str>,
    /// `None` inherits.
    place: Option<Place>,
    findings: Findings,
    last_exit: Option<Instant>,
    /// Where to count the GPU time, from the span's close until that time is known.
    waiting_row: Option<Arc<Row>>,
    export: Export,
}

#[derive(Default)]
enum Export {
    #[default]
    NotAsked,
    Listed(ExportedId),
    Held(Box<SpanData>, Arc<dyn Release>),
    /// Sent on, or not being recorded at all.
    Done,
}

impl State {
    fn is_resolved(&self) -> bool {
        self.findings.gpu.as_ref().is_none_or(|tally| tally.unresolved == 0)
    }
}

impl Timer {
    pub fn new(books: Arc<Books>, name: &'static str, step: Option<i64>) -> Self {
        let findings = Findings { step, ..Findings::default() };
        let state = State { name: name.into(), findings, ..State::default() };
        Self { books, created: Instant::now(), state: Mutex::new(state) }
    }

    pub fn update(&self, fields: Fields) {
        let state = &mut *lock(&self.state);
        if let Some(place) = fields.place {
            state.findings.is_host_only = matches!(place, Place::Host);
            state.place = Some(place);
        }
        if let Some(name) = fields.name {
            state.name = name.into();
        }
        state.findings.step = fields.step.or(state.findings.step);
        let room = MAX_UNSIGNED - state.findings.unsigned.len();
        state.findings.unsigned.extend(fields.unsigned.into_iter().take(room));
    }

    pub fn step(&self) -> Option<i64> {
        lock(&self.state).findings.step
    }

    /// Returns the span's own place, if it has one, and its step.
    pub fn enter(&self, inherited_step: Option<i64>) -> (Option<Place>, Option<i64>) {
        let mut state = lock(&self.state);
        state.findings.step = state.findings.step.or(inherited_step);
        (state.place.clone(), state.findings.step)
    }

    pub fn exit(&self) {
        lock(&self.state).last_exit = Some(Instant::now());
    }

    pub fn has_exited(&self) -> bool {
        lock(&self.state).last_exit.is_some()
    }

    /// Returns false if the span is already beyond timing. Otherwise the entry must be settled or
    /// cancelled.
    pub fn begin_entry(&self, stream: Option<&Arc<DeviceStream>>) -> bool {
        let mut state = lock(&self.state);
        let tally = state.findings.gpu.get_or_insert_default();
        if tally.seconds().is_err() {
            return false;
        }
        if tally.entries == 0 {
            tally.stream = stream.cloned();
        }
        tally.entries += 1;
        tally.unresolved += 1;
        true
    }

    pub fn cancel_entry(&self) {
        let gpu = &mut lock(&self.state).findings.gpu;
        if let Some(tally) = gpu {
            tally.entries -= 1;
            tally.unresolved -= 1;
        }
        gpu.take_if(|tally| tally.entries == 0);
    }

    pub fn settle_entry(&self, outcome: Result<Measurement, Untimed>) {
        let mut state = lock(&self.state);
        if let Some(tally) = &mut state.findings.gpu {
            tally.settle(outcome);
        }
        if !state.is_resolved() {
            return;
        }
        self.count_gpu_time(&mut state);
        match std::mem::replace(&mut state.export, Export::Done) {
            Export::Held(mut span, outlet) => {
                let child = state.findings.write_onto(&mut span);
                drop(state);
                [*span].into_iter().chain(child).for_each(|span| outlet.release(span));
            }
            not_held => state.export = not_held,
        }
    }

    pub fn close(&self) {
        let mut state = lock(&self.state);
        // The exported span also ends at its last exit, however long a handle outlives that.
        let seconds = (state.last_exit.unwrap_or_else(Instant::now) - self.created).as_secs_f64();
        let expects_gpu = state.findings.gpu.is_some();
        let row = self.books.recorder.record_host(&state.name, seconds, expects_gpu);
        state.waiting_row = Some(row);
        if state.is_resolved() {
            self.count_gpu_time(&mut state);
        }
    }

    fn count_gpu_time(&self, state: &mut State) {
        if let (Some(row), Some(tally)) = (state.waiting_row.take(), &state.findings.gpu) {
            self.books.recorder.record_gpu(&row, tally);
        }
    }

    /// Lets the processor find this timer, once it has something to add. `exported` gives the
    /// span's OpenTelemetry identity, if it is being recorded.
    pub fn list(self: &Arc<Self>, exported: impl FnOnce() -> Option<ExportedId>) {
        let wanted = |s: &State| matches!(s.export, Export::NotAsked) && !s.findings.is_empty();
        if !wanted(&lock(&self.state)) {
            return;
        }
        // Without our lock, since this may run the application's sampler.
        let id = exported();
        let mut state = lock(&self.state);
        if wanted(&state) {
            state.export = id.map_or(Export::Done, Export::Listed);
            lock(&self.books.by_exported_id).extend(id.map(|id| (id, Arc::downgrade(self))));
        }
    }

    /// Takes the ended span. If nothing is pending, it comes back enriched, with its device child;
    /// otherwise it goes to `outlet` later.
    pub fn take_ended(
        &self,
        mut span: SpanData,
        outlet: impl FnOnce() -> Arc<dyn Release>,
    ) -> [Option<SpanData>; 2] {
        let mut state = lock(&self.state);
        if !state.is_resolved() {
            state.export = Export::Held(Box::new(span), outlet());
            return [None, None];
        }
        state.export = Export::Done;
        let child = state.findings.write_onto(&mut span);
        [Some(span), child]
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let Export::Listed(id) = lock(&self.state).export else { return };
        lock(&self.books.by_exported_id).remove(&id);
        if !self.books.processor_works.load(Ordering::Relaxed) {
            self.books.recorder.notices.once(
                "set-up",
                "processor",
                "spans are being exported without their GPU time: wrap the tracer provider's \
                 span processor in Parts::span_processor",
            );
        }
    }
}
