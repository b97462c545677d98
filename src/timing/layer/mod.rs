//! The subscriber callbacks, which run on the application's threads and wait only if asked to.
//!
//! No lock of ours is held across a call into the driver or the application's code.

mod stored;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use opentelemetry::trace::TraceContextExt;
use tracing::dispatcher::WeakDispatch;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::adoption::{self, Adopted, Stored};
use super::entry::OpenEntry;
use super::fields::{Fields, Place, UnsignedFields};
use super::gpu_time::GpuTime;
use super::hand_over::{self, HandOver, Listing};
use super::inbox::Inbox;
use super::message::Message;
use super::recorder::Recorder;
use super::slices::SliceLabel;
use super::span_stack::{Frame, InStep, Key, SpanStack};
use super::span_state::{SpanState, Timer};
use crate::base::names::{STEP, TARGET};
use crate::base::{UniqueId, Untimed, Values};
use crate::gauges::Allocators;

pub struct TimingLayer {
    pub recorder: Arc<Recorder>,
    pub inbox: Arc<Inbox>,
    pub allocators: Arc<Allocators>,
    pub adopted: Arc<Adopted>,
    /// This is the debugging mode, in which a span's host time includes its GPU work.
    pub synchronizes: bool,
    pub hand_over: HandOver,
    pub subscriber: OnceLock<WeakDispatch>,
}

impl TimingLayer {
    fn subscriber(&self) -> Option<Dispatch> {
        self.subscriber.get()?.upgrade()
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn key(&self, span: &Id) -> Key {
        Key { layer: self.address(), span: span.clone() }
    }

    /// Returns `None` if the span is not one of this layer's timers.
    fn with_state<S: for<'a> LookupSpan<'a>, T>(
        &self,
        span: &SpanRef<'_, S>,
        access: impl FnOnce(&mut SpanState) -> T,
    ) -> Option<T> {
        let extensions = span.extensions();
        let timer = extensions.get::<Timer>().filter(|timer| timer.layer == self.address())?;
        Some(access(&mut timer.lock()))
    }

    fn read_fields(&self, record: impl Fn(&mut dyn tracing::field::Visit)) -> Fields {
        let has_console = !matches!(self.hand_over, HandOver::Listed(_));
        let mut fields = Fields { values: has_console.then(Values::default), ..Fields::default() };
        record(&mut fields);
        fields
    }

    fn begin_entry<S: for<'a> LookupSpan<'a>>(
        &self,
        span: &SpanRef<'_, S>,
        id: Option<UniqueId>,
        place: &Place,
    ) -> Option<OpenEntry> {
        let entry = OpenEntry::begin(id?, place, &self.inbox, &self.recorder);
        entry.map_err(|reason| self.with_state(span, |state| state.end_entry(Err(reason)))).ok()
    }

    /// Keeps GPU work that no step will hear about from passing for idle time.
    fn note_stray_work(&self, own: Option<&InStep>, outer: Option<&InStep>) {
        match (own, outer) {
            (Some(own), Some(outer)) if !own.record.ptr_eq(&outer.record) => {
                if let Some(step) = outer.record.upgrade() {
                    step.spoil();
                }
            }
            (None, _) => self.recorder.statistics.steps.excuse_gap(),
            _ => {}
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
    fn measure_memory<S: for<'a> LookupSpan<'a>>(
        &self,
        span: &SpanRef<'_, S>,
        at: usize,
        place: &Place,
    ) {
        let device = place.stream().and_then(|stream| stream.label.device());
        let bytes = self.allocators.allocated(device.map(|device| device.number()));
        self.with_state(span, |state| state.annotations.memory[at] = bytes);
    }

    /// Lists the span's ticket for the application's processor. Do not call this for a span that is
    /// yet to be entered: asking for its exported id starts it, which breaks `set_parent`.
    fn list<S: for<'a> LookupSpan<'a>>(&self, span: &SpanRef<'_, S>) {
        if !matches!(self.hand_over, HandOver::Listed(_)) {
            return;
        }
        let is_new = |state: &mut SpanState| {
            state.list(None);
            !state.listing.as_ref().is_some_and(Listing::is_listed) && state.ticket().is_some()
        };
        if self.with_state(span, is_new) == Some(true)
            && let Some(subscriber) = self.subscriber()
            && let Some(context) = tracing_opentelemetry::get_otel_context(&span.id(), &subscriber)
            && context.span().is_recording()
        {
            self.with_state(span, |state| state.list(Some(context.span().span_context())));
        }
    }
}

/// The fields of a timer or a stored span of `init`'s subscriber.
pub fn field_values<S: for<'a> LookupSpan<'a>>(span: &SpanRef<'_, S>) -> Option<Values> {
    let extensions = span.extensions();
    match extensions.get::<Timer>() {
        Some(timer) if timer.origin.is_inherited() => {
            Some(timer.state.try_lock().ok()?.values.clone())
        }
        Some(timer) => Some(timer.lock().values.clone()),
        None => extensions.get::<Arc<Stored>>().map(|stored| stored.values()),
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for TimingLayer {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.subscriber.get_or_init(|| subscriber.downgrade());
        self.recorder.notices.deliver_to(subscriber);
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let (origin, layer, metadata) = (self.inbox.origin, self.address(), attributes.metadata());
        let Some(span) = context.span(id).filter(|_| !origin.is_inherited()) else { return };
        let is_adopted = self.adopted.includes(metadata);
        if is_adopted && !adoption::is_making_stand_in() {
            return self.store(&span, attributes);
        }
        let parent = attributes.parent().and_then(|_| span.parent());
        let step = match parent.and_then(|parent| self.with_state(&parent, |p| p.step.clone())) {
            Some(step) => step,
            None if attributes.is_root() => None,
            // The registry's parent may be a stored span, whose ancestors are those of load time.
            None => SpanStack::with(|stack| stack.innermost(layer)?.step.clone()),
        };
        let mut fields = self.read_fields(|visitor| attributes.record(visitor));
        let inherited = || SpanStack::with(|stack| Some(stack.innermost(layer)?.place.clone()));
        self.synchronize_if_asked(|| fields.place.clone().or_else(inherited));

        let mut extensions = span.extensions_mut();
        if extensions.get_mut::<Timer>().is_some() {
            // The subscriber has two of our layers, and the span is the first one's.
            return;
        }
        let name = fields.name.take();
        let mut state =
            SpanState::open(&self.recorder, name.as_deref().unwrap_or(metadata.name()), step);
        if let Some(number) =
            fields.step.filter(|_| (metadata.name(), metadata.target()) == (STEP, TARGET))
        {
            state.begin_step(&self.recorder, number);
        }
        state.annotations.unsigned = UnsignedFields::of(metadata.fields());
        state.update(&self.recorder, &mut fields);
        if let Some(values) = fields.values {
            state.values = values;
        }
        if let HandOver::Listed(directory) = &self.hand_over {
            state.listing = Some(Listing::new(directory.clone()));
        }
        if is_adopted && self.adopted.one_in > 1 && state.is_counted {
            state.row.mark_as_sample(self.adopted.one_in);
        }
        extensions.insert(Timer { layer, origin, state: state.into() });
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        let Some(span) = context.span(id).filter(|_| !self.inbox.origin.is_inherited()) else {
            return;
        };
        if self.with_state(&span, |_| ()).is_none() {
            return self.record_on_stored(&span, values);
        }
        let mut fields = self.read_fields(|visitor| values.record(visitor));
        let (place, changes_step) = (fields.place.clone(), fields.step.or(fields.epoch).is_some());
        let updated = self.with_state(&span, |state| {
            state.update(&self.recorder, &mut fields);
            state.values.update(&mut fields.values.unwrap_or_default());
            (state.step.clone(), state.last_exit.is_some())
        });
        let (Some((step, has_exited)), key) = (updated, self.key(id)) else { return };
        SpanStack::with(|stack| {
            for (depth, frame) in stack.frames_of(&key).enumerate() {
                if changes_step {
                    frame.step = step.clone();
                }
                let Some(place) = &place else { continue };
                // With a `gpu.stream` that is recorded from inside, the time on it starts now.
                if depth == 0 && !frame.place.is_stream(place) {
                    let was_open = frame.entry.take().is_some();
                    let id = self.with_state(&span, |state| {
                        if was_open {
                            state.cancel_entry();
                        }
                        state.add_entry(place)
                    })?;
                    frame.entry = self.begin_entry(&span, id, place);
                }
                frame.place = place.clone();
            }
            Some(())
        });
        if has_exited {
            self.list(&span);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id).filter(|_| !self.inbox.origin.is_inherited()) else {
            return;
        };
        let key = self.key(id);
        if self.adopted.includes(span.metadata()) && self.enter_stored(&span, &key) {
            return;
        }
        let to_measure = SpanStack::with(|stack| {
            let is_recursion = stack.frames_of(&key).next().is_some();
            let outer = stack.innermost(key.layer);
            let outer_step = outer.and_then(|outer| outer.step.as_ref());
            let (place, step, id, wants_memory) = self.with_state(&span, |state| {
                let wants_memory = state.enter(outer_step) && state.tracks_memory;
                let place = state.place.as_ref().or(outer.map(|outer| &outer.place));
                let place = place.cloned().unwrap_or_default();
                let id = if is_recursion { None } else { state.add_entry(&place) };
                (place, state.step.clone(), id, wants_memory)
            })?;
            if place.stream().is_some() {
                self.note_stray_work(step.as_ref(), outer_step);
            }
            let to_measure = wants_memory.then(|| place.clone());
            stack.0.push(Frame {
                #[cfg(feature = "nvtx")]
                _range: self.with_state(&span, |state| {
                    crate::sys::nvtx::Range::start(&state.row.name, &state.style)
                })?,
                entered: self.recorder.slices.is_some().then(Instant::now),
                entry: self.begin_entry(&span, id, &place),
                key,
                place,
                step,
            });
            to_measure
        });
        // This runs the application's callbacks, so the stack must not be borrowed.
        if let Some(place) = to_measure {
            self.measure_memory(&span, 0, &place);
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        let key = self.key(id);
        if self.inbox.origin.is_inherited()
            || !self.adopted.is_empty() && adoption::exit(&key, || self.subscriber())
        {
            return;
        }
        let Some(span) = context.span(id) else { return };
        // There is no frame if the span was entered on another thread, or this one is ending.
        let mut frame = SpanStack::with(|stack| stack.remove(&key));
        let mut outcome = None;
        if let Some(Frame { place, entry, entered, .. }) = &mut frame {
            let label = entered.and_then(|_| {
                self.with_state(&span, |state| SliceLabel {
                    name: state.row.name.clone(),
                    step: state.step.as_ref().map(|step| step.number),
                    thread: std::thread::current(),
                })
            });
            if let Some((entry, stream)) = entry.take().zip(place.stream()) {
                outcome = Some(entry.end(stream, label.clone(), &self.recorder));
            }
            self.synchronize_if_asked(|| Some(place.clone()));
            if let (Some(slices), Some(label), Some(entered)) =
                (&self.recorder.slices, label, entered)
            {
                slices.add(label.on_host(*entered));
            }
        }
        let tracks_memory = self.with_state(&span, |state| {
            state.last_exit = Some(Instant::now());
            outcome.into_iter().for_each(|outcome| state.end_entry(outcome));
            state.tracks_memory
        });
        if let (Some(frame), Some(true)) = (&frame, tracks_memory) {
            self.measure_memory(&span, 1, &frame.place);
        }
        self.list(&span);
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let Some(span) = context.span(&id).filter(|_| !self.inbox.origin.is_inherited()) else {
            return;
        };
        // A span that was never entered can be listed only if our layer comes before the other.
        self.list(&span);
        let closed = self.with_state(&span, |state| {
            let (awaited_as, is_exported) = match &self.hand_over {
                HandOver::Direct => {
                    state
                        .ticket()
                        .into_iter()
                        .for_each(|ticket| hand_over::leave(ticket, &self.inbox));
                    (state.awaited_as(), true)
                }
                _ => (state.awaited_as(), state.listing.as_ref().is_some_and(|l| l.is_awaited)),
            };
            (awaited_as, state.close(&self.recorder, is_exported))
        });
        let host = match closed {
            Some((None, closed)) => closed.host,
            Some((Some(span), closed)) => match self.inbox.send(Message::Closed { span, closed }) {
                Err(Message::Closed { mut closed, .. }) => {
                    closed.host.untimed.get_or_insert(Untimed::Timeout);
                    closed.host
                }
                _ => return,
            },
            None => return,
        };
        let untimed = host.untimed;
        self.recorder.finish(host, GpuTime::default().or_untimed(untimed));
    }
}
