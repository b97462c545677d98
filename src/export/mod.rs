//! The ways out: the OTLP pipeline behind `init` and `build_layer`, and the timeline file.
//!
//! The pipeline has its own queues and runtime in place of the SDK's batch processors. Those drop
//! what a second's outage leaves over, ignore shutdown's timeout and do not say how much was lost.

mod event_context;
pub mod globals;
mod options;
pub mod propagators;
pub mod sampler;
mod signal;
pub mod timeline;

pub use event_context::EventContexts;
pub use options::ExportOptions;
pub use signal::is_sdk_disabled;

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
#[derive(Clone, Copy, Default)]
pub struct Lost {
    pub spans: u64,
    pub logs: u64,
}
