//! Takes finished spans to our export queue, or to the application's span processor.
//!
//! Our own queue never blocks. The application's processor may be slow, hang or panic, so the
//! aggregator leaves its spans in a bounded queue for the delivery thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry_sdk::error::OTelSdkError;
use opentelemetry_sdk::trace::SpanProcessor;

use super::outgoing::Outgoing;
use crate::base::{Deadline, Error, Loss, Losses, Notices, Queue, Setting, Weigh};

/// This many is every entry that may be pending by default, with its child.
const MAX_SPANS: usize = 131_072;
const MAX_WEIGHT: usize = 24 << 20;

/// The queue of our own pipeline, in `pipeline/spans.rs`. `pipeline/sending.rs` empties it.
pub trait SpanQueue: Send + Sync {
    /// It never blocks.
    fn push(&self, span: Outgoing);
}

#[derive(Clone)]
pub enum SpanSink {
    Queue(Arc<dyn SpanQueue>),
    Processor(Arc<dyn SpanProcessor>),
}

pub struct Delivery {
    queue: Queue<Addressed>,
    notices: Arc<Notices>,
}

struct Addressed(Outgoing, Arc<dyn SpanProcessor>);

impl Weigh for Addressed {
    fn count(&self) -> usize {
        self.0.count()
    }

    fn weight(&self) -> usize {
        self.0.weight()
    }
}

impl Delivery {
    pub fn new(notices: Arc<Notices>) -> Self {
        Self { queue: Queue::new(MAX_SPANS, MAX_WEIGHT, 1), notices }
    }

    /// Only an application that has a span processor of its own needs the thread.
    pub fn start(self: &Arc<Self>) -> Result<(), Error> {
        // The SDK's batch processor drops what its queue cannot take, and does not tell us. So it
        // gets to empty that queue whenever we have filled half, and the backlog stays here.
        let size = Setting::value_of("OTEL_BSP_MAX_QUEUE_SIZE");
        let flush_every = size.and_then(|size| size.parse().ok()).unwrap_or(2048) / 2;
        let (own, mut unflushed) = (self.clone(), 0);
        self.queue.start("tgpu-delivery", move || {
            for Addressed(spans, processor) in own.queue.take_one_by_one() {
                unflushed += spans.count();
                own.give(spans, &*processor);
                if unflushed >= flush_every {
                    unflushed = 0;
                    own.await_room_in(&*processor);
                }
            }
            (own.queue.count() > 0).then_some(Duration::ZERO)
        })
    }

    /// This is for a span's own thread, which calls the application's processor as it would without us.
    pub fn send_on_this_thread(&self, spans: Outgoing, to: &SpanSink) {
        match to {
            SpanSink::Queue(queue) => queue.push(spans),
            SpanSink::Processor(processor) => self.give(spans, &**processor),
        }
    }

    /// This is for the aggregator, which must not call the application's processor.
    pub fn send_without_blocking(&self, spans: Outgoing, to: SpanSink) {
        match to {
            SpanSink::Queue(queue) => queue.push(spans),
            SpanSink::Processor(processor) => {
                if !self.queue.push(Addressed(spans, processor)) {
                    self.warn_of_loss();
                }
            }
        }
    }

    /// If the processor panics at a span, that span's child is lost too.
    fn give(&self, spans: Outgoing, processor: &dyn SpanProcessor) {
        let mut spans = spans.into_spans();
        if spans.any(|span| self.call(|| processor.on_end(span)).is_none()) {
            self.lost().add(Loss::Rejected, 1 + spans.count() as u64);
        }
    }

    /// A flush that has waited in vain for the exporter has left the processor's queue as it was.
    fn await_room_in(&self, processor: &dyn SpanProcessor) {
        let has_timed_out = || {
            let (began, result) = (Instant::now(), self.call(|| processor.force_flush()));
            matches!(result, Some(Err(OTelSdkError::Timeout(_)))) && began.elapsed().as_secs() > 0
        };
        while has_timed_out() && self.queue.count() > 0 {}
    }

    /// Calls the application's processor. If that panics, it costs the result and one warning.
    pub fn call<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(call)).ok();
        if result.is_none() {
            let message = "the application's span processor panicked; it is still being called";
            self.notices.once("panic", "span processor", message);
        }
        result
    }

    fn warn_of_loss(&self) {
        let message = "spans are timed but not exported: the application's span processor or its \
                       exporter is not keeping up; sample fewer, or raise \
                       OTEL_BSP_MAX_EXPORT_BATCH_SIZE and OTEL_BSP_MAX_QUEUE_SIZE";
        self.notices.once("traces", "delivery", message);
    }

    /// Waits until the processor has been given every span so far.
    pub fn flush(&self, deadline: Deadline) -> bool {
        self.queue.flush(deadline)
    }

    /// Counts whatever is still waiting as lost.
    pub fn discard(&self) {
        if self.queue.discard() {
            self.warn_of_loss();
        }
    }

    pub fn stop(&self, deadline: Deadline) {
        self.queue.stop(deadline);
        self.discard();
    }

    /// The spans that the application's processor did not get.
    pub fn lost(&self) -> &Arc<Losses> {
        self.queue.lost()
    }
}
