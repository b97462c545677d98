//! Divides a batch's GPU time among the requests that it served.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::layer::TimingLayer;
use super::message::MAX_LISTED_REQUESTS;
use super::span_state::SpanState;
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
    let batch_context = identity(batch);
    let layer = with_timer(batch, |layer, state| {
        state.requests.get_or_insert_default();
        state.id();
        Arc::as_ptr(&layer.inbox)
    });
    for (request, weight) in requests {
        let request_context = identity(request);
        // A request of another telemetry is one that this batch's aggregator never hears of.
        let id = with_timer(request, |own, state| {
            (Some(Arc::as_ptr(&own.inbox)) == layer).then(|| state.id())
        });
        let add =
            |_: &_, state: &mut SpanState| Some(state.requests.as_mut()?.add(id.flatten(), weight));
        let is_listed = with_timer(batch, add).flatten();
        if let (Some(Some(_)), Some(is_listed)) = (id, is_listed) {
            with_timer(request, |layer, state| {
                state.shares += u64::from(is_listed);
                if !is_listed {
                    state.lacks_a_share = true;
                    let message = format_args!(
                        "requests have no share of GPU time: unfinished batches already list \
                         {MAX_LISTED_REQUESTS} of them"
                    );
                    layer.recorder.notices.once("batches", "listed", message);
                }
                // The span may never be entered again, and its exit is where it would be listed.
                state.list(request_context.as_ref());
            });
        }
        link(batch, &request_context, weight);
        link(request, &batch_context, weight);
    }
    with_timer(batch, |_, state| state.list(batch_context.as_ref()));
}

fn with_timer<T>(span: &Span, access: impl FnOnce(&TimingLayer, &mut SpanState) -> T) -> Option<T> {
    span.with_subscriber(|(id, subscriber)| {
        let layer =
            subscriber.downcast_ref::<TimingLayer>().filter(|layer| !layer.is_inherited())?;
        layer.spans.with_timer(id, |state| access(layer, state))
    })?
}

/// Returns `None` for a span that is not being recorded, to which a link would lead nowhere.
fn identity(span: &Span) -> Option<SpanContext> {
    let context = span.context();
    context.span().is_recording().then(|| context.span().span_context().clone())
}

fn link(from: &Span, to: &Option<SpanContext>, weight: u64) {
    if let Some(to) = to {
        let weight = KeyValue::new(BATCH_WEIGHT, i64::try_from(weight).unwrap_or(i64::MAX));
        from.add_link_with_attributes(to.clone(), vec![weight]);
    }
}
