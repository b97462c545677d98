//! From the SDK's data into a queue, and from a batch to the bytes of an OTLP request.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::{Context, InstrumentationScope};
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::transform::logs::tonic::group_logs_by_resource_and_scope;
use opentelemetry_proto::transform::trace::tonic::group_spans_by_resource_and_scope;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::logs::{LogBatch, LogProcessor, SdkLogRecord};
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::trace::{Span, SpanData, SpanProcessor};
use prost::Message;

use super::queue::Queue;

type Log = (SdkLogRecord, InstrumentationScope);

/// Only enqueues. The pipeline flushes and closes the queues itself, under one deadline.
pub struct Enqueue<T>(pub Arc<Queue<T>>);

impl<T> fmt::Debug for Enqueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Enqueue")
    }
}

macro_rules! nothing_to_flush {
    () => {
        fn force_flush(&self) -> OTelSdkResult {
            Ok(())
        }

        fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
            Ok(())
        }
    };
}

impl SpanProcessor for Enqueue<SpanData> {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        if span.span_context.is_sampled() {
            self.0.push(span);
        }
    }

    nothing_to_flush!();
}

impl LogProcessor for Enqueue<Log> {
    fn emit(&self, record: &mut SdkLogRecord, scope: &InstrumentationScope) {
        super::logs::add_location(record);
        self.0.push((record.clone(), scope.clone()));
    }

    nothing_to_flush!();
}

impl PushMetricExporter for Enqueue<ExportMetricsServiceRequest> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.0.push(metrics.into());
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        Temporality::Cumulative
    }

    nothing_to_flush!();
}

pub fn span_encoder(resource: &Resource) -> impl Fn(Vec<SpanData>) -> Vec<u8> + use<> {
    let resource = resource.into();
    move |spans| {
        let resource_spans = group_spans_by_resource_and_scope(spans, &resource);
        ExportTraceServiceRequest { resource_spans }.encode_to_vec()
    }
}

pub fn log_encoder(resource: &Resource) -> impl Fn(Vec<Log>) -> Vec<u8> + use<> {
    let resource = resource.into();
    move |logs| {
        let borrowed: Vec<_> = logs.iter().map(|(record, scope)| (record, scope)).collect();
        let resource_logs = group_logs_by_resource_and_scope(&LogBatch::new(&borrowed), &resource);
        ExportLogsServiceRequest { resource_logs }.encode_to_vec()
    }
}

pub fn encode_metrics(collections: Vec<ExportMetricsServiceRequest>) -> Vec<u8> {
    let resource_metrics = collections.into_iter().flat_map(|c| c.resource_metrics).collect();
    ExportMetricsServiceRequest { resource_metrics }.encode_to_vec()
}
