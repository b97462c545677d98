//! Whose GPU time it is: of which entry, which labels and which request.
//!
//! This is arithmetic, with no threads. The layer says who a span works for, and the aggregator adds
//! the times.

mod batch;
mod cost;
mod coverage;
mod labels;
mod request;
mod stream_time;

#[cfg(test)]
pub use batch::Requests;
pub use batch::{Batching, MAX_LISTED_REQUESTS};
pub use cost::{CostLinks, InnerCost};
pub use labels::{LabelNames, LabelScope, LabelValues};
pub use request::{BatchTime, Request};
pub use stream_time::StreamTime;

/// Past this, a new series of `gpu.time` has all its labels pooled, which leaves one for each timer
/// and device.
pub const MAX_GPU_TIME_SERIES: usize = 10_000;
