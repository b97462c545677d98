//! The two finished records, and the trait of whatever reads them.
//!
//! The layer and the aggregator make these, and know nothing of what becomes of them. A new
//! feature is a new [`Consumer`], which `setup/timing.rs` adds to the list.
//!
//! The export of spans is no consumer, since it takes the span itself: see `aggregator/spans.rs`.

mod entry;
mod gpu_time;
mod span;

use std::sync::Arc;

use opentelemetry::metrics::Meter;

pub use entry::{DeviceTime, EntryDetails, FinishedEntry, Outcome, Position};
pub use gpu_time::GpuTime;
pub use span::{FinishedSpan, TrackedMemory};

use crate::base::Deadline;
use crate::device::Device;
use crate::usage::{Holder, Segment};

/// Reads finished records, independently of all other consumers.
///
/// The records come on the application's threads and on the aggregator's, so taking one must never
/// wait. Whatever may be slow, or is the application's code, belongs behind a `Queue`.
pub trait Consumer: Send + Sync {
    fn take_entry(&self, _: &FinishedEntry) {}

    /// The segments of a stream come in order, each before the entry that it ends.
    fn take_segment(&self, _: &Segment<'_>) {}

    /// An entry that will never be measured, with the seconds that segments had given to it alone.
    fn take_abandoned_entry(&self, _: &Device, _: &Holder, _seconds: f64) {}

    /// The span has closed, and has its host time. This comes on its own thread.
    fn take_closed_span(&self, _: &FinishedSpan) {}

    /// It has its GPU time too, or the reason why it has none.
    fn take_timed_span(&self, _: &FinishedSpan) {}

    /// It has all that it will get. Only for a request is this later, once its cost is known.
    fn take_complete_span(&self, _: &FinishedSpan) {}

    /// Whether it needs [`FinishedEntry::details`], which cost a copy of the fields at each exit.
    fn wants_details(&self) -> bool {
        false
    }

    /// This comes once for each meter provider, so keep a synchronous instrument in a `PerProvider`.
    fn register_metrics(self: Arc<Self>, _: &Meter) {}

    /// Waits until it has dealt with every record so far. Returns whether that was in time.
    fn flush(&self, _: Deadline) -> bool {
        true
    }

    /// Ends its thread, if the last export of metrics or the final summary needs its results.
    fn stop(&self, _: Deadline) {}
}
