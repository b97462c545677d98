//! From the SDK's data to a batch, through the conversions in `opentelemetry-proto`.

use std::io;

use opentelemetry::InstrumentationScope;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_proto::transform::logs::tonic::group_logs_by_resource_and_scope;
use opentelemetry_proto::transform::trace::tonic::group_spans_by_resource_and_scope;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::{LogBatch, SdkLogRecord};
use opentelemetry_sdk::trace::SpanData;

use super::batch::{Batch, Compression, ExportRequest, Logs, Metrics, Spans};
use super::destination::{Destination, Protocol};

pub struct Encoder {
    resource: ResourceAttributesWithSchema,
    compression: Compression,
}

impl Encoder {
    pub fn new(destination: &Destination, resource: &Resource) -> Self {
        // The other protocols convert a batch as they send it, and compress it then.
        let is_final = destination.protocol == Protocol::Protobuf;
        let compression = if is_final { destination.compression } else { Compression::None };
        Self { resource: resource.into(), compression }
    }

    pub fn spans(&self, spans: Vec<SpanData>) -> io::Result<Batch> {
        let resource_spans = group_spans_by_resource_and_scope(spans, &self.resource);
        Batch::of(Spans { resource_spans }, self.compression)
    }

    pub fn logs<'a>(
        &self,
        logs: impl Iterator<Item = (&'a SdkLogRecord, &'a InstrumentationScope)>,
        correct: impl Fn(&mut LogRecord),
    ) -> io::Result<Batch> {
        let logs = Vec::from_iter(logs);
        let resource_logs = group_logs_by_resource_and_scope(&LogBatch::new(&logs), &self.resource);
        let mut request = Logs { resource_logs };
        request.lists().flatten().for_each(correct);
        Batch::of(request, self.compression)
    }

    pub fn metrics(&self, collections: impl Iterator<Item = Metrics>) -> io::Result<Batch> {
        let resource_metrics = collections.flat_map(|one| one.resource_metrics).collect();
        Batch::of(Metrics { resource_metrics }, self.compression)
    }
}
