//! Our span processor. It gives each ended span to `aggregator/join.rs` in place of exporting it, so
//! that the span can wait in `aggregator/spans.rs` until its GPU time is known.
//!
//! The alternatives fail: attributes set after a span's end are ignored, and keeping the `tracing`
//! span open stretches it and all its ancestors.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use opentelemetry::Context;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{Span, SpanData, SpanProcessor};

use super::core::Shared;
use super::timed_span::OpenSpans;
use super::unfinished::copy_open_spans;
use crate::base::{Deadline, UniqueId, lock};
use crate::export::spans::{Outgoing, SpanSink, root_of};

/// `force_flush` has no timeout of its own; this is the batch processor's.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// What the processors of one telemetry share.
pub struct Processors {
    shared: Arc<Shared>,
    adds_step_roots: bool,
    /// These go to the application's processor when that shuts down.
    open_spans: Arc<OpenSpans>,
    /// The open spans of the layers that are older than this id have gone already.
    delivered_until: Mutex<UniqueId>,
    wrapped: Mutex<Vec<Weak<dyn SpanProcessor>>>,
}

impl Processors {
    pub fn new(
        shared: Arc<Shared>,
        open_spans: Arc<OpenSpans>,
        adds_step_roots: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared,
            adds_step_roots,
            open_spans,
            delivered_until: Mutex::new(UniqueId::next()),
            wrapped: Mutex::default(),
        })
    }

    pub fn sending_to(self: &Arc<Self>, to: SpanSink) -> Processor {
        Processor { all: self.clone(), to }
    }

    /// This is for a process that ends without shutting its own provider down. It may hang. With
    /// `ends_by`, the application's processors also get the spans that are open.
    pub fn flush_wrapped(&self, ends_by: Option<Deadline>) {
        let processors = lock(&self.wrapped).clone();
        for processor in processors.iter().filter_map(Weak::upgrade) {
            if let Some(deadline) = ends_by {
                self.deliver_open_spans(&SpanSink::Processor(processor.clone()), deadline);
            }
            self.shared.aggregator.outputs.delivery.call(|| processor.force_flush());
        }
    }

    /// Each layer's are delivered only once.
    fn deliver_open_spans(&self, to: &SpanSink, deadline: Deadline) {
        let since = std::mem::replace(&mut *lock(&self.delivered_until), UniqueId::next());
        for span in copy_open_spans(self.open_spans.clone(), since, to.clone(), deadline) {
            self.shared.aggregator.outputs.delivery.send_on_this_thread(span, to);
        }
    }
}

pub struct Processor {
    all: Arc<Processors>,
    to: SpanSink,
}

impl Processor {
    /// The application's processor. Our own pipeline flushes and closes its queue by itself.
    fn wrapped(&self) -> Option<&Arc<dyn SpanProcessor>> {
        if let SpanSink::Processor(inner) = &self.to { Some(inner) } else { None }
    }
}

impl SpanProcessor for Processor {
    fn on_start(&self, span: &mut Span, context: &Context) {
        if let Some(inner) = self.wrapped() {
            self.all.shared.aggregator.outputs.delivery.call(|| inner.on_start(span, context));
        }
    }

    fn on_end(&self, span: SpanData) {
        let shared = &self.all.shared;
        if shared.origin.is_inherited() {
            return self.wrapped().map_or((), |inner| inner.on_end(span));
        }
        if self.all.adds_step_roots
            && let Some(root) = root_of(&span)
        {
            shared.aggregator.outputs.delivery.send_on_this_thread(Outgoing::of(root), &self.to);
        }
        shared.span_join.add_ended(span, self.to.clone());
    }

    fn force_flush(&self) -> OTelSdkResult {
        let (Shared { aggregator, origin, .. }, deadline) =
            (&*self.all.shared, Deadline::after(FLUSH_TIMEOUT));
        let is_done = origin.is_inherited()
            || aggregator.settle(deadline) & aggregator.outputs.delivery.flush(deadline);
        self.wrapped().map_or(Ok(()), |inner| inner.force_flush())?;
        if is_done { Ok(()) } else { Err(OTelSdkError::Timeout(FLUSH_TIMEOUT)) }
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        let Some(inner) = self.wrapped() else { return Ok(()) };
        let (Shared { aggregator, origin, .. }, deadline) =
            (&*self.all.shared, Deadline::after(timeout));
        if !origin.is_inherited() {
            aggregator.give_up_by(deadline);
            self.all.deliver_open_spans(&self.to, deadline);
            aggregator.outputs.delivery.flush(deadline.leaving(Duration::from_secs(1)));
            aggregator.outputs.delivery.discard();
        }
        inner.shutdown_with_timeout(deadline.remaining())
    }

    fn set_resource(&mut self, resource: &Resource) {
        // A provider calls this as it is built, before any span can share the processor.
        if let SpanSink::Processor(shared) = &mut self.to
            && let Some(inner) = Arc::get_mut(shared)
        {
            inner.set_resource(resource);
            lock(&self.all.wrapped).push(Arc::downgrade(shared));
        }
    }
}

impl fmt::Debug for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Processor").field(&self.wrapped()).finish()
    }
}
