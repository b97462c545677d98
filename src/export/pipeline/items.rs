//! What waits in the export queues, and how much of a queue each item takes.

use opentelemetry::InstrumentationScope;
use opentelemetry::logs::AnyValue;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_sdk::logs::SdkLogRecord;

use crate::base::Weigh;
use crate::export::otlp::data_points;
use crate::export::spans::Outgoing;

/// Less text than this is within what any log record takes, and counts as nothing.
const ORDINARY: usize = 512;

pub trait Item: Weigh {
    /// How many spans, log records or data points are lost with it.
    fn losses(&self) -> u64 {
        self.count() as u64
    }
}

impl Item for Outgoing {}

pub struct Log(pub SdkLogRecord, pub InstrumentationScope);

impl Item for Log {}

impl Weigh for Log {
    fn weight(&self) -> usize {
        let values = self.0.attributes_iter().map(|(_, value)| value).chain(self.0.body());
        let bytes = |value: &AnyValue| match value {
            AnyValue::String(text) => text.as_str().len(),
            AnyValue::Bytes(bytes) => bytes.len(),
            _ => 0,
        };
        values.map(bytes).sum::<usize>().saturating_sub(ORDINARY)
    }
}

/// One collection of all metrics. Its queue holds only a few, so it needs no weight.
pub struct Collection(pub ExportMetricsServiceRequest);

impl Weigh for Collection {}

impl Item for Collection {
    fn losses(&self) -> u64 {
        let scopes = self.0.resource_metrics.iter().flat_map(|all| &all.scope_metrics);
        scopes.flat_map(|scope| &scope.metrics).map(|metric| data_points(metric) as u64).sum()
    }
}
