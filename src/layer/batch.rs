//! Divides a batch's GPU time among the requests that it served.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use tracing::{Dispatch, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::filter::FILTER_FIX;
use super::timed_span::TimedSpan;
use super::{TimingLayer, exported_ids};
use crate::base::names::BATCH_WEIGHT;
use crate::compat::prolong;
use crate::usage::MAX_LISTED_REQUESTS;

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
/// The share goes into its [cost](crate::ResolvedSpan::request_gpu_time), `request.gpu_time`, and it
/// lasts until its last handle is dropped.
///
/// Its trace gets a child for each run of consecutive batches, such as `decode [batches]`, and for
/// each long wait, such as `wait behind prefill`, whether or not those batches are sampled.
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
/// | A request ends before its batch is timed | Its export waits, within `pending_timeout`. Its own times do not change |
/// | Spans were made inside the batch before this call | Their later work goes to the requests' labels too, unless the batch is over 64 spans deep |
/// | A request is in several batches | The sum of its shares |
/// | Any of its batches has no GPU time | No share. If that or a span inside it has none, no whole cost |
/// | A request runs the batch inside its own GPU span | It pays only its share of that time |
/// | A request has a `gpu.stream` itself | What runs inside it on that stream is one part, under its own name |
/// | A request's span is filtered out, as tower-http's DEBUG one is | It keeps its weight and gets nothing, with one warning |
/// | More than 128 requests | The batch links to the first 128 that are sampled, and `batch.requests` counts all. Each request still links to the batch |
/// | More than `max_pending` requests are waiting | Further ones get no share, with one warning |
///
/// A batch that starts its own trace is sampled on its own, so under a ratio sampler a request may
/// have its share but no link. `sample_named("decode", 0.01)` keeps one such batch in a hundred,
/// and shares and metrics still count all. With `trace_ids`, that is for your own sampler to do.
pub fn share_batch<'a>(batch: &Span, requests: impl IntoIterator<Item = (&'a Span, u64)>) {
    let (timed_batch, batch_ids) = (TimedSpan::of(batch), context_of(batch));
    let is_batch_external =
        timed_batch.as_ref().is_some_and(|timed| exported_ids::is_external(timed, batch));
    timed_batch.iter().for_each(|timed| become_batch(timed));
    for (request, weight) in requests {
        let timed = TimedSpan::of(request);
        match (&timed_batch, &timed) {
            (None, _) => warn_of_hidden_batch(request),
            (Some(batch), request) => add_request(batch, request.as_deref(), weight),
        }
        link(batch, &context_of(request), weight);
        link(request, &batch_ids, weight);
        if timed.is_some_and(|timed| exported_ids::is_external(&timed, request)) {
            prolong(request);
            // Every release makes a link of this, though it cannot carry the weight.
            if is_batch_external && batch_ids.is_none() {
                batch.follows_from(request);
                request.follows_from(batch);
            }
        }
    }
}

fn become_batch(batch: &TimedSpan) {
    // It may never be entered, and its exit is where it would otherwise be registered.
    exported_ids::register_for_join(batch);
    batch.account().become_batch();
    let (shared, mut state) = (&batch.core.shared, batch.state());
    state.role.become_batch();
    let is_late = state.entries.ended > 0 && state.extras().batching.requests.is_none();
    state.extras().batching.requests.get_or_insert_default();
    if !shared.selection.labels.is_empty() {
        state.own_labels();
        if is_late {
            let message = "gpu.time lacks the labels of a batch's requests: call share_batch \
                           before the batch's work, and not after it";
            shared.notices().once("batches", "late", message);
        }
    }
}

/// A `request` that is no timed span keeps its weight, and gets nothing.
fn add_request(batch: &TimedSpan, request: Option<&TimedSpan>, weight: u64) {
    let shared = &batch.core.shared;
    if request.is_none() {
        let message = "requests have no share of GPU time: share_batch was given a request span that \
                       is filtered out. Make it an INFO span; tower-http's is DEBUG unless you use \
                       DefaultMakeSpan::new().level(Level::INFO)";
        shared.notices().once("set-up", "request", message);
    }
    // A request of another telemetry is one that this batch's aggregator never hears of.
    let request = request.filter(|request| Arc::ptr_eq(&request.core.shared, shared));
    let labels = request.and_then(|request| request.state().labels.clone());
    let mut state = batch.state();
    if let Some(of_batch) = &state.labels {
        of_batch.add_request(labels.map(|scope| scope.values()).unwrap_or_default(), weight);
    }
    *state.extras().batching.requests.get_or_insert_default() += 1;
    drop(state);
    let is_registered = batch.account().add_request(request.map(|request| request.id), weight);

    let Some(request) = request else { return };
    exported_ids::register_for_join(request);
    if !request.state().batching().is_in_a_batch() {
        tell_ancestors(request);
    }
    let mut state = request.state();
    state.role.join_batch();
    state.account.iter().for_each(|account| account.become_request());
    if is_registered {
        state.extras().batching.shares += 1;
    } else {
        state.extras().batching.lacks_a_share = true;
        let message = format_args!(
            "requests have no share of GPU time: unfinished batches already list \
             {MAX_LISTED_REQUESTS} of them"
        );
        shared.notices().once("batches", "listed", message);
    }
}

/// Tells the spans around a request that it has joined a batch.
fn tell_ancestors(request: &TimedSpan) {
    for ancestor in std::iter::successors(request.parent.upgrade(), |own| own.parent.upgrade()) {
        if std::mem::replace(&mut ancestor.state().extras().batching.encloses_a_member, true) {
            break;
        }
    }
}

/// The request may be hidden too, and then only the thread's subscriber leads to our layer.
fn warn_of_hidden_batch(request: &Span) {
    let warn = |subscriber: &Dispatch| {
        let TimingLayer { core: layer, .. } = subscriber.downcast_ref()?;
        let message = format_args!(
            "requests have no share of GPU time: share_batch was given a batch span that is \
             filtered out. Make it an INFO span, or give it a gpu.stream. If a filter on the whole \
             subscriber hides it, {FILTER_FIX}"
        );
        (!layer.shared.origin.is_inherited())
            .then(|| layer.shared.notices().once("set-up", "filter", message))
    };
    if request.with_subscriber(|(_, subscriber)| warn(subscriber)).is_none() {
        tracing::dispatcher::get_default(warn);
    }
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
