//! Brings the two halves of an exported span together, by its exported id.
//!
//! `layer/close.rs` sees the `tracing` span close, and `layer/processor.rs` gets the OpenTelemetry
//! span that ends with it. Either may come first, since the application may order the layers. The
//! first half waits here, normally for a microsecond, and the second takes both on.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use opentelemetry::trace::{SpanContext, SpanId, TraceId};
use opentelemetry_sdk::trace::SpanData;

use super::Aggregator;
use super::inbox::ClosedSpan;
use crate::base::lock;
use crate::export::spans::{Annotations, Corrections, Outgoing, PendingExport, SpanSink};

pub type ExportedId = (TraceId, SpanId);

pub fn exported_id(span: &SpanContext) -> ExportedId {
    (span.trace_id(), span.span_id())
}

pub struct SpanJoin {
    /// Each registered span, with the half that has come.
    registered: Mutex<HashMap<ExportedId, Option<Half>>>,
    has_processor: AtomicBool,
    aggregator: Arc<Aggregator>,
}

enum Half {
    Closed(Box<ClosedSpan>, Annotations, Corrections),
    Ended(SpanData, SpanSink),
}

impl SpanJoin {
    pub fn new(aggregator: Arc<Aggregator>) -> Self {
        Self { registered: Mutex::default(), has_processor: AtomicBool::new(false), aggregator }
    }

    /// Says that the layer will have a half for this span. Returns false if that is known already,
    /// as when a subscriber has our layer twice.
    pub fn register(&self, id: ExportedId) -> bool {
        let mut registered = lock(&self.registered);
        !registered.contains_key(&id) && registered.insert(id, None).is_none()
    }

    /// Takes the layer's half.
    pub fn add_closed(
        &self,
        id: ExportedId,
        span: Box<ClosedSpan>,
        annotations: Annotations,
        corrections: Corrections,
    ) {
        self.add(id, Half::Closed(span, annotations, corrections));
    }

    /// Takes the processor's half.
    pub fn add_ended(&self, span: SpanData, to: SpanSink) {
        self.has_processor.store(true, Ordering::Relaxed);
        self.add(exported_id(&span.span_context), Half::Ended(span, to));
    }

    fn add(&self, id: ExportedId, half: Half) {
        let mut registered = lock(&self.registered);
        if let Some(place @ None) = registered.get_mut(&id) {
            *place = Some(half);
            return;
        }
        let first = registered.remove(&id).flatten();
        drop(registered);
        match (first, half) {
            (Some(Half::Closed(mut span, annotations, corrections)), Half::Ended(mut data, to))
            | (Some(Half::Ended(mut data, to)), Half::Closed(mut span, annotations, corrections)) =>
            {
                corrections.apply_to(&mut data);
                span.export = Some(PendingExport::of_span(data, annotations, to));
                self.aggregator.add_closed(span);
            }
            (first, second) => {
                first.into_iter().chain([second]).for_each(|half| self.pass_on(half))
            }
        }
    }

    /// Passes on a half that has no other: a span that is no timer, or one that is not exported.
    fn pass_on(&self, half: Half) {
        match half {
            Half::Closed(span, ..) => self.aggregator.add_closed(span),
            Half::Ended(data, to) => {
                self.aggregator.outputs.delivery.send_on_this_thread(Outgoing::of(data), &to)
            }
        }
    }

    /// Stops waiting for the span, which every layer has seen close.
    pub fn unregister(&self, id: ExportedId) {
        let Some(half) = lock(&self.registered).remove(&id).flatten() else { return };
        let has_gpu_time = matches!(&half, Half::Closed(span, ..) if span.has_to_wait());
        if has_gpu_time && !self.has_processor.load(Ordering::Relaxed) {
            let message = "spans are being exported without their GPU time: wrap the tracer \
                           provider's span processor in Parts::span_processor";
            self.aggregator.outputs.notices.once("set-up", "processor", message);
        }
        self.pass_on(half);
    }

    /// Takes the processor's half of a span that has ended although it is still open.
    pub fn take_ended(&self, id: ExportedId) -> Option<(SpanData, SpanSink)> {
        let mut registered = lock(&self.registered);
        let half = registered.get_mut(&id)?.take_if(|half| matches!(half, Half::Ended(..)))?;
        registered.remove(&id);
        if let Half::Ended(data, to) = half { Some((data, to)) } else { None }
    }
}
