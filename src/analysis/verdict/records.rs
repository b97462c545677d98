//! What the judge is told. Times are in seconds since telemetry started.

use std::num::NonZeroU32;

use smallvec::SmallVec;

use super::intervals::{Interval, length};
use crate::analysis::names::NameId;
use crate::analysis::throttle::Throttle;
use crate::device::LaneKey;

pub enum Record {
    Entry(Entry),
    Step(CompletedStep),
    /// The GPU had work from this time on the host that could not be placed, so it would pass for
    /// idle time.
    Blind(Interval),
    /// Only some spans were timed on the GPU, by the user's choice.
    Partial(Interval),
    #[cfg_attr(not(feature = "nvml"), allow(dead_code))]
    Utilization(Utilization),
}

/// Something on which span edges happen one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// Whichever thread runs the steps. An async step may move from one to another.
    Loop,
    Thread(usize),
    Stream(LaneKey),
}

/// One enter of a span, and its exit.
#[derive(Clone)]
pub struct Entry {
    pub name: NameId,
    pub thread: Lane,
    /// Of the entries that are open at a moment, the deepest is the one that the time belongs to.
    pub depth: u16,
    pub host: Interval,
    pub device: Option<OnDevice>,
    /// The user's number for its step.
    pub step: Option<i64>,
    /// It is an adopted call that stands for so many.
    pub sampled_one_in: Option<NonZeroU32>,
}

/// When a stream reached the two marks of an entry.
#[derive(Clone)]
pub struct OnDevice {
    pub stream: LaneKey,
    pub ordinal: usize,
    pub ran: Interval,
    /// This is `None` if no reading of the device covers the entry.
    pub throttle: Option<Throttle>,
}

/// A step that has ended on the host, and whose work has finished on the GPU.
#[derive(Clone)]
pub struct CompletedStep {
    /// Its thread, whose spans between steps are part of the loop. An async step shares its threads
    /// with other tasks, and has none.
    pub thread: Option<usize>,
    /// Where and when the last of its work ended.
    pub last_lane: Lane,
    pub completed: f64,
    /// The time since the completion before it, less pauses. Steps' windows never overlap.
    pub windows: SmallVec<[Interval; 1]>,
    /// It began while another step was open.
    pub overlaps: bool,
    /// The GPU was never seen to finish it.
    pub is_unfinished: bool,
}

impl CompletedStep {
    pub fn seconds(&self) -> f64 {
        self.windows.iter().map(length).sum()
    }
}

impl Entry {
    pub fn on_host(name: NameId, thread: Lane, depth: u16, host: Interval) -> Self {
        Self { name, thread, depth, host, device: None, step: None, sampled_one_in: None }
    }

    pub fn end(&self) -> f64 {
        self.device.as_ref().map_or(self.host.end, |device| device.ran.end.max(self.host.end))
    }
}

/// One of NVML's samples of a card on which this process has a stream. Active time rests on these too.
///
/// A card's samples come in order, up to a few seconds after their periods, which do not overlap.
/// There are gaps where NVML gave none.
#[derive(Clone, Debug)]
pub struct Utilization {
    /// CUDA's number for the card.
    pub ordinal: usize,
    /// In seconds since telemetry started. The work may have been up to [`Self::LAG`] earlier.
    pub period: Interval,
    /// The part of the period in which any process's kernel ran, in whole percents. Copies do not count.
    pub fraction: f64,
    /// Another process used the card then, or may have.
    pub has_other_process: bool,
}

impl Utilization {
    /// NVML does not promise when it stamps a sample, so work may show in one that is this much later.
    pub const LAG: f64 = 1.0;
    /// A `fraction` of whole percents may be this far off.
    pub const ROUNDING: f64 = 0.01;
}
