//! The subscriber callbacks, which run on the application's threads and wait only if asked to.

mod entries;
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
use super::at_hand;
use super::books::Books;
use super::fields::{Fields, Place};
use super::frames::{Frame, Frames, Key, Scope};
use super::ledger::Ledger;
use super::slices::Slice;
use super::timer::{Entered, Timer};
use crate::base::Values;
use crate::base::names::{STEP, TARGET};
use crate::gauges::Allocators;

pub struct TimingLayer {
    pub books: Arc<Books>,
    pub ledger: Arc<Ledger>,
    pub allocators: Arc<Allocators>,
    pub adopted: Arc<Adopted>,
    /// The debugging mode, in which a span's host time includes its GPU work.
    pub synchronizes: bool,
    /// Whether the layers after this one are the OpenTelemetry layer and `EndHandOver`.
    pub hands_over: bool,
    pub subscriber: OnceLock<WeakDispatch>,
}

impl TimingLayer {
    fn subscriber(&self) -> Option<Dispatch> {
        self.subscriber.get()?.upgrade()
    }

    fn key(&self, span: &Id) -> Key {
        Key { layer: std::ptr::from_ref(self).addr(), span: span.clone() }
    }

    fn timer<S: for<'a> LookupSpan<'a>>(&self, span: &SpanRef<'_, S>) -> Option<Arc<Timer>> {
        let timer = span.extensions().get::<Arc<Timer>>().cloned();
        timer.filter(|timer| Arc::ptr_eq(&timer.books, &self.books))
    }

    fn synchronize_if_asked(&self, place: impl FnOnce() -> Option<Place>) {
        if self.synchronizes && !self.ledger.is_closed() {
            place().as_ref().and_then(Place::stream).inspect(|stream| stream.synchronize());
        }
    }

    /// It runs the application's callbacks, so the frames must not be borrowed.
    fn allocated(&self, place: &Place) -> Option<u64> {
        self.allocators
            .allocated(place.stream().and_then(|s| s.device()).map(|device| device.number()))
    }

    /// Not for a span that is yet to be entered: asking starts it, which breaks `set_parent`.
    /// No lock on the span's extensions may be held.
    fn list_for_processor(&self, id: &Id, timer: &Arc<Timer>) {
        timer.list(|| {
            let context = tracing_opentelemetry::get_otel_context(id, &self.subscriber()?)?;
            let span = context.span();
            let exported = span.span_context();
            span.is_recording().then(|| (exported.trace_id(), exported.span_id()))
        });
    }
}

/// The fields of a timer or a stored span of `init`'s subscriber.
pub fn field_values<S: for<'a> LookupSpan<'a>>(span: &SpanRef<'_, S>) -> Option<Values> {
    let extensions = span.extensions();
    match extensions.get::<Arc<Timer>>() {
        Some(timer) => timer.values(),
        None => extensions.get::<Arc<Stored>>().map(|stored| stored.values()),
    }
}

/// `insert` panics on a second value, as it would with two of our layers.
fn keep<S: for<'a> LookupSpan<'a>, T: Send + Sync + 'static>(span: &SpanRef<'_, S>, value: T) {
    let mut extensions = span.extensions_mut();
    if extensions.get_mut::<T>().is_none() {
        extensions.insert(value);
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for TimingLayer {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.subscriber.get_or_init(|| subscriber.downgrade());
        self.books.recorder.notices.deliver_to(subscriber);
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if self.books.origin.is_inherited() {
            return;
        }
        let Some(span) = context.span(id) else { return };
        let is_adopted = self.adopted.includes(span.metadata());
        if is_adopted && !adoption::is_making_stand_in() {
            return self.store(&span, attributes);
        }
        let key = self.key(id);
        let step = match attributes.parent().and_then(|_| self.timer(&span.parent()?)) {
            Some(parent) => parent.step(),
            None if attributes.is_root() => None,
            // The registry's parent may be a stored span, whose ancestors are those of load time.
            None => Frames::with(|frames| frames.scope(key.layer)?.step.clone()).flatten(),
        };
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if self.books.is_own_subscriber {
            attributes.record(&mut fields.values);
        }
        let inherited = || Frames::with(|frames| Some(frames.scope(key.layer)?.place.clone()))?;
        self.synchronize_if_asked(|| fields.place.clone().or_else(inherited));
        let is_step = span.name() == STEP && span.metadata().target() == TARGET;
        let timer =
            Timer::new(at_hand::take_spare(), &self.books, span.name(), &mut fields, is_step, step);
        if is_adopted && self.adopted.one_in > 1 {
            timer.mark_as_sample(self.adopted.one_in);
        }
        keep(&span, timer.clone());
        at_hand::remember(key, timer);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if self.books.origin.is_inherited() {
            return;
        }
        let Some(span) = context.span(id) else { return };
        let Some(timer) = self.timer(&span) else {
            if let Some((stored, subscriber)) = self.stored(&span).zip(self.subscriber()) {
                values.record(&mut stored.visitor());
                adoption::record(&self.key(id), values, &subscriber);
            }
            return;
        };
        let mut fields = Fields::default();
        values.record(&mut fields);
        if self.books.is_own_subscriber {
            values.record(&mut fields.values);
        }
        let (place, changes_step) = (fields.place.clone(), fields.step.or(fields.epoch).is_some());
        timer.update(&mut fields);
        let key = self.key(id);
        Frames::with(|frames| {
            place.inspect(|place| self.move_frames(frames, &key, &timer, place));
            frames
                .of(&key)
                .filter(|_| changes_step)
                .for_each(|frame| frame.scope.step = timer.step());
        });
        if timer.has_exited() {
            self.list_for_processor(id, &timer);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if self.books.origin.is_inherited() {
            return;
        }
        let key = self.key(id);
        let Some(timer) =
            at_hand::recall(&key).or_else(|| self.timer_or_enter_stored(&context.span(id)?, &key))
        else {
            return;
        };
        let to_measure = Frames::with(|frames| {
            let outer = frames.scope(key.layer);
            let outer_step = outer.and_then(|outer| outer.step.as_ref());
            let Entered { place, step, wants_memory } = timer.enter(outer_step);
            let place = place.or_else(|| Some(outer?.place.clone())).unwrap_or_default();
            if place.stream().is_some() {
                self.note_stray_work(step.as_ref(), outer_step);
            }
            let to_measure = wants_memory.then(|| (timer.clone(), place.clone()));
            let is_recursion = frames.of(&key).next().is_some();
            frames.push(Frame {
                #[cfg(feature = "nvtx")]
                _range: timer.start_range(),
                entered: self.books.recorder.slices.is_some().then(Instant::now),
                entry: if is_recursion { None } else { self.begin_entry(&timer, &place) },
                scope: Scope { place, step },
                timer,
                key,
            });
            to_measure
        });
        to_measure
            .flatten()
            .inspect(|(timer, place)| timer.set_memory_before(self.allocated(place)));
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        if self.books.origin.is_inherited() {
            return;
        }
        if !self.adopted.is_empty() && adoption::exit(&self.key(id), || self.subscriber()) {
            return;
        }
        let Some(mut frame) = Frames::remove(&self.key(id)) else {
            // It was entered on another thread, or this one is ending.
            if let Some(timer) = context.span(id).and_then(|span| self.timer(&span)) {
                timer.exit();
                self.list_for_processor(id, &timer);
            }
            return;
        };
        let (timer, place) = (&frame.timer, &frame.scope.place);
        if let Some(entry) = frame.entry.take() {
            self.end_entry(timer, entry);
        }
        self.synchronize_if_asked(|| Some(place.clone()));
        if let Some((slices, entered)) = self.books.recorder.slices.as_ref().zip(frame.entered) {
            slices.add(Slice::on_host(timer, entered));
        }
        if timer.exit() {
            timer.set_memory_after(self.allocated(place));
        }
        self.list_for_processor(id, timer);
        at_hand::remember(frame.key, frame.timer);
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if self.books.origin.is_inherited() {
            return;
        }
        let timer = at_hand::recall(&self.key(&id)).or_else(|| self.timer(&context.span(&id)?));
        let Some(timer) = timer else { return };
        timer.close();
        // For a span that was never entered. It works only if our layer comes before the other.
        self.list_for_processor(&id, &timer);
        if self.hands_over {
            at_hand::hand_over(timer);
        } else if self.books.is_own_subscriber {
            at_hand::keep_spare(timer);
        }
    }
}
