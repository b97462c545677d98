//! Where the aggregator leaves finished spans, without ever waiting.
//!
//! Our own export queue takes them at once. The application's span processor may be slow, hang or
//! panic, so its spans wait in a bounded queue for the delivery thread.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use opentelemetry::metrics::Meter;
use opentelemetry_sdk::error::OTelSdkError;
use opentelemetry_sdk::trace::{SpanData, SpanProcessor};

use super::outgoing::Outgoing;
use crate::base::{Deadline, Error, JobThread, Loss, Losses, LostMetric, Notices, Setting, lock};

/// This many is every entry that may be pending by default, with its child.
const MAX_SPANS: usize = 131_072;
const MAX_WEIGHT: usize = 24 << 20;
/// An empty queue keeps room for this many parcels, which is about half a megabyte.
const ROOM_KEPT: usize = 1024;

/// The export queue of `init`.
pub trait SpanQueue: Send + Sync {
    /// It never blocks.
    fn push(&self, span: Outgoing);

    /// Like `push` for a span that is ready, which it spares several copies.
    #[cfg(feature = "_otlp")]
    fn push_ready(&self, span: SpanData, source: Option<super::source::Source>);
}

pub struct Output {
    own_queue: OnceLock<Arc<dyn SpanQueue>>,
    waiting: Mutex<Waiting>,
    delivery: Arc<JobThread>,
    /// The spans that the application's processor did not get, if there is such a processor.
    lost: OnceLock<Arc<Losses>>,
    notices: Arc<Notices>,
}

#[derive(Default)]
struct Waiting {
    parcels: VecDeque<Parcel>,
    spans: usize,
    weight: usize,
}

struct Parcel {
    processor: Arc<dyn SpanProcessor>,
    span: Outgoing,
}

impl Output {
    pub fn new(notices: Arc<Notices>) -> Self {
        let (own_queue, waiting, delivery, lost) = Default::default();
        Self { own_queue, waiting, delivery, lost, notices }
    }

    #[cfg(feature = "_otlp")]
    pub fn set_queue(&self, queue: Arc<dyn SpanQueue>) {
        self.own_queue.get_or_init(|| queue);
    }

    pub fn has_queue(&self) -> bool {
        self.own_queue.get().is_some()
    }

    pub fn start_delivery(self: &Arc<Self>) -> Result<(), Error> {
        // The SDK's batch processor drops what its queue cannot take, and does not tell us. So it
        // gets to empty that queue whenever we have filled half, and the backlog stays here.
        let size = Setting::value_of("OTEL_BSP_MAX_QUEUE_SIZE");
        let flush_every = size.and_then(|size| size.parse().ok()).unwrap_or(2048) / 2;
        let (own, mut unflushed) = (self.clone(), 0);
        self.lost.get_or_init(Arc::default);
        self.delivery.start("tgpu-delivery", move || {
            // Only those that are there now, so that a flush ends although more keep coming.
            let count = lock(&own.waiting).parcels.len();
            for Parcel { processor, span } in std::iter::from_fn(|| own.next()).take(count) {
                let mut spans = Vec::new();
                span.finish(|span, _| spans.push(span));
                unflushed += spans.len();
                own.deliver(&*processor, spans);
                if unflushed >= flush_every {
                    unflushed = 0;
                    own.await_room_in(&*processor);
                }
            }
            (!lock(&own.waiting).parcels.is_empty()).then_some(Duration::ZERO)
        })
    }

    pub fn register_metrics(&self, meter: &Meter) {
        if let Some(lost) = self.lost.get() {
            lost.register(meter, LostMetric::Spans);
        }
    }

    /// With no processor to send it `to`, the span goes to our own queue.
    pub fn send(&self, span: Outgoing, to: Option<Arc<dyn SpanProcessor>>) {
        let Some(processor) = to else {
            return self.own_queue.get().map_or((), |queue| queue.push(span));
        };
        let (count, weight, mut waiting) = (span.count(), span.weight(), lock(&self.waiting));
        if waiting.spans + count > MAX_SPANS || waiting.weight + weight > MAX_WEIGHT {
            return self.shed(Loss::QueueFull, count);
        }
        (waiting.spans, waiting.weight) = (waiting.spans + count, waiting.weight + weight);
        waiting.parcels.push_back(Parcel { processor, span });
        if waiting.parcels.len() == 1 {
            self.delivery.wake();
        }
    }

    /// A flush that has waited in vain for the exporter has left the processor's queue as it was.
    fn await_room_in(&self, processor: &dyn SpanProcessor) {
        let has_timed_out = || {
            let (began, result) = (Instant::now(), self.call(|| processor.force_flush()));
            matches!(result, Some(Err(OTelSdkError::Timeout(_)))) && began.elapsed().as_secs() > 0
        };
        while has_timed_out() && lock(&self.waiting).spans > 0 {}
    }

    fn next(&self) -> Option<Parcel> {
        let mut waiting = lock(&self.waiting);
        let parcel = waiting.parcels.pop_front()?;
        waiting.spans -= parcel.span.count();
        waiting.weight -= parcel.span.weight();
        if waiting.parcels.is_empty() {
            // The room that a stalled processor made us take would otherwise be ours for good.
            waiting.parcels.shrink_to(ROOM_KEPT);
        }
        Some(parcel)
    }

    /// Gives `spans` to the processor on this thread. If it panics at one, the rest are lost too.
    pub fn deliver(
        &self,
        processor: &dyn SpanProcessor,
        spans: impl IntoIterator<Item = SpanData>,
    ) {
        let mut spans = spans.into_iter();
        if spans.any(|span| self.call(|| processor.on_end(span)).is_none()) {
            self.count_lost(Loss::Rejected, 1 + spans.count());
        }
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

    fn count_lost(&self, loss: Loss, spans: usize) {
        if let Some(lost) = self.lost.get() {
            lost.add(loss, spans as u64);
        }
    }

    fn shed(&self, loss: Loss, spans: usize) {
        self.count_lost(loss, spans);
        let message = "spans are timed but not exported: the application's span processor or its \
                       exporter is not keeping up; sample fewer, or raise \
                       OTEL_BSP_MAX_EXPORT_BATCH_SIZE and OTEL_BSP_MAX_QUEUE_SIZE";
        self.notices.once("traces", "delivery", message);
    }

    /// Waits until the processor has been given every span so far.
    pub fn flush(&self, deadline: Deadline) -> bool {
        self.delivery.run_once_more(deadline)
    }

    /// Counts whatever is still waiting as lost.
    pub fn discard(&self) {
        let left = std::mem::take(&mut *lock(&self.waiting));
        if left.spans > 0 {
            self.shed(Loss::Shutdown, left.spans);
        }
    }

    pub fn stop(&self, deadline: Deadline) {
        self.delivery.stop(deadline);
        self.discard();
    }

    /// How many spans the processor did not get, in all.
    pub fn lost(&self) -> u64 {
        self.lost.get().map_or(0, |lost| lost.total())
    }
}
