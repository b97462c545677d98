//! The ways out: the OTLP pipeline behind `init`, and the timeline file.
//!
//! The pipeline has its own queues, client and runtime in place of `opentelemetry-otlp`'s. Those
//! panic without a tokio runtime, hang on a single-threaded one, ignore shutdown's timeout and do
//! not say how many spans were lost.

pub mod propagators;
pub mod sampler;
mod signal;
pub mod timeline;

#[cfg(feature = "_otlp")]
mod otlp;
#[cfg(feature = "_otlp")]
pub use otlp::Pipeline;

#[cfg(not(feature = "_otlp"))]
mod unavailable;
#[cfg(not(feature = "_otlp"))]
pub use unavailable::Pipeline;

/// What was never acknowledged.
#[derive(Default)]
pub struct Lost {
    pub spans: u64,
    pub logs: u64,
}
