//! Divides a batch's GPU time among the requests that it served.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Registry;
use tracing_subscriber::registry::LookupSpan;

use super::timer::Timer;
use crate::base::names::BATCH_WEIGHT;

/// Links `batch` and the `requests` that it serves to each other, and divides its GPU time among
/// them in proportion to their weights, such as their numbers of tokens.
///
/// ```
/// # use tracing_gpu::tracing::info_span;
/// # let gpu = tracing_gpu::Stream::host();
/// # let (short, long) = (info_span!("request"), info_span!("request"));
/// let batch = info_span!(parent: None, "batch", gpu.stream = gpu.id());
/// tracing_gpu::share_batch(&batch, [(&short, 12), (&long, 200)]);
/// batch.in_scope(|| { /* launch kernels */ });
/// ```
///
/// Each request gets `gpu.duration.estimated_share`, and is exported once the batch has closed and
/// been timed. A request that is in several batches gets the sum, or nothing if any of them has no
/// GPU time. A second call adds requests to the batch. If all weights are 0, the shares are equal.
///
/// Call it after any `set_parent` on these spans. A span keeps 128 links by default, so a larger
/// batch links only to its first sampled requests; each request still links to the batch.
pub fn share_batch<'a>(batch: &Span, requests: impl IntoIterator<Item = (&'a Span, u64)>) {
    let pot = timer_of(batch).map(|timer| (timer.pot(), timer));
    let batch_context = identity(batch);
    pot.as_ref().inspect(|(_, timer)| list(timer, &batch_context));
    for (request, weight) in requests {
        let request_context = identity(request);
        if let Some((pot, _)) = &pot {
            pot.add_request(weight);
            if let Some(timer) = timer_of(request) {
                timer.join(pot.clone(), weight);
                list(&timer, &request_context);
            }
        }
        link(batch, &request_context, weight);
        link(request, &batch_context, weight);
    }
}

fn timer_of(span: &Span) -> Option<Arc<Timer>> {
    span.with_subscriber(|(id, subscriber)| {
        let span = subscriber.downcast_ref::<Registry>()?.span(id)?;
        span.extensions().get::<Arc<Timer>>().cloned()
    })?
    .filter(|timer| !timer.books.origin.is_inherited())
}

/// `None` for a span that is not being recorded, to which a link would lead nowhere.
fn identity(span: &Span) -> Option<SpanContext> {
    let context = span.context();
    context.span().is_recording().then(|| context.span().span_context().clone())
}

/// The span may never be entered again, and its exit is where it would otherwise be listed.
fn list(timer: &Arc<Timer>, identity: &Option<SpanContext>) {
    timer.list(|| identity.as_ref().map(|span| (span.trace_id(), span.span_id())));
}

fn link(from: &Span, to: &Option<SpanContext>, weight: u64) {
    if let Some(to) = to {
        let weight = KeyValue::new(BATCH_WEIGHT, i64::try_from(weight).unwrap_or(i64::MAX));
        from.add_link_with_attributes(to.clone(), vec![weight]);
    }
}
