//! What a queue needs to know of its items: their memory, which a count does not bound, and how
//! many each stands for.

use opentelemetry::InstrumentationScope;
use opentelemetry::logs::AnyValue;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_sdk::logs::SdkLogRecord;

use crate::export::otlp::data_points;
use crate::timing::Outgoing;

pub type Log = (SdkLogRecord, InstrumentationScope);

/// Less text than this is within what any log record takes, and counts as nothing.
const ORDINARY: usize = 512;

pub trait Weigh {
    /// The bytes that it takes beyond what an ordinary item does.
    fn weight(&self) -> usize;

    /// How many places it takes in a queue and in a batch.
    fn count(&self) -> usize {
        1
    }

    /// How many spans, log records or data points are lost with it.
    fn losses(&self) -> u64 {
        self.count() as u64
    }
}

impl Weigh for Outgoing {
    fn weight(&self) -> usize {
        Outgoing::weight(self)
    }

    fn count(&self) -> usize {
        Outgoing::count(self)
    }
}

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

/// Its queue holds only a few.
impl Weigh for ExportMetricsServiceRequest {
    fn weight(&self) -> usize {
        0
    }

    fn losses(&self) -> u64 {
        let scopes = self.resource_metrics.iter().flat_map(|all| &all.scope_metrics);
        scopes.flat_map(|scope| &scope.metrics).map(|metric| data_points(metric) as u64).sum()
    }
}
