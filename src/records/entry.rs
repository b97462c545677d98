//! The record of an *entry*: one enter of a span, and its exit. A future has one for each poll.

use std::ops::Range;
use std::sync::Arc;
use std::thread::Thread;
use std::time::Instant;

use crate::analysis::{Lane, NameId, Throttle};
use crate::base::{Untimed, Values};
use crate::device::{Device, LaneKey, Measurement, StreamLabel};
use crate::stats::StepWork;
use crate::usage::{EntryTime, LabelScope};

/// A report names at most this many spans around an entry: the innermost ones.
const ENCLOSING_KEPT: usize = 8;

/// Consumers get this at each exit, on the span's thread. If the outcome is then
/// [`Pending`](Outcome::Pending), they get it again from the aggregator with the device's answer.
pub struct FinishedEntry {
    pub position: Position,
    /// When the host entered the span and left it.
    pub host: Range<Instant>,
    /// The step that it gave GPU work to, which is not complete for as long as this is held.
    pub step: Option<Arc<StepWork>>,
    pub labels: Option<Arc<LabelScope>>,
    pub details: Option<Arc<EntryDetails>>,
    pub outcome: Outcome,
}

#[expect(clippy::large_enum_variant, reason = "most entries are measured, and none is stored")]
pub enum Outcome {
    /// It was on no stream.
    OnHost,
    /// Its time is told by another record: it is a step's own, or inside an entry of the same span.
    Covered,
    /// It stands for a future's time from its first poll to its last, which an async step waits for.
    Suspended,
    /// It was on a stream, and lacks a mark. There is no reason if it was not even tried, because an
    /// earlier entry of its span had failed.
    Unrecorded(Option<Untimed>),
    /// Both its marks are recorded.
    Pending,
    /// The device gave no time for its marks.
    Unanswered(Untimed),
    Measured(DeviceTime),
}

pub struct DeviceTime {
    pub stream: Arc<StreamLabel>,
    pub device: Arc<Device>,
    pub lane: LaneKey,
    pub measurement: Measurement,
    /// This is `None` if no reading of the device covers the entry.
    pub throttle: Option<Throttle>,
    pub parts: EntryTime,
}

/// What only a timeline needs of an entry.
pub struct EntryDetails {
    pub name: Arc<str>,
    pub step: Option<i64>,
    pub thread: Thread,
    /// The span's fields, as they were at the exit.
    pub fields: Values,
}

/// Where in the program an entry was made.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub name: NameId,
    /// The [number](crate::base::thread_number) of its thread, and whether that was running a step.
    pub thread: usize,
    pub is_in_loop: bool,
    /// How many spans its thread was inside already.
    pub depth: u16,
    /// The innermost of those come first, and only as many as `depth` mean anything.
    pub enclosing: [NameId; ENCLOSING_KEPT],
    pub step: Option<i64>,
    /// The span has a `gpu.stream` field, and did not just inherit the stream.
    pub has_own_stream: bool,
    /// It is an adopted entry that stands for so many, of which the others were not timed.
    pub sampled_one_in: Option<u32>,
}

impl Position {
    /// What an entry that is made inside this one starts from.
    pub fn one_deeper(mut self) -> Self {
        self.enclosing.rotate_right(1);
        self.enclosing[0] = self.name;
        Self { depth: self.depth.saturating_add(1), ..self }
    }

    pub fn lane(&self) -> Lane {
        if self.is_in_loop { Lane::Loop } else { Lane::Thread(self.thread) }
    }

    /// The spans around it, the innermost first.
    pub fn enclosing(&self) -> &[NameId] {
        &self.enclosing[..ENCLOSING_KEPT.min(self.depth.into())]
    }
}
