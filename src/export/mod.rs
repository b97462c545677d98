//! The ways out: the OTLP pipeline behind `init`, and the timeline file.
//!
//! The pipeline has its own queues and runtime in place of the SDK's batch processors. Those drop
//! what a second's outage leaves over, ignore shutdown's timeout and do not say how much was lost.

pub mod propagators;
pub mod sampler;
mod signal;
pub mod timeline;

#[cfg(feature = "_otlp")]
mod otlp;
#[cfg(feature = "_otlp")]
mod pipeline;
#[cfg(feature = "_otlp")]
pub use pipeline::{OwnExporter, Pipeline};

#[cfg(not(feature = "_otlp"))]
mod unavailable;
#[cfg(not(feature = "_otlp"))]
pub use unavailable::{OwnExporter, Pipeline};

/// What was never acknowledged.
#[derive(Default)]
pub struct Lost {
    pub spans: u64,
    pub logs: u64,
}
