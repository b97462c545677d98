//! How much memory an ended span takes, which a count of spans does not bound.

use opentelemetry::{Array, KeyValue, Value};
use opentelemetry_sdk::trace::SpanData;

/// An ordinary span has no more text than this, and no more bytes in its lists.
const ORDINARY_TEXT: usize = 512;
const ORDINARY_LISTS: usize = 1536;

/// The bytes that `span` takes beyond what an ordinary one does.
#[inline]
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
    text.saturating_sub(ORDINARY_TEXT) + lists.saturating_sub(ORDINARY_LISTS)
}

/// Likewise for a name that a span is yet to be given.
pub fn weight_of_name(name: &str) -> usize {
    name.len().saturating_sub(ORDINARY_TEXT)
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
