//! Spans that are ready to leave, and how much memory they take.

use std::borrow::Cow;
use std::time::SystemTime;

use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status};
use opentelemetry::{Array, InstrumentationScope, KeyValue, Value};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SpanData};

use crate::base::Weigh;

/// An ordinary span has no more text than this, and no more bytes in its lists.
const ORDINARY_TEXT: usize = 768;
const ORDINARY_LISTS: usize = 2048;

/// A span and the children that we have made for it, which are queued together.
pub struct Outgoing {
    pub span: SpanData,
    /// A `[gpu]` child comes first, which keeps it with its parent when a batch is split.
    pub children: Vec<SpanData>,
}

impl Outgoing {
    pub fn of(span: SpanData) -> Self {
        Self { span, children: Vec::new() }
    }

    pub fn into_spans(self) -> impl Iterator<Item = SpanData> {
        [self.span].into_iter().chain(self.children)
    }
}

impl Weigh for Outgoing {
    fn count(&self) -> usize {
        1 + self.children.len()
    }

    fn weight(&self) -> usize {
        weight(&self.span) + self.children.iter().map(weight).sum::<usize>()
    }
}

/// The bytes that `span` takes beyond what an ordinary one does.
pub fn weight(span: &SpanData) -> usize {
    let mut text = span.name.len() + span.events.iter().map(|e| e.name.len()).sum::<usize>();
    let mut lists = size_of_val(&span.events[..]) + size_of_val(&span.links[..]);
    let mut add = |attributes: &Vec<KeyValue>| {
        text += attributes.iter().map(text_bytes).sum::<usize>();
        lists += attributes.capacity() * size_of::<KeyValue>();
    };
    add(&span.attributes);
    span.events.iter().for_each(|event| add(&event.attributes));
    span.links.iter().for_each(|link| add(&link.attributes));
    weight_of_text(text) + lists.saturating_sub(ORDINARY_LISTS)
}

pub fn weight_of_text(bytes: usize) -> usize {
    bytes.saturating_sub(ORDINARY_TEXT)
}

fn text_bytes(pair: &KeyValue) -> usize {
    match &pair.value {
        Value::String(text) => text.as_str().len(),
        Value::Array(Array::String(texts)) => texts.iter().map(|text| text.as_str().len()).sum(),
        Value::Array(Array::I64(numbers)) => size_of_val(&numbers[..]),
        Value::Array(Array::F64(numbers)) => size_of_val(&numbers[..]),
        _ => 0,
    }
}

/// Returns a plain span under `parent`, with a new id.
pub fn child_span(
    parent: &SpanContext,
    name: String,
    scope: InstrumentationScope,
    times: (SystemTime, SystemTime),
    attributes: Vec<KeyValue>,
) -> SpanData {
    let (id, state) = (RandomIdGenerator::default().new_span_id(), parent.trace_state().clone());
    let own = SpanContext::new(parent.trace_id(), id, parent.trace_flags(), false, state);
    plain_span(own, parent.span_id(), name, scope, times, attributes)
}

/// Returns an internal span that has no events, links or status. We build such spans by hand, since
/// tracers stop working once their provider starts to shut down.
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
