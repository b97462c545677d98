//! Whose GPU time it is: of which timer, which labels and which request.
//!
//! The `ledger` cuts each stream's time into segments, and finds the `owners` of each. That is the one
//! source of `gpu.time`, active time, requests' costs and the summary's shares. A `cost` goes up
//! from each span's `account` to the nearest `request`, or is divided by the nearest `batch`.
//!
//! The times of the `work` go the same way. The gaps in a request's are its `waits`, and the `holds`
//! say what had the GPU then.
//!
//! This is arithmetic, with no threads. The layer says who a span works for, and the aggregator adds
//! the times.

mod account;
mod batch;
mod cost;
mod coverage;
mod holds;
mod labels;
mod ledger;
mod owners;
mod request;
mod waits;
mod work;

pub use account::{Account, OwnTime, Settled};
pub use batch::{Batching, MAX_LISTED_REQUESTS};
pub use cost::{Estimates, Missing};
pub use holds::{Holds, Location};
pub use labels::{Division, LabelNames, LabelScope, LabelValues, divide};
pub use ledger::{EntryTime, Ledger, Segment};
pub use owners::Holder;
pub use request::{Request, RequestCost};
pub use waits::{Wait, Waits};
pub use work::Work;

/// Past this, a new series of `gpu.time` has its timer's name pooled, and at half as many again its
/// labels instead. That leaves one for each timer and device.
pub const MAX_GPU_TIME_SERIES: usize = 10_000;
/// The value of a label or a timer's name on which the threads that shared a stream differed.
pub const SHARED: &str = "(shared)";
