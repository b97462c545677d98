//! The live figures of a running program, from which `analysis/` makes a summary.
//!
//! `statistics` holds them all: the `rows` of the timers, the totals of `steps` and when their work
//! was over (`step_work`), the `activity` that the verdict weighs, the GPUs' `conditions`, and how
//! much of their held time was `active`. They go by the run's `clock`. An adopted model also has
//! its `layers` and its timed `calls`, and a timer that tracks memory the `growth` of that.

mod active;
mod activity;
mod calls;
mod clock;
mod conditions;
mod growth;
mod layers;
mod rows;
mod statistics;
mod step_work;
mod steps;

pub use active::{HeldTime, Timers};
pub use calls::{AdoptedEntry, CallsInside, TimedCall};
pub use conditions::DeviceReading;
pub use layers::{Layers, Occupant, Place};
pub use rows::{Generation, Row, Rows};
pub use statistics::Statistics;
pub use step_work::StepWork;
pub use steps::{StepRecord, StepTotals};
