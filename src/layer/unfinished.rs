//! Bills and exports the spans that are still open at shutdown, which would otherwise never be seen.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use opentelemetry::trace::{SpanId, TraceContextExt};
use opentelemetry::{Context, InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::SpanData;
use tracing::Dispatch;
use tracing::span::Id;
use tracing_opentelemetry::get_otel_context;

use super::close::describe;
use super::core::ExportMode;
use super::exported_ids;
use super::timed_span::{OpenSpans, TimedSpan, span_in};
use crate::aggregator::{Aggregator, exported_id};
use crate::base::names::{SCOPE, TIMER_UNFINISHED};
use crate::base::{Deadline, UniqueId, Untimed, finish_by};
use crate::export::spans::{
    Annotations, Corrections, Outgoing, PendingExport, SpanSink, plain_span,
};
use crate::records::GpuTime;

/// Shutdown waits no longer for this, since a span's own thread may be stuck with one of its locks.
const WITHIN: Duration = Duration::from_secs(1);

struct OpenSpan {
    timed: Arc<TimedSpan>,
    context: Context,
    parent: SpanId,
    annotations: Annotations,
    corrections: Corrections,
}

/// Closes the aggregator, and gives each request that is still open what it has cost so far.
pub fn close_aggregator(aggregator: &Aggregator, spans: &OpenSpans, deadline: Deadline) {
    let mut open = Vec::new();
    let describe = |timed: &Arc<TimedSpan>| {
        let state = timed.state();
        let has_cost = state.account.is_some() || state.batching().is_in_a_batch();
        let mut span =
            (has_cost && !state.has_closed).then(|| describe(timed, &state, Instant::now()))?;
        span.record.is_unfinished = true;
        span.record.gpu.or_untimed(Some(Untimed::Timeout));
        Some(span)
    };
    let mut costs = aggregator.close(deadline, || {
        open = spans.all();
        open.iter().filter_map(describe).collect()
    });
    for timed in open {
        if let Some(cost) = costs.remove(&timed.id) {
            timed.state().extras().cost_at_shutdown = Some(cost);
        }
    }
}

/// Ends the exported form of each open span now. This is for our own pipeline, which is about to stop
/// for good. Their real close will then send nothing.
pub fn end_open_spans(spans: &OpenSpans, deadline: Deadline) {
    let all = exported_among(spans);
    if all.is_empty() {
        return;
    }
    finish_by(deadline.within(WITHIN), move || {
        for open in all.into_iter().filter_map(OpenSpan::of) {
            let shared = &open.timed.core.shared;
            let span = open.context.span();
            span.set_attribute(KeyValue::new(TIMER_UNFINISHED, true));
            span.end();
            if let Some((data, to)) = shared.span_join.take_ended(exported_id(span.span_context()))
            {
                let (outgoing, to) = open.annotate(data, to);
                shared.aggregator.outputs.delivery.send_on_this_thread(outgoing, &to);
            }
        }
    });
}

/// Makes a span for each open one that has been entered, without its fields and events. This is for
/// the application's provider, which ends no span once it has begun to shut down. Ending them
/// earlier, at our own shutdown, would cut short those that were going to close in time.
///
/// Only the layers that were made after `layers_since` count.
pub fn copy_open_spans(
    spans: Arc<OpenSpans>,
    layers_since: UniqueId,
    to: SpanSink,
    deadline: Deadline,
) -> Vec<Outgoing> {
    let copy = move |open: OpenSpan| {
        let (ids, join) =
            (open.context.span().span_context().clone(), &open.timed.core.shared.span_join);
        // The application may have ended it by hand.
        let ended = join.take_ended(exported_id(&ids)).map(|(data, _)| data);
        let data = ended.or_else(|| {
            let (state, now) = (open.timed.state(), SystemTime::now());
            let times = (now.checked_sub(state.created.elapsed()).unwrap_or(now), now);
            let (name, scope) =
                (state.row.name.to_string(), InstrumentationScope::builder(SCOPE).build());
            let attributes = vec![KeyValue::new(TIMER_UNFINISHED, true)];
            let is_recording = open.context.span().is_recording();
            is_recording.then(|| plain_span(ids, open.parent, name, scope, times, attributes))
        })?;
        Some(open.annotate(data, to.clone()).0)
    };
    let copy_all = move || {
        let all = exported_among(&spans).into_iter().filter(|timed| timed.core.id > layers_since);
        let entered = all.filter(|timed| timed.state().was_entered);
        entered.filter_map(OpenSpan::of).filter_map(copy).collect()
    };
    finish_by(deadline.within(WITHIN), copy_all).unwrap_or_default()
}

impl OpenSpan {
    /// Returns `None` if the span has closed meanwhile, or is not exported.
    fn of(timed: Arc<TimedSpan>) -> Option<Self> {
        let (id, subscriber) = (&timed.span, timed.core.subscriber()?);
        timed.while_open(|| {
            exported_ids::register_for_join(&timed);
            let context = get_otel_context(id, &subscriber)?;
            let fields = timed.core.keeps_fields.then(|| timed.state().fields.clone());
            let corrections = timed.state().corrections(fields);
            let annotations = timed.state().annotations();
            let parent = exported_parent(id, &subscriber).unwrap_or(SpanId::INVALID);
            Some(Self { timed: timed.clone(), context, parent, annotations, corrections })
        })
    }

    fn annotate(&self, mut data: SpanData, to: SpanSink) -> (Outgoing, SpanSink) {
        self.corrections.apply_to(&mut data);
        let mut state = self.timed.state();
        let reason = state.entries.untimed().unwrap_or(Untimed::Timeout);
        let cost = state.extras().cost_at_shutdown.take();
        drop(state);
        PendingExport::of_span(data, self.annotations.clone(), to)
            .finish(&GpuTime::untimed(Some(reason)), cost.as_ref())
    }
}

fn exported_among(spans: &OpenSpans) -> Vec<Arc<TimedSpan>> {
    let mut all = spans.all();
    all.retain(|timed| matches!(timed.core.export(), ExportMode::Joined));
    all
}

/// The nearest ancestor that is exported. A span keeps its ancestors open.
fn exported_parent(id: &Id, subscriber: &Dispatch) -> Option<SpanId> {
    let mut ancestors = span_in(subscriber, id)?.scope().skip(1);
    let context = ancestors.find_map(|ancestor| get_otel_context(&ancestor.id(), subscriber))?;
    Some(context.span().span_context().span_id())
}
