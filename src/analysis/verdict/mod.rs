//! Why steps are slow, or how busy a service's GPU is. `Verdict`'s documentation has the method.
//!
//! Each thread and each stream is a lane of span edges. From the completion of a step we walk back
//! in time, always to whatever the current edge had to wait for. That is the critical path: it
//! covers each moment once, and only the spans on it can shorten a step.
//!
//! Nothing here reads a clock, so tests can feed it in virtual time. Each file imports only those
//! above it.

mod intervals;

mod evidence;
mod records;

mod lanes;

mod waits;

mod path;

mod occupancy;

mod bounds;
mod tally;

mod finding;

mod history;
mod wording;

mod judge;
mod report;

// These tests feed the judge directly, which the public API cannot.
#[cfg(test)]
#[path = "../../../tests/known_truth/mod.rs"]
mod known_truth;

pub use evidence::{Bound, Evidence, Shift};
pub use finding::Reason;
pub use intervals::{Interval, Union, clip, length};
pub use judge::Judge;
pub use records::{CompletedStep, Entry, Lane, OnDevice, Record, Utilization};
pub use report::{Share, Verdict};
