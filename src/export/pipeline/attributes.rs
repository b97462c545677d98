//! Makes spans and log records fit for strict backends, which refuse a whole request over one of them.
//!
//! This runs on the thread that exports, so the application's threads pay nothing for it.

use opentelemetry::{Array, KeyValue, StringValue, Value};
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_sdk::trace::SpanData;

use super::limits::AttributeLimits;
use super::non_finite;
use crate::compat::{UnsignedEventFields, keep_last_values};
use crate::export::spans::Outgoing;

pub fn finish_spans(
    batch: Vec<Outgoing>,
    limits: AttributeLimits,
    unsigned: &UnsignedEventFields,
) -> Vec<SpanData> {
    let mut spans = Vec::from_iter(batch.into_iter().flat_map(Outgoing::into_spans));
    spans.iter_mut().for_each(|span| finish_span(span, limits, unsigned));
    spans
}

fn finish_span(span: &mut SpanData, limits: AttributeLimits, unsigned: &UnsignedEventFields) {
    keep_last_values(&mut span.attributes, |pair| pair.key.as_str());
    non_finite::spell_out(span);
    cut_texts(&mut span.attributes, limits.length);
    for event in &mut span.events.events {
        unsigned.restore(&mut event.attributes);
    }
    let of_events = span.events.events.iter_mut().map(|event| &mut event.attributes);
    for attributes in of_events.chain(span.links.links.iter_mut().map(|l| &mut l.attributes)) {
        keep_last_values(attributes, |pair| pair.key.as_str());
        cut_texts(attributes, limits.length);
    }
}

pub fn finish_log(record: &mut LogRecord, limits: AttributeLimits) {
    // The bridge sets only the time at which it saw the event, and backends date the rest 1970.
    if record.time_unix_nano == 0 {
        record.time_unix_nano = record.observed_time_unix_nano;
    }
    keep_last_values(&mut record.attributes, |pair| &pair.key);
    record.dropped_attributes_count = record.attributes.len().saturating_sub(limits.count) as u32;
    record.attributes.truncate(limits.count);
    for value in record.attributes.iter_mut().filter_map(|pair| pair.value.as_mut()) {
        if let Some(any_value::Value::DoubleValue(number)) = value.value
            && !number.is_finite()
        {
            value.value = Some(any_value::Value::StringValue(number.to_string()));
        }
        cut_log_value(value, limits.length);
    }
}

/// The byte at which `text` must end to have at most `length` characters, if it has more.
fn cut_at(text: &str, length: usize) -> Option<usize> {
    (text.len() > length).then(|| text.char_indices().nth(length))?.map(|(end, _)| end)
}

fn cut_texts(attributes: &mut [KeyValue], length: usize) {
    let cut = |text: &mut StringValue| {
        if let Some(end) = cut_at(text.as_str(), length) {
            *text = text.as_str()[..end].to_owned().into();
        }
    };
    for pair in attributes {
        match &mut pair.value {
            Value::String(text) => cut(text),
            Value::Array(Array::String(texts)) => texts.iter_mut().for_each(cut),
            _ => {}
        }
    }
}

fn cut_log_value(value: &mut AnyValue, length: usize) {
    match &mut value.value {
        Some(any_value::Value::StringValue(text)) => {
            text.truncate(cut_at(text, length).unwrap_or(text.len()))
        }
        Some(any_value::Value::BytesValue(bytes)) => bytes.truncate(length),
        _ => {}
    }
}
