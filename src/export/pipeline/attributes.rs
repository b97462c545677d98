//! Makes spans and log records fit for strict backends, which refuse a whole request over one of them.
//!
//! This runs on the thread that exports, so the application's threads pay nothing for it.

use opentelemetry::{Array, KeyValue, StringValue, Value};
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_sdk::trace::SpanData;

use super::event_fields::UnsignedEventFields;
use super::limits::AttributeLimits;
use super::non_finite;
use crate::timing::{Outgoing, Source, make_room};

/// Empties `batch`.
pub fn finish_spans(
    batch: &mut Vec<Outgoing>,
    limits: AttributeLimits,
    unsigned: &UnsignedEventFields,
) -> Vec<SpanData> {
    let mut spans = Vec::with_capacity(batch.iter().map(Outgoing::count).sum());
    for outgoing in batch.drain(..) {
        outgoing.finish(|mut span, source| {
            finish_span(&mut span, source, limits, unsigned);
            spans.push(span);
        });
    }
    spans
}

/// `source` gets what room the span's own attributes leave.
fn finish_span(
    span: &mut SpanData,
    source: Option<Source>,
    limits: AttributeLimits,
    unsigned: &UnsignedEventFields,
) {
    keep_last_values(&mut span.attributes, |pair| pair.key.as_str());
    if let Some(source) = source {
        source.unsigned.restore(&mut span.attributes);
        make_room(&mut span.attributes, Source::ATTRIBUTES);
        // The SDK counts every `record` against its limit, and then drops the latest.
        let latest = source.latest_fields().filter(|_| span.dropped_attributes_count > 0);
        let fields = Vec::from_iter(latest);
        if !fields.is_empty() {
            span.dropped_attributes_count = 0;
        }
        for field in fields {
            match span.attributes.iter_mut().find(|own| own.key == field.key) {
                Some(own) => *own = field,
                None => add_if_room(span, field, limits.count),
            }
        }
        let own_count = span.attributes.len();
        for pair in source.attributes() {
            if span.attributes[..own_count].iter().all(|own| own.key != pair.key) {
                add_if_room(span, pair, limits.count);
            }
        }
    }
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

fn add_if_room(span: &mut SpanData, pair: KeyValue, limit: usize) {
    if span.attributes.len() < limit {
        span.attributes.push(pair);
    } else {
        span.dropped_attributes_count = span.dropped_attributes_count.saturating_add(1);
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

/// Leaves each key once, in its first place and with its last value.
fn keep_last_values<T>(pairs: &mut Vec<T>, key: impl Fn(&T) -> &str) {
    let mut unique = 0;
    for at in 0..pairs.len() {
        let earlier = pairs[..unique].iter().position(|pair| key(pair) == key(&pairs[at]));
        pairs.swap(earlier.unwrap_or(unique), at);
        unique += usize::from(earlier.is_none());
    }
    pairs.truncate(unique);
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

#[test]
fn any_list_of_pairs_ends_as_a_map_would() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let pair = |value| (random.char('a'..='e').to_string(), value);
        let mut pairs = Vec::from_iter((0..12).map(pair));
        let mut map = std::collections::BTreeMap::new();
        pairs.iter().for_each(|(key, value)| _ = map.insert(key.clone(), *value));
        keep_last_values(&mut pairs, |pair| &pair.0);
        pairs.sort();
        assert_eq!(pairs, Vec::from_iter(map));
    }
}
