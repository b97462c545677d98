//! Divides a batch's GPU time among the requests that it served.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use tracing::span::Id;
use tracing::{Dispatch, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::hand_over::HandOver;
use super::inbox::Inbox;
use super::labels::LabelScope;
use super::layer::TimingLayer;
use super::message::MAX_LISTED_REQUESTS;
use super::span_stack::SpanStack;
use super::span_state::SpanState;
use super::their_span;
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
/// A request also gets `request.gpu_time`, which adds the GPU spans inside it, and it lasts until
/// its last handle is dropped.
///
/// Call it before the batch's work, so that `gpu.time` goes to the requests'
/// [labels](crate::Builder::label), and after any `set_parent` on these spans. A span keeps 128
/// links by default, so a larger batch links only to its first sampled requests; each request still
/// links to the batch.
///
/// Only the batch has a `gpu.duration`, so nothing is counted twice. Each `request.gpu_time.NAME`
/// is the part of one batch's or outermost GPU span's name, such as `prefill` and `decode`.
///
/// | Case | Outcome |
/// |---|---|
/// | A request ends before its batch is timed | Its export waits, for `pending_timeout` at most. Its own times do not change |
/// | Spans were made inside the batch before this call | Their later work goes to the requests' labels too, unless the batch is over 64 spans deep |
/// | A request is in several batches | The sum of its shares |
/// | Any of its batches has no GPU time | No share. If that or a span inside it has none, no whole cost |
/// | A request has a `gpu.stream` itself | What runs inside it on that stream is one part, under its own name |
/// | A request's span is filtered out, as tower-http's DEBUG one is | It keeps its weight and gets nothing, with one warning |
/// | More than 128 requests | The batch links to the first 128 that are sampled, and `batch.requests` counts all. Each request still links to the batch |
/// | More than `max_pending` requests are waiting | Further ones get no share, with one warning |
///
/// A batch that starts its own trace is sampled on its own, so under a ratio sampler a request may
/// have its share but no link. `sample_named("decode", 0.01)` keeps one such batch in a hundred,
/// and shares and metrics still count all. With `trace_ids`, that is for your own sampler to do.
pub fn share_batch<'a>(batch: &Span, requests: impl IntoIterator<Item = (&'a Span, u64)>) {
    let (batch_context, is_batch_theirs) = (context_of(batch), is_sampled_by_them(batch));
    let (inbox, labels) = become_batch(batch).unzip();
    for (request, weight) in requests {
        let request_context = context_of(request);
        // A request of another telemetry is one that this batch's aggregator never hears of.
        let own = with_timer(request, |layer, state| {
            (Some(Arc::as_ptr(&layer.inbox)) == inbox).then(|| (state.id(), state.labels.clone()))
        });
        match (inbox, &own) {
            (None, _) => warn_of_hidden("batch", request),
            (_, None) => warn_of_hidden("request", batch),
            _ => {}
        }
        let (id, request_labels) = own.flatten().unzip();
        if let Some(Some(labels)) = &labels {
            let values = request_labels.flatten().map(|scope| scope.values());
            labels.add_request(values.unwrap_or_default(), weight);
        }
        let add = |_: &_, state: &mut SpanState| Some(state.requests.as_mut()?.add(id, weight));
        if let (Some(is_listed), Some(_)) = (with_timer(batch, add).flatten(), id) {
            become_request(request, is_listed, request_context.as_ref());
        }
        link(batch, &request_context, weight);
        link(request, &batch_context, weight);
        if is_sampled_by_them(request) {
            their_span::prolong(request);
            // Every release makes a link of this, though it cannot carry the weight.
            if is_batch_theirs && batch_context.is_none() {
                batch.follows_from(request);
                request.follows_from(batch);
            }
        }
    }
    with_timer(batch, |_, state| state.list(batch_context.as_ref()));
}

/// Returns which telemetry has the batch and, if there are labels, the batch's own.
fn become_batch(batch: &Span) -> Option<(*const Inbox, Option<Arc<LabelScope>>)> {
    let (key, inbox, labels) = with_timer(batch, |layer, state| {
        let has_labels = !layer.recorder.labels.is_empty();
        if has_labels && state.requests.is_none() && state.has_ended_an_entry() {
            let message = "gpu.time lacks the labels of a batch's requests: call share_batch \
                           before the batch's work, and not after it";
            layer.recorder.notices.once("batches", "late", message);
        }
        state.requests.get_or_insert_default();
        state.id();
        let labels = has_labels.then(|| state.own_labels().clone());
        (batch.id().map(|id| layer.key(&id)), Arc::as_ptr(&layer.inbox), labels)
    })?;
    // This thread may be inside the batch already.
    SpanStack::with(|stack| {
        stack.frames_of(&key?).for_each(|frame| frame.labels = labels.clone());
        Some(())
    });
    Some((inbox, labels))
}

fn become_request(request: &Span, is_listed: bool, exported: Option<&SpanContext>) {
    with_timer(request, |layer, state| {
        state.annotations.is_request = true;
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
        state.list(exported);
    });
}

/// Both spans may be hidden, and then only the thread's subscriber leads to our layer.
fn warn_of_hidden(role: &'static str, other: &Span) {
    let warn = |subscriber: &Dispatch| {
        let message = format_args!(
            "requests have no share of GPU time: share_batch was given a {role} span that is \
             filtered out. Make it an INFO span; tower-http's is DEBUG unless you use \
             DefaultMakeSpan::new().level(Level::INFO)"
        );
        layer_of(subscriber).map(|layer| layer.recorder.notices.once("set-up", role, message))
    };
    if other.with_subscriber(|(_, subscriber)| warn(subscriber)).is_none() {
        tracing::dispatcher::get_default(warn);
    }
}

fn layer_of(subscriber: &Dispatch) -> Option<&TimingLayer> {
    subscriber.downcast_ref::<TimingLayer>().filter(|layer| !layer.is_inherited())
}

fn with_timer<T>(span: &Span, access: impl FnOnce(&TimingLayer, &mut SpanState) -> T) -> Option<T> {
    span.with_subscriber(|(id, subscriber)| {
        let layer = layer_of(subscriber)?;
        layer.spans.with_timer(id, |state| access(layer, state))
    })?
}

/// Whether the application exports the span by itself. Its closure is asked only once.
fn is_sampled_by_them(span: &Span) -> bool {
    let ask = |(id, subscriber): (&Id, &Dispatch)| {
        let layer =
            layer_of(subscriber).filter(|own| matches!(own.hand_over, HandOver::Theirs(_)))?;
        let known = layer.spans.with_timer(id, |state| state.identity.is_sampled())?;
        known.or_else(|| layer.ask_for_ids(id, span))
    };
    span.with_subscriber(ask).flatten() == Some(true)
}

/// Returns `None` for a span that is not being recorded, to which a link would lead nowhere.
fn context_of(span: &Span) -> Option<SpanContext> {
    let context = span.context();
    context.span().is_recording().then(|| context.span().span_context().clone())
}

fn link(from: &Span, to: &Option<SpanContext>, weight: u64) {
    if let Some(to) = to {
        let weight = KeyValue::new(BATCH_WEIGHT, i64::try_from(weight).unwrap_or(i64::MAX));
        from.add_link_with_attributes(to.clone(), vec![weight]);
    }
}
