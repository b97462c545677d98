//! Spans on their way into the queue, and out of it.
//!
//! On the way out they are made fit for strict backends, which refuse a whole request over one span.
//! That runs on the thread that exports, so the application's threads pay nothing for it.

use opentelemetry::{Array, KeyValue, StringValue, Value};
use opentelemetry_sdk::trace::SpanData;

use super::limits::AttributeLimits;
use super::queue::ExportQueue;
use crate::compat::{UnsignedEventFields, keep_last_values};
use crate::export::spans::{Outgoing, SpanQueue};

impl SpanQueue for ExportQueue<Outgoing> {
    fn push(&self, span: Outgoing) {
        // A sampler may have a span recorded and yet not sampled.
        if span.span.span_context.is_sampled() {
            self.add(span);
        }
    }
}

pub fn finish(
    batch: Vec<Outgoing>,
    limits: AttributeLimits,
    unsigned: &UnsignedEventFields,
) -> Vec<SpanData> {
    let mut spans = Vec::from_iter(batch.into_iter().flat_map(Outgoing::into_spans));
    for span in &mut spans {
        finish_attributes(&mut span.attributes, limits);
        for event in &mut span.events.events {
            unsigned.restore(&mut event.attributes);
            finish_attributes(&mut event.attributes, limits);
        }
        for link in &mut span.links.links {
            finish_attributes(&mut link.attributes, limits);
        }
    }
    spans
}

fn finish_attributes(attributes: &mut Vec<KeyValue>, limits: AttributeLimits) {
    keep_last_values(attributes, |pair| pair.key.as_str());
    let cut = |text: &mut StringValue| {
        if let Some(end) = limits.end_of(text.as_str()) {
            *text = text.as_str()[..end].to_owned().into();
        }
    };
    for KeyValue { value, .. } in attributes {
        spell_out_non_finite(value);
        match value {
            Value::String(text) => cut(text),
            Value::Array(Array::String(texts)) => texts.iter_mut().for_each(cut),
            _ => {}
        }
    }
}

/// OTLP can carry `NaN`, `inf` and `-inf` as numbers, but JSON cannot. One such value makes Jaeger fail
/// every search that finds its span, and a loss that is NaN is just what someone will search for.
fn spell_out_non_finite(value: &mut Value) {
    match value {
        Value::F64(number) if !number.is_finite() => *value = number.to_string().into(),
        // An array has one type, so its other numbers become text too.
        Value::Array(Array::F64(numbers)) if !numbers.iter().all(|n| n.is_finite()) => {
            let texts = numbers.iter().map(|number| number.to_string().into());
            *value = Value::Array(Array::String(texts.collect()));
        }
        _ => {}
    }
}
