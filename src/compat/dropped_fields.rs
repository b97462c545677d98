//! Gives a span back the fields that the SDK dropped for want of room.
//!
//! opentelemetry_sdk 0.33 counts every `record` of a field against the limit on attributes, and
//! then drops the latest. And tracing-opentelemetry 0.34 fills the first places with where the span
//! was made. This does nothing to a span from which nothing was dropped.

use opentelemetry::KeyValue;
use opentelemetry_sdk::trace::SpanData;

use crate::base::Values;
use crate::base::names::GPU_STREAM;

/// These give way to the span's own fields.
const WHERE_MADE: [&str; 6] = [
    "code.file.path",
    "code.module.name",
    "code.line.number",
    "thread.id",
    "thread.name",
    "target",
];

/// `fields` are the last values of all the span's fields.
pub fn restore_dropped_fields(span: &mut SpanData, fields: &Values) {
    if span.dropped_attributes_count == 0 {
        return;
    }
    let (limit, attributes) = (span.attributes.len(), &mut span.attributes);
    keep_last_values(attributes, |pair| pair.key.as_str());
    let had_repeats = attributes.len() < limit;
    let is_exported_as_it_is = |field: &KeyValue| {
        !field.key.as_str().starts_with("otel.") && field.key.as_str() != GPU_STREAM
    };
    let fields = Vec::from_iter(fields.attributes().filter(is_exported_as_it_is));
    attributes.extend_from_slice(&fields);
    keep_last_values(attributes, |pair| pair.key.as_str());
    // The sort is stable, so each kind keeps its order.
    attributes
        .sort_by_key(|pair| WHERE_MADE.contains(&pair.key.as_str()) && !fields.contains(pair));
    if had_repeats {
        span.dropped_attributes_count = attributes.len().saturating_sub(limit) as u32;
    }
    attributes.truncate(limit);
}

/// Leaves each key once, in its first place and with its last value.
pub fn keep_last_values<T>(pairs: &mut Vec<T>, key: impl Fn(&T) -> &str) {
    let mut unique = 0;
    for at in 0..pairs.len() {
        let earlier = pairs[..unique].iter().position(|pair| key(pair) == key(&pairs[at]));
        pairs.swap(earlier.unwrap_or(unique), at);
        unique += usize::from(earlier.is_none());
    }
    pairs.truncate(unique);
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
