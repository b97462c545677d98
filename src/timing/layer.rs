//! The subscriber callbacks, which run on the application's threads and never wait.

use std::sync::{Arc, OnceLock};

use opentelemetry::trace::TraceContextExt;
use tracing::dispatcher::WeakDispatch;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::fields::{Fields, Place};
use super::frames::{Frame, Frames, Key, Scope};
use super::ledger::{Ledger, OpenEntry};
use super::timer::{Books, Timer};
use crate::base::Untimed;
use crate::sys::StartedPair;

pub struct TimingLayer {
    books: Arc<Books>,
    ledger: Arc<Ledger>,
    subscriber: OnceLock<WeakDispatch>,
}

impl TimingLayer {
    pub(super) fn new(books: Arc<Books>, ledger: Arc<Ledger>) -> Self {
        Self { books, ledger, subscriber: OnceLock::new() }
    }

    fn key(&self, span: &Id) -> Key {
        Key { layer: std::ptr::from_ref(self).addr(), span: span.clone() }
    }

    fn timer<S: for<'a> LookupSpan<'a>>(&self, span: Option<SpanRef<'_, S>>) -> Option<Arc<Timer>> {
        let span = span?;
        let timer = span.extensions().get::<Arc<Timer>>().cloned();
        timer.filter(|timer| Arc::ptr_eq(&timer.books, &self.books))
    }

    fn begin_entry(&self, timer: &Timer, place: &Place) -> Option<OpenEntry> {
        let stream = match place {
            Place::Host => return None,
            Place::Device(stream) => Some(stream),
            Place::Unknown => None,
        };
        if !timer.begin_entry(stream) {
            return None;
        }
        let recorder = &self.books.recorder;
        let start = || {
            let stream = stream.ok_or_else(|| {
                let detail = "gpu.stream must be the id() of a Stream that is still alive";
                recorder.explain(Untimed::UnknownStream, detail)
            })?;
            if self.ledger.is_closed() {
                return Err(Untimed::Timeout);
            }
            let permit = self.ledger.admit().ok_or_else(|| {
                let limit = self.ledger.limit;
                let detail = format_args!(
                    "{limit} are already waiting for the device; if it is only far behind, raise \
                     Builder::max_pending"
                );
                recorder.explain(Untimed::Overflow, detail)
            })?;
            let pair = StartedPair::start(stream.clone()).map_err(|f| recorder.explain_fault(f))?;
            Ok(OpenEntry { pair, permit })
        };
        start().map_err(|reason| timer.settle_entry(Err(reason))).ok()
    }

    fn end_entry(&self, timer: &Arc<Timer>, OpenEntry { pair, permit }: OpenEntry) {
        if self.ledger.is_closed() {
            return timer.settle_entry(Err(Untimed::Timeout));
        }
        match pair.end() {
            Ok(pair) => self.ledger.submit(timer, pair, permit),
            Err(fault) => timer.settle_entry(Err(self.books.recorder.explain_fault(fault))),
        }
    }

    /// Applies a `gpu.stream` recorded from inside the span: its time there starts now.
    fn move_frames(&self, frames: &mut Frames, key: &Key, timer: &Timer, place: &Place) {
        for (depth, frame) in frames.of(key).enumerate() {
            if depth == 0 && !frame.scope.place.is_stream(place) {
                if frame.entry.take().is_some() {
                    timer.cancel_entry();
                }
                frame.entry = self.begin_entry(timer, place);
            }
            frame.scope.place = place.clone();
        }
    }

    /// Not for a span that is yet to be entered: asking starts it, which breaks `set_parent`.
    /// No lock on the span's extensions may be held.
    fn list_for_processor(&self, id: &Id, timer: &Arc<Timer>) {
        timer.list(|| {
            let subscriber = self.subscriber.get()?.upgrade()?;
            let context = tracing_opentelemetry::get_otel_context(id, &subscriber)?;
            let span = context.span();
            let exported = span.span_context();
            span.is_recording().then(|| (exported.trace_id(), exported.span_id()))
        });
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for TimingLayer {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.subscriber.get_or_init(|| subscriber.downgrade());
        self.books.recorder.notices.deliver_to(subscriber);
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        let step = self.timer(span.parent()).and_then(|parent| parent.step());
        let timer = Arc::new(Timer::new(self.books.clone(), span.name(), step));
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        timer.update(fields);
        let mut extensions = span.extensions_mut();
        // `insert` panics on a second value, as it would with two of our layers.
        if extensions.get_mut::<Arc<Timer>>().is_none() {
            extensions.insert(timer);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        let Some(timer) = self.timer(context.span(id)) else { return };
        let mut fields = Fields::default();
        values.record(&mut fields);
        let (place, step) = (fields.place.clone(), fields.step);
        timer.update(fields);
        let key = self.key(id);
        Frames::with(|frames| {
            place.inspect(|place| self.move_frames(frames, &key, &timer, place));
            frames.of(&key).for_each(|frame| frame.scope.step = step.or(frame.scope.step));
        });
        if timer.has_exited() {
            self.list_for_processor(id, &timer);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let Some(timer) = self.timer(context.span(id)) else { return };
        let key = self.key(id);
        Frames::with(|frames| {
            let outer = frames.scope(key.layer);
            let (place, step) = timer.enter(outer.and_then(|outer| outer.step));
            let place = place.or_else(|| Some(outer?.place.clone())).unwrap_or_default();
            let is_recursion = frames.of(&key).next().is_some();
            let entry = if is_recursion { None } else { self.begin_entry(&timer, &place) };
            frames.push(Frame { key, scope: Scope { place, step }, entry });
        });
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        let Some(timer) = self.timer(context.span(id)) else { return };
        let frame = Frames::with(|frames| frames.remove(&self.key(id))).flatten();
        if let Some(entry) = frame.and_then(|frame| frame.entry) {
            self.end_entry(&timer, entry);
        }
        timer.exit();
        self.list_for_processor(id, &timer);
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let Some(timer) = self.timer(context.span(&id)) else { return };
        timer.close();
        // For a span that was never entered. It works only if our layer comes before the other.
        self.list_for_processor(&id, &timer);
    }
}
