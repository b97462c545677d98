//! The text that an item holds, which a count of items does not bound.

use opentelemetry::logs::AnyValue;
use opentelemetry::{Array, KeyValue, Value};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_sdk::trace::SpanData;

use super::encode::Log;

/// Less than this is within what any item takes, and counts as nothing.
const ORDINARY: usize = 512;

pub trait Weigh {
    fn text_bytes(&self) -> usize;

    fn weight(&self) -> usize {
        self.text_bytes().saturating_sub(ORDINARY)
    }
}

fn of_attributes(attributes: &[KeyValue]) -> usize {
    let bytes = |pair: &KeyValue| match &pair.value {
        Value::String(text) => text.as_str().len(),
        Value::Array(Array::String(texts)) => texts.iter().map(|text| text.as_str().len()).sum(),
        Value::Array(Array::I64(numbers)) => size_of_val(&numbers[..]),
        Value::Array(Array::F64(numbers)) => size_of_val(&numbers[..]),
        _ => 0,
    };
    attributes.iter().map(bytes).sum()
}

impl Weigh for SpanData {
    fn text_bytes(&self) -> usize {
        let events =
            self.events.iter().map(|event| event.name.len() + of_attributes(&event.attributes));
        self.name.len() + of_attributes(&self.attributes) + events.sum::<usize>()
    }
}

impl Weigh for Log {
    fn text_bytes(&self) -> usize {
        let values = self.0.attributes_iter().map(|(_, value)| value).chain(self.0.body());
        let bytes = |value: &AnyValue| match value {
            AnyValue::String(text) => text.as_str().len(),
            AnyValue::Bytes(bytes) => bytes.len(),
            _ => 0,
        };
        values.map(bytes).sum()
    }
}

/// Its queue holds only a few.
impl Weigh for ExportMetricsServiceRequest {
    fn text_bytes(&self) -> usize {
        0
    }
}
