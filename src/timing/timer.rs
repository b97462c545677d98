//! The state of one span, shared by the layer, the resolver and the span processor.
//!
//! A span closes, its exported form ends and its entries resolve in any order, on any threads.
//! Whichever comes last completes the work, so nobody waits.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use opentelemetry_sdk::trace::SpanData;

use super::account::Account;
use super::books::{Books, ExportedId};
use super::enrich::Findings;
use super::fields::{Fields, Place};
use super::frames::InStep;
use super::outlet::Release;
use super::share::{Pot, Share};
use crate::base::{Untimed, Values, lock};
use crate::sys::{DeviceStream, Measurement};

/// As many as the attributes that a span keeps by default.
const MAX_UNSIGNED: usize = 128;

pub struct Timer {
    pub books: Arc<Books>,
    is_closed: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// `None` inherits.
    place: Option<Place>,
    tracks_memory: bool,
    #[cfg(feature = "nvtx")]
    style: crate::sys::nvtx::Style,
    values: Values,
    findings: Findings,
    account: Account,
    export: Export,
}

/// What a span is as it is entered.
pub struct Entered {
    pub place: Option<Place>,
    pub step: Option<InStep>,
    /// Only at its first entry.
    pub wants_memory: bool,
}

enum Export {
    NotAsked,
    Listed(ExportedId),
    Held(Box<SpanData>, Arc<dyn Release>),
    /// Sent on, or not being recorded at all.
    Done,
}

impl State {
    fn update(&mut self, books: &Books, fields: &mut Fields) {
        let recorder = &books.recorder;
        self.account.update(recorder, fields);
        if let Some(place) = fields.place.take() {
            self.findings.is_host_only = matches!(place, Place::Host);
            self.place = Some(place);
        }
        if let Some(number) = fields.step {
            self.findings.step.get_or_insert_default().number = number;
        }
        if let Some(step) = &mut self.findings.step {
            step.epoch = fields.epoch.or(step.epoch);
        }
        self.tracks_memory = fields.tracks_memory.unwrap_or(self.tracks_memory);
        #[cfg(feature = "nvtx")]
        self.style.update(std::mem::take(&mut fields.style));
        let room = MAX_UNSIGNED - self.findings.unsigned.len();
        fields.unsigned.iter().take(room).for_each(|&field| self.findings.unsigned.push(field));
        if let Some((field, expected)) = fields.misused {
            recorder.notices.once(
                "fields",
                field,
                format_args!("the span field {field} is ignored unless it is {expected}"),
            );
        }
    }

    fn is_resolved(&self) -> bool {
        self.findings.gpu.as_ref().is_none_or(|tally| tally.unresolved == 0)
    }

    fn has_its_share(&mut self) -> bool {
        self.findings.share.as_mut().is_none_or(Share::collect)
    }
}

impl Timer {
    /// A span that `is_step` starts a step of its own, and any other is part of `parents_step`.
    /// It takes the memory of `spare`, if nobody else holds that.
    pub fn new(
        spare: Option<Arc<Self>>,
        books: &Arc<Books>,
        name: &str,
        fields: &mut Fields,
        is_step: bool,
        parents_step: Option<InStep>,
    ) -> Arc<Self> {
        let mut account =
            Account::open(&books.recorder, fields.name.take().as_deref().unwrap_or(name));
        let step = match fields.step.filter(|_| is_step) {
            Some(number) => Some(InStep {
                number,
                epoch: None,
                record: account.begin_step(&books.recorder, number),
            }),
            None => parents_step,
        };
        let fresh = || State {
            place: None,
            tracks_memory: false,
            #[cfg(feature = "nvtx")]
            style: Default::default(),
            values: std::mem::take(&mut fields.values),
            findings: Findings { step, ..Findings::default() },
            account,
            export: Export::NotAsked,
        };
        if let Some(mut spare) = spare
            && let Some(old) = Arc::get_mut(&mut spare)
            && Arc::ptr_eq(&old.books, books)
        {
            let state = old.state.get_mut().unwrap_or_else(PoisonError::into_inner);
            *state = fresh();
            state.update(books, fields);
            old.is_closed = false.into();
            return spare;
        }
        let mut state = fresh();
        state.update(books, fields);
        Arc::new(Self { books: books.clone(), is_closed: false.into(), state: state.into() })
    }

    pub fn update(&self, fields: &mut Fields) {
        let mut state = lock(&self.state);
        state.values.update(&mut fields.values);
        state.update(&self.books, fields);
    }

    pub fn values(&self) -> Option<Values> {
        let is_inherited = self.books.origin.is_inherited();
        let state = if is_inherited { self.state.try_lock().ok()? } else { lock(&self.state) };
        Some(state.values.clone())
    }

    pub fn name(&self) -> Arc<str> {
        lock(&self.state).account.name().clone()
    }

    pub fn step(&self) -> Option<InStep> {
        lock(&self.state).findings.step.clone()
    }

    pub fn enter(&self, inherited_step: Option<&InStep>) -> Entered {
        let state = &mut *lock(&self.state);
        if state.findings.step.is_none() {
            state.findings.step = inherited_step.cloned();
        }
        let wants_memory =
            state.account.enter(state.findings.step.is_some()) && state.tracks_memory;
        Entered { place: state.place.clone(), step: state.findings.step.clone(), wants_memory }
    }

    #[cfg(feature = "nvtx")]
    pub fn start_range(&self) -> crate::sys::nvtx::Range {
        let state = lock(&self.state);
        crate::sys::nvtx::Range::start(state.account.name(), &state.style)
    }

    /// Returns whether the span tracks memory.
    pub fn exit(&self) -> bool {
        let mut state = lock(&self.state);
        state.account.exit();
        state.tracks_memory
    }

    pub fn has_exited(&self) -> bool {
        lock(&self.state).account.has_exited()
    }

    pub fn set_memory_before(&self, bytes: Option<u64>) {
        lock(&self.state).findings.memory[0] = bytes;
    }

    pub fn set_memory_after(&self, bytes: Option<u64>) {
        lock(&self.state).findings.memory[1] = bytes;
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
            tally.stream = stream.map(|stream| stream.label.clone());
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
            tally.settle(outcome, &self.books.recorder.statistics);
        }
        if !state.is_resolved() {
            return;
        }
        self.count_gpu_time(&mut state);
        Self::release_if_complete(state);
    }

    /// It may block, as `Release::release` may.
    fn release_if_complete(mut state: MutexGuard<'_, State>) {
        if !(state.is_resolved() && state.has_its_share()) {
            return;
        }
        match std::mem::replace(&mut state.export, Export::Done) {
            Export::Held(mut span, outlet) => {
                let child = state.findings.write_onto(&mut span);
                drop(state);
                outlet.release(*span);
                child.into_iter().for_each(|child| outlet.release(child));
            }
            not_held => state.export = not_held,
        }
    }

    pub fn mark_as_sample(&self, one_in: u64) {
        lock(&self.state).account.mark_as_sample(one_in);
    }

    /// Makes this span a batch.
    pub fn pot(&self) -> Arc<Pot> {
        lock(&self.state).findings.pot.get_or_insert_default().clone()
    }

    pub fn join(&self, batch: Arc<Pot>, weight: u64) {
        lock(&self.state).findings.share.get_or_insert_default().join(batch, weight);
    }

    pub fn has_its_share(&self) -> bool {
        lock(&self.state).has_its_share()
    }

    /// Goes without whatever part of its share is not known yet.
    pub fn settle_share(&self) {
        let mut state = lock(&self.state);
        state.findings.share.iter_mut().for_each(Share::give_up);
        Self::release_if_complete(state);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// It lets go of its stream now, since a thread may keep the timer at hand for long.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        let state = &mut *lock(&self.state);
        let Findings { gpu, step, .. } = &state.findings;
        state.account.close(&self.books.recorder, gpu.is_some(), step.as_ref());
        if state.is_resolved() {
            self.count_gpu_time(state);
        }
        state.place = None;
    }

    fn count_gpu_time(&self, state: &mut State) {
        let Findings { gpu, pot, .. } = &state.findings;
        if state.account.finish(&self.books.recorder, gpu.as_ref()) {
            pot.as_ref().inspect(|pot| pot.fill(gpu.as_ref().and_then(|gpu| gpu.seconds().ok())));
        }
    }

    /// Lets the processor find this timer, once it has something to add. `exported` gives the
    /// span's OpenTelemetry identity, if it is being recorded.
    pub fn list(self: &Arc<Self>, exported: impl FnOnce() -> Option<ExportedId>) {
        let wanted = |s: &State| matches!(s.export, Export::NotAsked) && !s.findings.is_empty();
        if self.books.is_own_subscriber || !wanted(&lock(&self.state)) {
            return;
        }
        // Without our lock, since this may run the application's sampler.
        let id = exported();
        let mut state = lock(&self.state);
        if wanted(&state) {
            state.export = id.map_or(Export::Done, Export::Listed);
            id.inspect(|&id| self.books.list(id, self));
        }
    }

    /// Takes the ended span. If nothing is pending, it is enriched and given to `send` with its
    /// device child; otherwise they go to `outlet` later. If it lacks its share, `may_wait` says
    /// whether someone will [settle](Self::settle_share) that.
    pub fn take_ended(
        &self,
        mut span: SpanData,
        send: impl Fn(SpanData),
        outlet: impl FnOnce() -> Arc<dyn Release>,
        may_wait: impl FnOnce() -> bool,
    ) {
        let mut state = lock(&self.state);
        if !state.has_its_share() && !may_wait() {
            state.findings.share = None;
        }
        if !(state.is_resolved() && state.has_its_share()) {
            state.export = Export::Held(Box::new(span), outlet());
            return;
        }
        state.export = Export::Done;
        let child = state.findings.write_onto(&mut span);
        drop(state);
        send(span);
        child.into_iter().for_each(send);
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Export::Listed(id) = state.export {
            self.books.unlist(id);
        }
    }
}
