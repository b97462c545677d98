//! The subscriber callbacks, which run on the application's threads and wait only if asked to.
//!
//! They keep each span's state, record its marks and count its host time. Everything that takes
//! longer is left to the aggregator, as a message.
//!
//! Every span runs this code, together with the whole of any OpenTelemetry layer, and the two overflow
//! a processor's instruction cache. So what few spans need is kept out of line.

mod ancestry;
mod export;
mod frames;
mod stored;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tracing::dispatcher::WeakDispatch;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::adoption::{self, Adopted};
use super::fields::{Fields, Place};
use super::gpu_time::GpuTime;
use super::hand_over::{self, HandOver, Listing};
use super::inbox::Inbox;
use super::message::{Closed, Message};
use super::open_spans::{OpenSpan, OpenSpans};
use super::outgoing::{Outgoing, Results};
use super::output::Output;
use super::recorder::Recorder;
use super::set_up_check::Sightings;
use super::source::Source;
use super::span_stack::{Key, SpanStack};
use super::span_state::SpanState;
use super::their_span::{self, TheirSpan};
use crate::base::Untimed;
use crate::gauges::Allocators;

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
            return self.open_stored(attributes, id);
        }
        let mut fields = Fields::new(self.keeps_values);
        attributes.record(&mut fields);
        let inherited = || SpanStack::with(|stack| Some(stack.innermost(layer)?.place.clone()));
        self.synchronize_if_asked(|| fields.place.clone().or_else(inherited));
        if fields.place.is_some() {
            self.sightings.gpu_span.note();
        }
        let mut state = SpanState::open(&self.recorder, metadata, &mut fields);
        self.inherit(attributes, id, &mut state, &context);
        state.update(&self.recorder, &mut fields);
        state.turn = self.recorder.dial.turn(state.turn, state.created);
        if !self.recorder.labels.is_empty() {
            self.open_labels(attributes, &mut state);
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
        let (key, mut fields) = (self.key(id), Fields::new(self.keeps_values));
        if let Some(stored) = self.spans.with_stored(id, Arc::clone) {
            return adoption::record(&key, &stored, values, self.subscriber());
        }
        values.record(&mut fields);
        let place = fields.place.clone();
        let changes_step =
            fields.rare.as_ref().is_some_and(|rare| rare.step.or(rare.epoch).is_some());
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
                let span = self.spans.with_timer(id, |state| state.move_entry(was_open, place));
                self.begin_entry(span.flatten()?, stack, at);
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
            if let Some(span) = span {
                self.begin_entry(span, stack, at);
            }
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
        let (mut wants_memory_of, mut handle, mut is_unknown) = (None, None, false);
        let had_frame = SpanStack::with(|stack| {
            let at = stack.0.iter().rposition(|frame| frame.key == key)?;
            let outcome = self.end_frame(stack, at);
            let exited = outcome.and_then(Result::ok).unwrap_or_else(Instant::now);
            let wants_memory = self.spans.with_timer(id, |state| {
                (handle, is_unknown) = (state.handle.take(), state.identity.is_sampled().is_none());
                state.exit(outcome, exited)
            });
            if let Some(wants_memory) = wants_memory {
                let failure = outcome.and_then(Result::err).or(stack.0[at].failure);
                if failure.is_some() || outcome.is_none() && stack.0[at].timed_on_host.is_some() {
                    self.record_on_host(stack, at, exited, failure);
                }
                if wants_memory {
                    wants_memory_of = Some(stack.0[at].place.clone());
                }
            }
            stack.remove(at);
            Some(())
        });
        // There is no frame if the span was entered on another thread, or this one is ending.
        if had_frame.is_none() {
            self.spans.with_timer(id, |state| {
                (handle, is_unknown) = (state.handle.take(), state.identity.is_sampled().is_none());
                state.exit(None, Instant::now())
            });
        }
        if let Some(place) = wants_memory_of {
            self.measure_memory(id, 1, &place);
        }
        if is_unknown && let Some(span) = &handle {
            self.ask_for_ids(id, span);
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
        } else if let Some(listing) = state.listing.take() {
            is_exported = export::keep_until_closed(*listing, &id, &context);
        }
        if let Some(parent) = &state.parent
            && state.has_cost_for_parent()
        {
            let sum = self.spans.with_timer(parent, |parent| parent.sum_for_child(state.created));
            state.cost.parent = sum.flatten();
        }
        let (counted, ids) = (state.count(&self.recorder), state.ids_for_child());
        let is_exported = is_exported || ids.is_some();
        let _place = state.take_place();
        let Some((span, mut messages)) =
            awaited_as.and_then(|span| Some((span, self.inbox.for_messages()?)))
        else {
            let theirs = ids.map(|ids| state.take_their_span(ids));
            let closed = state.close(counted, is_exported);
            return match awaited_as {
                None => self.finish_here(closed, theirs),
                Some(_) => self.finish_after_shutdown(closed, theirs),
            };
        };
        if let Some(ids) = ids {
            messages.add_with(|| Message::Theirs { span, theirs: state.take_their_span(ids) });
        }
        messages.send_with(|| Message::Closed { span, closed: state.close(counted, is_exported) });
    }
}

impl TimingLayer {
    /// In a forked child the layer does nothing.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.inbox.origin.is_inherited()
    }

    pub fn subscriber(&self) -> Option<Dispatch> {
        self.subscriber.get()?.upgrade()
    }

    #[inline]
    pub fn key(&self, span: &Id) -> Key {
        Key { layer: std::ptr::from_ref(self).addr(), span: span.clone() }
    }

    /// Finishes a span that has no GPU time to wait for.
    #[inline]
    fn finish_here(&self, closed: Closed, theirs: Option<TheirSpan>) {
        let Closed { host, cost, .. } = &closed;
        let has_more_to_tell = host.is_on_a_stream || host.step.is_some() || cost.parent.is_some();
        if has_more_to_tell || theirs.is_some() || self.recorder.resolved.is_some() {
            self.finish_untimed(closed, theirs);
        }
    }

    #[cold]
    fn finish_after_shutdown(&self, mut closed: Closed, theirs: Option<TheirSpan>) {
        closed.host.untimed.get_or_insert(Untimed::Timeout);
        self.finish_untimed(closed, theirs);
    }

    fn finish_untimed(&self, closed: Closed, theirs: Option<TheirSpan>) {
        let Closed { host, cost, lacks_a_share, .. } = closed;
        let mut gpu = GpuTime::default();
        let gpu = gpu.or_untimed(host.untimed);
        if let Some(span) = theirs {
            let results = Results { gpu: gpu.clone(), of_request: Vec::new() };
            self.output.send(Outgoing::child_of(span, results, None), None);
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
}
