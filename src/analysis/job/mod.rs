//! The summaries of a job's ranks, side by side.

mod findings;
mod gap;
mod imbalance;
mod lineup;
mod merger;
mod phases;
mod report;
mod spread;
mod stages;
mod stragglers;
mod waiting;

pub use gap::Gap;
pub use imbalance::Imbalance;
pub use lineup::BlindSpot;
pub use merger::Merger;
pub use spread::Spread;
pub use stragglers::Straggler;
pub use waiting::Waiting;

use serde::Serialize;

use super::{Distribution, Summary};

/// A job's ranks, merged by timer name; from [`Merger::finish`]. `Display` prints a report.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Job {
    /// The ranks that were there, in order.
    pub ranks: Vec<RankSummary>,
    /// The ranks of each pipeline stage. It is empty for a job that is no pipeline.
    ///
    /// Unless they are [declared](Merger::stages), stages are found from the timers that ranks have. Either
    /// all ranks have timers for transfers, such as `forward_send` and `recv_backward`, and not the same
    /// ones; or the first and the last stage have several ranks, and each has timers of its own. Middle
    /// stages with the same timers are taken to be as wide as the first.
    pub stages: Vec<Vec<u32>>,
    /// One for each name that any rank has, the longest total first.
    pub timers: Vec<JobTimer>,
    /// The sum of those ranks' rates, if any counts items.
    pub items_per_second: Option<f64>,
    /// The ranks that hold the others up, the worst first. It is empty for a healthy job.
    pub stragglers: Vec<Straggler>,
    /// The pipeline stages that have more work than the others. Their ranks are no stragglers for that.
    pub imbalance: Option<Imbalance>,
    /// How long ranks wait for each other, if that is 5% of a step or more.
    pub waiting: Option<Waiting>,
    /// If no rank or stage is named, why one could be slow all the same.
    pub blind_spot: Option<BlindSpot>,
    /// Whatever was missing or did not fit together.
    pub gaps: Vec<Gap>,
}

/// One rank of a [`Job`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RankSummary {
    /// Its number in the job.
    pub rank: u32,
    /// Its statistics, with no recent rate.
    pub summary: Summary,
}

/// The spans of one name, on all the ranks that have any.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobTimer {
    /// The spans' name.
    pub name: String,
    /// Each rank's total host time.
    pub host: Option<Spread>,
    /// Each rank's total GPU time.
    pub gpu: Option<Spread>,
    /// The host times of all ranks' spans together.
    pub host_spans: Option<Distribution>,
    /// Likewise for GPU times.
    pub gpu_spans: Option<Distribution>,
}

impl Job {
    /// The timer called `name`.
    pub fn timer(&self, name: &str) -> Option<&JobTimer> {
        self.timers.iter().find(|timer| timer.name == name)
    }

    /// Any figure across the ranks that have it, as in
    /// `job.across(|rank| Some(rank.devices.first()?.temperature?.max))`.
    pub fn across(&self, mut figure: impl FnMut(&Summary) -> Option<f64>) -> Option<Spread> {
        Spread::of(self.ranks.iter().filter_map(|rank| Some((rank.rank, figure(&rank.summary)?))))
    }
}
