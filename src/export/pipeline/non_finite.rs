//! Turns numbers that are not finite into text: `NaN`, `inf` and `-inf`.
//!
//! OTLP can carry them, but JSON cannot. One such value makes Jaeger fail every search that finds
//! its span, and a loss that is NaN is just what someone will search for.

use opentelemetry::{Array, Value};
use opentelemetry_sdk::trace::SpanData;

/// Covers the span's events and links too.
pub fn spell_out(span: &mut SpanData) {
    let of_events = span.events.events.iter_mut().flat_map(|event| &mut event.attributes);
    let of_links = span.links.links.iter_mut().flat_map(|link| &mut link.attributes);
    for pair in span.attributes.iter_mut().chain(of_events).chain(of_links) {
        match &pair.value {
            Value::F64(number) if !number.is_finite() => pair.value = number.to_string().into(),
            // An array has one type, so its other numbers become text too.
            Value::Array(Array::F64(numbers)) if !numbers.iter().all(|n| n.is_finite()) => {
                let texts = numbers.iter().map(|number| number.to_string().into());
                pair.value = Value::Array(Array::String(texts.collect()));
            }
            _ => {}
        }
    }
}
