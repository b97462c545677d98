//! What the aggregator asks of the thread that reads a stream's marks, and what it hears back.
//!
//! An *entry* is one enter of a span and its exit, with a *mark* for each. The reading thread is
//! told of an entry's begin and its end, and gives one answer for each end.

use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use crate::cuda::events::EventMark;
use crate::fault::Fault;
use crate::measurement::{Distances, Measurement};
use crate::process::UniqueId;

/// A point in a stream's work.
pub enum Mark {
    Event(EventMark),
    /// The beginning or the end of a window on another clock.
    Window {
        window: WindowId,
        recorded: Instant,
    },
}

/// Names one window among those of its clock.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WindowId(pub(crate) usize);

impl Mark {
    /// The host's time just before it recorded a start, or just after it recorded an end.
    pub fn recorded(&self) -> Instant {
        match self {
            Self::Event(EventMark { recorded, .. }) | Self::Window { recorded, .. } => *recorded,
        }
    }

    pub fn window(&self) -> Option<WindowId> {
        if let Self::Window { window, .. } = self { Some(*window) } else { None }
    }
}

/// Names a lane, on which marks happen in order. It is a stream's id, with the thread's number if
/// that stream is a different one on each thread.
pub type LaneKey = (i64, Option<usize>);

pub enum Command {
    Begin {
        entry: UniqueId,
        lane: LaneKey,
        /// Several telemetries may time one lane, and each is told only of its own marks.
        telemetry: UniqueId,
        start: Mark,
    },
    End {
        entry: UniqueId,
        lane: LaneKey,
        end: Mark,
        timeout: Timeout,
        reply: Sender<Answer>,
    },
    /// The entry will have no end, and wants no answer.
    Cancel {
        entry: UniqueId,
    },
    Query(Box<ProgressQuery>),
}

impl Command {
    /// Threads that share a stream may report their marks in another order than they recorded them.
    pub(crate) fn sort(commands: &mut [Self]) {
        commands.sort_by_key(|command| match command {
            Self::Begin { start: mark, .. } | Self::End { end: mark, .. } => Ok(mark.recorded()),
            Self::Cancel { .. } | Self::Query(_) => Err(()),
        });
    }
}

/// How long an entry waits for the device after its exit.
#[derive(Clone, Copy, Debug)]
pub struct Timeout {
    pub after: Duration,
    /// The wait begins again whenever its stream reaches a mark, so a long queue loses nothing.
    pub restarts_on_progress: bool,
}

impl Timeout {
    /// When to give up an entry that exited at one moment, on a lane that last moved at the other.
    pub fn deadline(self, exited: Instant, progress: Option<Instant>) -> Instant {
        progress.filter(|_| self.restarts_on_progress).map_or(exited, |at| at.max(exited))
            + self.after
    }
}

pub struct Answer {
    pub entry: UniqueId,
    pub outcome: Result<Measurement, Fault>,
    /// Another clock has none, since it measures only whole windows.
    pub distances: Option<Distances>,
}

/// Asks how far a lane is with the starts of these entries, and with those that were given up.
pub struct ProgressQuery {
    pub lane: LaneKey,
    pub starts: Vec<UniqueId>,
    pub asked: Instant,
    pub reply: Sender<StreamProgress>,
}

/// The reply to a `ProgressQuery`.
pub struct StreamProgress {
    pub lane: LaneKey,
    pub asked: Instant,
    /// When the host recorded the last of those marks that the lane has reached, and the first end or
    /// given-up mark that it has not been seen to reach.
    pub outcome: Result<(Option<Instant>, Option<Instant>), Fault>,
}
