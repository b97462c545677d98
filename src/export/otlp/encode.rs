//! From the SDK's data to the items of a batch.

use opentelemetry::{InstrumentationScope, KeyValue, Value};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::{common, resource, trace};
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::SdkLogRecord;
use opentelemetry_sdk::trace::SpanData;
use prost::Message;
use prost::encoding::{self, WireType, encode_key, encode_varint};

use super::batch::{Batch, header, nested};
use super::limits::Length;
use crate::timing::{Source, is_device_child};

pub type Span = (SpanData, Option<Source>);
pub type Log = (SdkLogRecord, InstrumentationScope);

pub fn resource(resource: &Resource) -> Vec<u8> {
    let ResourceAttributesWithSchema { attributes, schema_url } = resource.into();
    header(
        &resource::v1::Resource { attributes: attributes.0, ..Default::default() },
        schema_url.as_deref(),
    )
}

/// A span's source gets what room its own attributes leave of `max_attributes`.
pub fn spans(spans: &mut Vec<Span>, length: Length, max_attributes: usize) -> Batch {
    const ATTRIBUTES: u32 = 9;
    let (mut batch, mut scope) = (Batch::default(), None);
    for (mut span, source) in spans.drain(..) {
        if scope.as_ref() != Some(&span.instrumentation_scope) {
            let scope = &*scope.insert(span.instrumentation_scope.clone());
            batch.begin_scope(&(scope, None).into(), scope.schema_url());
        }
        if is_device_child(&span) {
            batch.attach_next();
        }
        // Converting them copies every key and text, which is most of what exporting costs.
        let attributes = std::mem::take(&mut span.attributes);
        let mut of_source = source.into_iter().flat_map(Source::attributes);
        let room = max_attributes.saturating_sub(attributes.len());
        batch.add(|bytes| {
            let mut add =
                |pair: &KeyValue| nested(ATTRIBUTES, bytes, |b| key_value(pair, length, b));
            of_source.by_ref().take(room).for_each(|pair| add(&pair));
            attributes.iter().for_each(add);
            span.dropped_attributes_count += of_source.count() as u32;
            let mut rest = trace::v1::Span::from(span);
            rest.events.iter_mut().for_each(|event| length.cut_all(&mut event.attributes));
            rest.links.iter_mut().for_each(|link| length.cut_all(&mut link.attributes));
            rest.encode_raw(bytes);
        });
    }
    batch
}

/// The numbers are those of the fields in OTLP's `KeyValue` and `AnyValue`.
fn key_value(pair: &KeyValue, length: Length, bytes: &mut Vec<u8>) {
    let text = |text: &str, bytes: &mut Vec<u8>| {
        encode_key(1, WireType::LengthDelimited, bytes);
        encode_varint(text.len() as u64, bytes);
        bytes.extend_from_slice(text.as_bytes());
    };
    text(pair.key.as_str(), bytes);
    nested(2, bytes, |bytes| match &pair.value {
        Value::String(value) => text(length.of(value.as_str()), bytes),
        Value::I64(value) => encoding::int64::encode(3, value, bytes),
        Value::F64(value) => encoding::double::encode(4, value, bytes),
        other => {
            let mut value = common::v1::AnyValue::from(other.clone());
            length.cut(&mut value);
            value.encode_raw(bytes);
        }
    });
}

pub fn logs(logs: &mut Vec<Log>, length: Length, attributes: usize) -> Batch {
    let (mut batch, mut last) = (Batch::default(), None);
    for (record, scope) in logs.drain(..) {
        // A record's target is its scope's name.
        let own = (scope, record.target().cloned());
        if last.as_ref() != Some(&own) {
            let (scope, target) = &*last.insert(own);
            batch.begin_scope(&(scope, target.clone()).into(), scope.schema_url());
        }
        let mut record = LogRecord::from(&record);
        record.dropped_attributes_count = record.attributes.len().saturating_sub(attributes) as u32;
        record.attributes.truncate(attributes);
        length.cut_all(&mut record.attributes);
        batch.add(|bytes| record.encode_raw(bytes));
    }
    batch
}

pub fn metrics(collections: &mut Vec<ExportMetricsServiceRequest>) -> Batch {
    let mut batch = Batch::default();
    let groups = collections.drain(..).flat_map(|collection| collection.resource_metrics);
    for scope in groups.flat_map(|group| group.scope_metrics) {
        batch.begin_scope(&scope.scope.unwrap_or_default(), Some(&scope.schema_url));
        scope.metrics.iter().for_each(|metric| batch.add(|bytes| metric.encode_raw(bytes)));
    }
    batch
}
