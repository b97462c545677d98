//! Running statistics per timer, and their plain-data snapshot.

mod snapshot;
mod statistics;
mod table;

pub use snapshot::{Durations, Summary, TimerSummary};
pub use statistics::{MAX_NAMES, OTHER_NAMES, Row, Statistics};
