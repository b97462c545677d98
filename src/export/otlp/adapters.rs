//! From the SDK's data into a queue.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::InstrumentationScope;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::logs::{LogProcessor, SdkLogRecord};
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::trace::SpanData;

use super::encode::{Log, Span};
use super::queue::Queue;
use crate::timing::{Source, SpanQueue};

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

impl SpanQueue for Enqueue<Span> {
    #[inline]
    fn push(&self, span: SpanData, source: Option<Source>, child: Option<SpanData>) {
        if span.span_context.is_sampled() {
            self.0.push((span, source), child.map(|child| (child, None)));
        }
    }
}

impl LogProcessor for Enqueue<Log> {
    fn emit(&self, record: &mut SdkLogRecord, scope: &InstrumentationScope) {
        super::logs::add_location(record);
        self.0.push((record.clone(), scope.clone()), None);
    }

    nothing_to_flush!();
}

#[derive(Debug)]
pub struct EnqueueMetrics(pub Enqueue<ExportMetricsServiceRequest>, pub Temporality);

impl PushMetricExporter for EnqueueMetrics {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.0.0.push(metrics.into(), None);
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        self.1
    }

    nothing_to_flush!();
}
