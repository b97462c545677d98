//! Summaries, saved state, the verdict, and comparisons of runs and of ranks.
//!
//! This is plain data and arithmetic, with no threads. `stats/` fills it from a running program.
//!
//! ```text
//! totals       what can be merged, with `samples` and `buckets` for distributions; `saved` is its file
//! snapshot     what a user reads; `table` prints it
//! layers       the same two for the layers of an adopted model
//! verdict      why steps are slow, from what each thread and stream did
//! comparison   two runs, side by side
//! job          the saved states of many ranks, side by side
//! ```

mod active_time;
mod buckets;
mod collectives;
mod comparison;
mod job;
mod layers;
mod names;
mod noise;
mod pace;
mod rate_noise;
mod samples;
mod saved;
mod size_check;
mod snapshot;
mod table;
mod text;
mod throttle;
mod totals;
mod verdict;

pub use active_time::{ActiveTime, CardTime};
pub use collectives::WaitHint;
pub use comparison::{Change, Comparison, GateOutcome, Slowdown, TimerChange};
pub use job::{
    BlindSpot, Gap, Imbalance, Job, JobTimer, Merger, RankSummary, Spread, Straggler, Waiting,
};
pub use layers::{LayerSummary, LayerTimes, LayerTotals, MAX_LAYER_DEPTH, MAX_LAYERS};
pub use names::{MAX_NAMES, NameId, OTHER_NAMES, has_room};
pub use pace::{Pace, StepTimes, Throughput};
pub use samples::Distribution;
pub use saved::{Resumed, State, random_id};
pub use snapshot::{DeviceSummary, InFlight, Summary, TimerSummary, line_of_timers};
pub use text::{duration, rate};
pub use throttle::Throttle;
pub use totals::{
    DeviceTotals, LeftOut, MemoryGrowth, Stretch, ThrottleCounts, TimerTotals, Totals,
};
pub use verdict::{
    Bound, CompletedStep, Entry, Evidence, Interval, Judge, Lane, OnDevice, Reason, Record, Share,
    Shift, Union, Utilization, Verdict, clip, length,
};
