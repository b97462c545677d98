//! Exports the spans that are still open at shutdown, which would otherwise never be seen.
//!
//! Each span is handled under its shard's lock. That keeps its own thread from closing it meanwhile,
//! after which asking OpenTelemetry about it would panic.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use opentelemetry::trace::{SpanId, TraceContextExt};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::SpanData;
use tracing::Dispatch;
use tracing::dispatcher::WeakDispatch;
use tracing::span::Id;
use tracing_opentelemetry::get_otel_context;
use tracing_subscriber::Registry;
use tracing_subscriber::registry::LookupSpan;

use super::hand_over;
use super::open_spans::OpenSpans;
use super::plain_span::plain_span;
use crate::base::names::{SCOPE, TIMER_UNFINISHED};

/// Shutdown waits no longer for this, since a span's own thread may be stuck with one of its locks.
pub const UNFINISHED_WITHIN: Duration = Duration::from_secs(1);

/// One layer's open spans, and its subscriber.
#[derive(Clone)]
pub struct LayerSpans {
    pub spans: Arc<OpenSpans>,
    pub subscriber: Arc<OnceLock<WeakDispatch>>,
}

impl LayerSpans {
    /// Ends the exported form of each open span now. This is for `init`, whose export is about to
    /// stop for good. Their real close will then send nothing.
    pub fn end_all(&self) {
        let Some(subscriber) = self.subscriber.get().and_then(WeakDispatch::upgrade) else {
            return;
        };
        self.spans.for_each_timer(|id, state| {
            let Some(context) = get_otel_context(id, &subscriber) else { return };
            context.span().set_attribute(KeyValue::new(TIMER_UNFINISHED, true));
            hand_over::leave_unawaited(state.unfinished_annotations());
            context.span().end();
            // A span that was not sampled has left it there.
            drop(hand_over::take());
        });
    }

    /// Makes a span for each open one that has been entered, without its fields and events. This is
    /// for the application's provider, which ends no span once it has begun to shut down. Ending them
    /// earlier, at our own shutdown, would cut short those that were going to close in time.
    pub fn copies(&self) -> Vec<SpanData> {
        let Some(subscriber) = self.subscriber.get().and_then(WeakDispatch::upgrade) else {
            return Vec::new();
        };
        let (mut copies, now) = (Vec::new(), SystemTime::now());
        self.spans.for_each_timer(|id, state| {
            let context = state.was_entered.then(|| get_otel_context(id, &subscriber)).flatten();
            let Some(context) = context.filter(|context| context.span().is_recording()) else {
                return;
            };
            let mut copy = plain_span(
                context.span().span_context().clone(),
                parent_of(id, &subscriber).unwrap_or(SpanId::INVALID),
                state.row.name.to_string(),
                InstrumentationScope::builder(SCOPE).build(),
                (now.checked_sub(state.created.elapsed()).unwrap_or(now), now),
                vec![KeyValue::new(TIMER_UNFINISHED, true)],
            );
            state.unfinished_annotations().write_alone(&mut copy);
            copies.push(copy);
        });
        copies
    }
}

/// The nearest ancestor that is exported. A span keeps its ancestors open.
fn parent_of(id: &Id, subscriber: &Dispatch) -> Option<SpanId> {
    let ancestors = subscriber.downcast_ref::<Registry>()?.span(id)?.scope().skip(1);
    let mut contexts =
        ancestors.filter_map(|ancestor| get_otel_context(&ancestor.id(), subscriber));
    Some(contexts.next()?.span().span_context().span_id())
}
