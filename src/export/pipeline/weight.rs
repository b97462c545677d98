//! What a queue needs to know of its items: their memory, which a count does not bound, and which
//! belong together.

use opentelemetry::InstrumentationScope;
use opentelemetry::logs::AnyValue;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_sdk::logs::SdkLogRecord;
use opentelemetry_sdk::trace::SpanData;

use crate::export::otlp::data_points;
use crate::timing::{self, Source};

pub type Span = (SpanData, Option<Source>);
pub type Log = (SdkLogRecord, InstrumentationScope);

/// Less text than this is within what any log record takes, and counts as nothing.
const ORDINARY: usize = 512;

pub trait Weigh {
    /// The bytes that it takes beyond what an ordinary item does.
    fn weight(&self) -> usize;

    /// Whether it must be sent or lost together with the item before it.
    fn follows_the_last(&self) -> bool {
        false
    }

    /// How many spans, log records or data points are lost with it.
    fn losses(&self) -> u64 {
        1
    }
}

impl Weigh for Span {
    fn weight(&self) -> usize {
        timing::weight(&self.0)
    }

    fn follows_the_last(&self) -> bool {
        timing::is_device_child(&self.0.name)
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
