//! Plain data that the layers above push into, and the summary made from it.
//!
//! ```text
//! statistics   everything live: rows, steps, pace and conditions, on the run's clock
//! totals       the part of that which can be merged; `saved` is its file
//! snapshot     what a user reads; `table` prints it
//! job          the saved states of many ranks, side by side
//! ```

mod buckets;
mod clock;
mod conditions;
mod job;
mod pace;
mod rows;
mod samples;
mod saved;
mod size_check;
mod snapshot;
mod statistics;
mod steps;
mod table;
mod text;
mod totals;
mod verdict;

pub use conditions::DeviceReading;
pub use job::{Gap, Job, JobTimer, Merger, RankSummary, Spread, Straggler};
pub use pace::Throughput;
pub use rows::{Clock, Figures, Generation, Row};
pub use samples::Distribution;
pub use snapshot::{DeviceSummary, Summary, TimerSummary};
pub use statistics::Statistics;
pub use steps::{Finished, StepRecord, StepTotals};
pub use text::rate;
pub use totals::{MAX_NAMES, OTHER_NAMES};
pub use verdict::{Bound, OnDevice, Verdict};
