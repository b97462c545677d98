//! The subscriber callbacks, which run on the application's threads and wait only if asked to.
//!
//! They keep each span's state, record its marks and count its host time. Everything that takes
//! longer is left to the aggregator, as a message.

mod stored;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use opentelemetry::trace::TraceContextExt;
use tracing::dispatcher::WeakDispatch;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Span, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::adoption::{self, Adopted, Stored};
use super::entry::OpenEntry;
use super::fields::{Fields, Place};
use super::gpu_time::GpuTime;
use super::hand_over::{self, HandOver, Listing};
use super::inbox::Inbox;
use super::message::{Closed, Exit, Message};
use super::open_spans::{OpenSpan, OpenSpans};
use super::output::Output;
use super::position::Position;
use super::recorder::Recorder;
use super::set_up_check::Sightings;
use super::source::Source;
use super::span_stack::{Key, SpanStack};
use super::span_state::SpanState;
use super::their_span::{self, Identity};
use crate::base::{UniqueId, Untimed};
use crate::gauges::Allocators;
use crate::summary::{Entry, Statistics};
use crate::sys::unless_thread_is_ending;

pub struct TimingLayer {
    pub spans: Arc<OpenSpans>,
    pub recorder: Arc<Recorder>,
    pub inbox: Arc<Inbox>,
    pub output: Arc<Output>,
    pub sightings: Arc<Sightings>,
    pub allocators: Arc<Allocators>,
    pub adopted: Arc<Adopted>,
    /// This is the debugging mode, in which a span's host time includes its GPU work.
    pub synchronizes: bool,
    pub hand_over: HandOver,
    /// Our console, our own export and the timeline need a span's fields.
    pub keeps_values: bool,
    pub subscriber: Arc<OnceLock<WeakDispatch>>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for TimingLayer {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.subscriber.get_or_init(|| subscriber.downgrade());
        self.recorder.notices.deliver_to(subscriber);
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if self.is_inherited() {
            return;
        }
        let (layer, metadata) = (self.key(id).layer, attributes.metadata());
        let is_adopted = self.adopted.includes(metadata);
        if is_adopted && !adoption::is_making_stand_in() {
            self.adopted.note_match(metadata);
            return self.spans.insert(id, OpenSpan::Stored(Stored::new(attributes)));
        }
        let named =
            attributes.parent().and_then(|_| context.span(id)?.parent()).and_then(|parent| {
                let id = parent.id();
                self.spans.with_timer(&id, |own| {
                    (Some(id.clone()), own.step.clone(), own.labels.clone(), own.turn)
                })
            });
        // The registry's parent may be a stored span, whose ancestors are those of load time.
        let innermost = |stack: &mut SpanStack| {
            let frame = stack.innermost(layer).filter(|_| !attributes.is_root())?;
            Some((
                Some(frame.key.span.clone()),
                frame.step.clone(),
                frame.labels.clone(),
                frame.turn,
            ))
        };
        let (parent, step, labels, turn) =
            named.or_else(|| SpanStack::with(innermost)).unwrap_or_default();
        let mut fields = self.empty_fields();
        attributes.record(&mut fields);
        let inherited = || SpanStack::with(|stack| Some(stack.innermost(layer)?.place.clone()));
        self.synchronize_if_asked(|| fields.place.clone().or_else(inherited));
        if fields.place.is_some() {
            self.sightings.gpu_span.note();
        }
        let mut state = SpanState::open(&self.recorder, metadata, &mut fields, step);
        (state.parent, state.labels) = (parent, labels);
        state.turn = self.recorder.dial.turn(turn, state.created);
        if self.recorder.labels.are_declared_by(metadata) {
            state.own_labels().record(self.recorder.labels.read(|own| attributes.record(own)));
        }
        match &self.hand_over {
            HandOver::Nothing | HandOver::Theirs(_) => {}
            HandOver::Direct => state.annotations.source = Some(Source::here(metadata)),
            HandOver::Listed(directory) => {
                state.listing = Some(Listing::new(directory.clone()).into())
            }
        }
        if is_adopted && self.adopted.one_in > 1 && state.is_counted {
            state.row.mark_as_sample(self.adopted.one_in);
        }
        self.spans.insert(id, OpenSpan::Timer(state));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, _: Context<'_, S>) {
        if self.is_inherited() {
            return;
        }
        let (key, mut fields) = (self.key(id), self.empty_fields());
        if let Some(stored) = self.spans.with_stored(id, Arc::clone) {
            return adoption::record(&key, &stored, values, self.subscriber());
        }
        values.record(&mut fields);
        let (place, changes_step) = (fields.place.clone(), fields.step.or(fields.epoch).is_some());
        let names = &self.recorder.labels;
        let labels = (!names.is_empty()).then(|| names.read(|own| values.record(own)));
        let updated = self.spans.with_timer(id, |state| {
            if let Some(labels) = labels.filter(|labels| !labels.0.is_empty()) {
                state.own_labels().record(labels);
            }
            state.update(&self.recorder, &mut fields);
            (state.row.id, state.step.clone(), state.last_exit.is_some())
        });
        let Some((name, step, has_exited)) = updated else { return };
        SpanStack::with(|stack| {
            let mut has_moved = None;
            for frame in stack.frames_of(&key) {
                frame.name = name;
                if changes_step {
                    frame.step = step.clone();
                }
                if let Some(place) = &place {
                    has_moved.get_or_insert(!frame.place.is_stream(place));
                    (frame.place, frame.has_own_stream) = (place.clone(), true);
                }
            }
            // With a `gpu.stream` that is recorded from inside, the time on it starts now.
            if let (Some(true), Some(place)) = (has_moved, &place) {
                let at = stack.0.iter().position(|frame| frame.key == key)?;
                let was_open = stack.0[at].entry.take().is_some();
                let span = self.spans.with_timer(id, |state| state.move_entry(was_open, place))?;
                self.begin_entry(span, stack, at);
            }
            Some(())
        });
        if place.is_some() {
            self.sightings.gpu_span.note();
            self.keep_handle_if_entered(id);
        }
        if has_exited {
            self.list(id);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if self.is_inherited() || their_span::is_being_prolonged() {
            return;
        }
        if !self.adopted.is_empty() && self.enter_stored(id, &context) {
            return self.note_stored(id);
        }
        let key = self.key(id);
        let to_measure = SpanStack::with(|stack| {
            let is_recursion = stack.frames_of(&key).next().is_some();
            let (span, wants_memory) = self.spans.with_timer(id, |state| {
                let entered = state.enter(key, stack, is_recursion);
                // The handle is made before the start mark, which keeps it out of the GPU time.
                if entered.0.is_some() && matches!(self.hand_over, HandOver::Theirs(_)) {
                    self.keep_handle(id, state);
                }
                entered
            })?;
            let at = stack.0.len() - 1;
            if self.recorder.slices.is_some() {
                stack.0[at].entered = Some(Instant::now());
            }
            self.begin_entry(span, stack, at);
            let frame = &mut stack.0[at];
            let is_for_verdict = self.recorder.statistics.activity.has_steps()
                || !matches!(frame.place, Place::Host);
            if is_for_verdict && frame.entry.is_none() && !frame.is_the_step && !is_recursion {
                frame.timed_on_host = Some(frame.entered.unwrap_or_else(Instant::now));
            }
            wants_memory.then(|| frame.place.clone())
        });
        // This runs the application's callbacks, so the stack must not be borrowed.
        if let Some(place) = to_measure {
            self.measure_memory(id, 0, &place);
        }
    }

    fn on_exit(&self, id: &Id, _: Context<'_, S>) {
        let key = self.key(id);
        if self.is_inherited() || their_span::is_being_prolonged() {
            return;
        }
        if !self.adopted.is_empty() && adoption::exit(&key, || self.subscriber()) {
            return self.note_stored(id);
        }
        // There is no frame if the span was entered on another thread, or this one is ending.
        let (mut wants_memory_of, mut to_ask) = (None, None);
        let mut exit = |state: &mut SpanState, outcome| {
            to_ask = state.identity.take_handle();
            (state.exit(outcome), state.last_exit)
        };
        let had_frame = SpanStack::with(|stack| {
            let at = stack.0.iter().rposition(|frame| frame.key == key)?;
            let outcome = self.end_frame(stack, at);
            let left = self.spans.with_timer(id, |state| exit(state, outcome));
            if let Some((wants_memory, Some(exited))) = left {
                let failure = outcome.and_then(Result::err).or(stack.0[at].failure);
                if failure.is_some() || outcome.is_none() && stack.0[at].timed_on_host.is_some() {
                    self.record_on_host(stack, at, exited, failure);
                }
                wants_memory_of = wants_memory.then(|| stack.0[at].place.clone());
            }
            stack.0.remove(at);
            Some(())
        });
        if had_frame.is_none() {
            self.spans.with_timer(id, |state| exit(state, None));
        }
        if let Some(place) = wants_memory_of {
            self.measure_memory(id, 1, &place);
        }
        if let Some(span) = to_ask {
            self.ask_for_ids(id, &span);
        }
        if self.list(id) == Some(false) {
            self.sightings.unexported_span.note();
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if self.is_inherited() {
            return;
        }
        // A span that was never entered can be listed only if our layer comes before the other.
        self.list(&id);
        let Some(OpenSpan::Timer(mut state)) = self.spans.remove(&id) else { return };
        let (awaited_as, mut is_exported) = (state.awaited_as(), false);
        if matches!(self.hand_over, HandOver::Direct) {
            is_exported = true;
            hand_over::leave(state.take_ticket(), &self.inbox);
        } else if let Some((listing, span)) = state.listing.take().zip(context.span(&id)) {
            // The registry drops the listing once every layer has seen the close.
            is_exported = listing.is_awaited;
            let mut extensions = span.extensions_mut();
            let others: Option<Vec<Listing>> = extensions.remove();
            extensions.insert(Vec::from_iter(others.into_iter().flatten().chain([*listing])));
        }
        if state.has_cost_for_parent()
            && let Some(parent) = &state.parent
        {
            let sum = self.spans.with_timer(parent, |parent| parent.sum_for_child(state.created));
            state.cost.parent = sum.flatten();
        }
        let theirs = state.take_their_span();
        let mut closed = Closed { theirs, ..state.close(&self.recorder, is_exported) };
        if let Some(span) = awaited_as {
            let Some(Message::Closed { closed: refused, .. }) =
                self.inbox.send(Message::Closed { span, closed })
            else {
                return;
            };
            // The aggregator has shut down, so the span is finished here, with no GPU time.
            closed = refused;
            closed.host.untimed.get_or_insert(Untimed::Timeout);
        }
        self.finish_here(closed);
    }
}

impl TimingLayer {
    /// In a forked child the layer does nothing.
    pub fn is_inherited(&self) -> bool {
        self.inbox.origin.is_inherited()
    }

    /// Finishes a span that has no GPU time to wait for.
    #[inline]
    fn finish_here(&self, Closed { host, theirs, cost, lacks_a_share, .. }: Closed) {
        let mut gpu = GpuTime::default();
        let gpu = gpu.or_untimed(host.untimed);
        if let Some(span) = theirs {
            self.output.send(span.child(gpu, Vec::new(), None), None, None, None);
        }
        if cost.parent.is_some() {
            // Its parent is still open, so this completes no request's cost.
            cost.pass_on((host.is_on_a_stream || lacks_a_share).then_some((host.row.id, None)));
        }
        if self.recorder.resolved.is_some() {
            self.recorder.resolve(self.recorder.resolution(&host, gpu));
        }
        if host.is_on_a_stream || host.step.is_some() {
            self.recorder.finish(host, gpu);
        }
    }

    /// Call this only where `id` has just been entered, or is likely to be the current span.
    fn keep_handle(&self, id: &Id, state: &mut SpanState) {
        if matches!(state.identity, Identity::Unknown)
            && let Some(handle) = their_span::current_handle(id, || self.subscriber())
        {
            state.identity = Identity::ToBeAsked(handle);
        }
    }

    fn keep_handle_if_entered(&self, id: &Id) {
        if matches!(self.hand_over, HandOver::Theirs(_)) {
            self.spans.with_timer(id, |state| self.keep_handle(id, state));
        }
    }

    /// Returns whether the application exports the span, if that is for its closure to say.
    pub fn ask_for_ids(&self, id: &Id, span: &Span) -> Option<bool> {
        let HandOver::Theirs(ids) = &self.hand_over else { return None };
        let identity = unless_thread_is_ending(|| ids.ask(span, &self.recorder.notices))?;
        let is_sampled = identity.is_sampled();
        // A handle that it still holds is dropped outside the lock.
        drop(self.spans.with_timer(id, |state| std::mem::replace(&mut state.identity, identity)));
        is_sampled
    }

    pub fn subscriber(&self) -> Option<Dispatch> {
        self.subscriber.get()?.upgrade()
    }

    pub fn key(&self, span: &Id) -> Key {
        Key { layer: std::ptr::from_ref(self).addr(), span: span.clone() }
    }

    fn empty_fields(&self) -> Fields {
        Fields { keeps_values: self.keeps_values, ..Fields::default() }
    }

    /// Begins an entry for the frame at index `at`, if its `span` is to be timed.
    #[inline]
    fn begin_entry(&self, span: Option<UniqueId>, stack: &mut SpanStack, at: usize) {
        let Some(span) = span else { return };
        let (position, frame) = (stack.position(at), &mut stack.0[at]);
        match OpenEntry::begin(
            span,
            &frame.place,
            frame.turn,
            position,
            &self.inbox,
            &self.recorder,
        ) {
            Ok(entry) => frame.entry = Some(entry),
            Err(reason) => {
                frame.failure = Some(reason);
                self.spans.with_timer(&frame.key.span, |state| state.fail_entry(reason));
            }
        }
    }

    /// If the frame at index `at` has an entry, this returns when it ended or why it is untimed.
    fn end_frame(&self, stack: &mut SpanStack, at: usize) -> Option<Result<Instant, Untimed>> {
        let frame = &stack.0[at];
        let step = frame.entry.as_ref().and_then(|_| stack.step_work(frame.key.layer));
        let frame = &mut stack.0[at];
        let (mut label, mut outcome) = (None, None);
        if frame.entered.is_some() {
            label = self.spans.with_timer(&frame.key.span, |state| state.slice_label());
        }
        if let Place::Device(stream) = &frame.place {
            let (name, slice, labels) =
                (frame.name, label.clone().map(Box::new), frame.labels.take());
            let exit = |span| Exit { span, name, step, slice, labels };
            outcome = frame.entry.take().map(|entry| entry.end(stream, exit, &self.recorder));
            if self.synchronizes {
                self.synchronize_if_asked(|| Some(frame.place.clone()));
                outcome = outcome.map(|outcome| outcome.map(|_| Instant::now()));
            }
        }
        if let Some(label) = label
            && let (Some(slices), Some(entered)) = (&self.recorder.slices, frame.entered)
        {
            slices.add(label.on_host(entered));
        }
        outcome
    }

    /// Tells the verdict of a frame that the aggregator will not tell it of.
    fn record_on_host(
        &self,
        stack: &SpanStack,
        at: usize,
        exited: Instant,
        failure: Option<Untimed>,
    ) {
        let (Statistics { clock, activity, .. }, frame) =
            (&*self.recorder.statistics, &stack.0[at]);
        let host =
            clock.wall_time_at(frame.timed_on_host.unwrap_or(exited))..clock.wall_time_at(exited);
        // While a graph is being captured, nothing runs on the GPU.
        if !matches!(frame.place, Place::Host) && failure != Some(Untimed::Capturing) {
            if failure == Some(Untimed::Overflow)
                && let Some(step) = stack.step_work(frame.key.layer)
            {
                step.mark_unfinished();
            }
            // The verdict has left out all the time in which spans are skipped.
            if failure != Some(Untimed::Skipped) {
                activity.add_blind(host);
            }
            return;
        }
        if activity.has_steps() {
            let (name, thread, depth) =
                (frame.name, frame.lane(), Position::verdict_depth(at as u16));
            activity.add_entry(Entry { name, thread, depth, host, device: None });
        }
    }

    fn synchronize_if_asked(&self, place: impl FnOnce() -> Option<Place>) {
        if self.synchronizes
            && !self.inbox.is_closed()
            && let Some(Place::Device(stream)) = place()
        {
            stream.synchronize();
        }
    }

    /// Notes the allocated bytes at a span's first entry (0) or its last exit (1).
    fn measure_memory(&self, id: &Id, at: usize, place: &Place) {
        let device = place.stream().and_then(|stream| stream.label.device());
        let bytes = self.allocators.allocated(device.map(|device| device.number()));
        self.spans
            .with_timer(id, |state| state.annotations.memory.get_or_insert_default()[at] = bytes);
    }

    /// Lists the span's ticket for the application's processor. Do not call this for a span that is
    /// yet to be entered: asking for its exported id starts it, which breaks `set_parent`.
    /// If it had to look for the exported span, it returns whether there is one.
    #[inline]
    fn list(&self, id: &Id) -> Option<bool> {
        if !matches!(self.hand_over, HandOver::Listed(_))
            || self.spans.with_timer(id, |state| state.list(None))?
        {
            return None;
        }
        let context = tracing_opentelemetry::get_otel_context(id, &self.subscriber()?);
        let Some(context) = context else { return Some(false) };
        self.sightings.exported_span.note();
        if context.span().is_recording() {
            self.spans.with_timer(id, |state| state.list(Some(context.span().span_context())));
        }
        Some(true)
    }
}
