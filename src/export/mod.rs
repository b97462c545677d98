//! The ways out: a span's last steps, the OTLP pipeline behind `init` and `build_layer`, the text
//! for Prometheus, and the timeline file.
//!
//! The pipeline has its own queues and runtime in place of the SDK's batch processors. Those drop
//! what a second's outage leaves over, ignore shutdown's timeout and do not say how much was lost.

#[cfg(any(feature = "_otlp", feature = "prometheus"))]
mod cardinality;
mod options;
pub mod propagators;
pub mod sampler;
mod signal;
pub mod spans;
pub mod timeline;

pub use options::ExportOptions;
pub use signal::{Signal, is_sdk_disabled};

#[cfg(feature = "_otlp")]
mod otlp;
#[cfg(feature = "_otlp")]
mod pipeline;
#[cfg(feature = "_otlp")]
pub use pipeline::{ExportLayers, OwnExporter, Pipeline};

#[cfg(not(feature = "_otlp"))]
mod unavailable;
#[cfg(not(feature = "_otlp"))]
pub use unavailable::{ExportLayers, OwnExporter, Pipeline};

#[cfg(feature = "prometheus")]
mod prometheus;
#[cfg(feature = "prometheus")]
pub use prometheus::PrometheusText;

/// What was never acknowledged.
#[derive(Clone, Copy, Default)]
pub struct Lost {
    pub spans: u64,
    pub logs: u64,
}

/// Which spans this rank exports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExportedSpans {
    None,
    Own,
    WithStepRoots,
}
