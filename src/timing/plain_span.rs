//! The exported spans that we make ourselves: a device child, a job's step and an unfinished span's copy.
//!
//! They are built by hand, since tracers stop working once their provider starts to shut down.

use std::borrow::Cow;
use std::time::SystemTime;

use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::SpanData;

/// Returns an internal span that has no events, links or status.
pub fn plain_span(
    span_context: SpanContext,
    parent_span_id: SpanId,
    name: impl Into<Cow<'static, str>>,
    instrumentation_scope: InstrumentationScope,
    (start_time, end_time): (SystemTime, SystemTime),
    attributes: Vec<KeyValue>,
) -> SpanData {
    SpanData {
        span_context,
        parent_span_id,
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name: name.into(),
        start_time,
        end_time,
        attributes,
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: Status::Unset,
        instrumentation_scope,
    }
}
