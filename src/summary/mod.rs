//! Plain data that the layers above push into, and the summary made from it.
//!
//! ```text
//! statistics   everything live: rows, steps, pace and conditions, on the run's clock
//! activity     what each thread and stream did, from which `verdict` finds the critical path
//! totals       the part of that which can be merged; `saved` is its file
//! snapshot     what a user reads; `table` prints it
//! comparison   two runs, side by side
//! job          the saved states of many ranks, side by side
//! ```

mod activity;
mod buckets;
mod clock;
mod comparison;
mod conditions;
mod job;
mod names;
mod noise;
mod pace;
mod rows;
mod samples;
mod saved;
mod size_check;
mod snapshot;
mod statistics;
mod step_work;
mod steps;
mod table;
mod text;
mod totals;
mod verdict;

pub use comparison::{Change, Comparison, TimerChange};
pub use conditions::DeviceReading;
pub use job::{Gap, Job, JobTimer, Merger, RankSummary, Spread, Straggler, Waiting};
pub use names::{MAX_NAMES, NameId, OTHER_NAMES};
pub use pace::Throughput;
pub use rows::{Clock, Figures, Generation, Reported, Row};
pub use samples::Distribution;
pub use snapshot::{DeviceSummary, Summary, TimerSummary};
pub use statistics::Statistics;
pub use step_work::StepWork;
pub use steps::{Finished, StepRecord, StepTotals};
pub use text::{duration, rate};
#[cfg(feature = "nvml")]
pub use verdict::Record;
pub use verdict::{Bound, Entry, Lane, OnDevice, Share, Verdict};
