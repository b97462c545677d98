//! What the aggregator knows of one stream's progress. `Builder::stall_after` has the rules.
//!
//! A stream reaches its marks in the order in which they were recorded. So one moment, the host's
//! time of the latest mark that it is known to have reached, says how far it is with every entry.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::status::{SpanProgress, StreamStatus};
use crate::aggregator::entries::PendingEntry;
use crate::device::{Probe, StreamLabel, StreamProgress};
use crate::records::Position;

/// A poller that has not answered in this time is blocked in the driver.
const ANSWER_WITHIN: Duration = Duration::from_millis(400);
/// How many entries that have timed out are still remembered, for each stream: the oldest.
const GIVEN_UP_KEPT: usize = 4096;

/// An entry, and when the host recorded its marks.
#[derive(Clone, Copy)]
pub struct Marks {
    pub position: Position,
    pub entered: Instant,
    pub exited: Option<Instant>,
}

/// The entry that a stream is at.
#[derive(Clone, Copy)]
pub struct Front {
    pub entry: Marks,
    /// When the host recorded the first mark that is not known to be reached, if there is one.
    pub unreached: Option<Instant>,
}

pub struct LaneWatch {
    pub label: Arc<StreamLabel>,
    pub probe: Probe,
    pub front: Option<Front>,
    /// This counts only the time in which this process ran, and had something to wait for.
    pub quiet: Duration,
    /// The stall that has been reported, until the stream moves.
    pub stall: Option<StreamStatus>,
    pub has_moved: bool,
    /// When the query was asked that is still open, and the last one that was answered.
    pub asked: Option<Instant>,
    pub answered: Option<Instant>,
    /// The poller still holds marks of ours, which it lets go of only when asked.
    pub has_marks_held: bool,
    reached: Option<Instant>,
    given_up: VecDeque<(Marks, Instant)>,
}

impl Marks {
    pub fn of(entry: &PendingEntry) -> Self {
        Self { position: entry.position, entered: entry.entered, exited: entry.exited() }
    }

    pub fn describe(
        &self,
        stream: &StreamLabel,
        progress: SpanProgress,
        names: &[Arc<str>],
    ) -> Option<StreamStatus> {
        let (device, Position { name, step, .. }) = (stream.device()?, self.position);
        let enclosing = self.position.enclosing().iter().rev();
        Some(StreamStatus {
            stream: stream.id(),
            stream_name: stream.name().map(|name| name.to_string()),
            device: device.number(),
            device_id: device.id().to_string(),
            span: names[name.index()].to_string(),
            enclosing: enclosing.map(|name| names[name.index()].to_string()).collect(),
            step,
            progress,
            quiet_for: 0.0,
            is_stalled: false,
            raises_alert: false,
        })
    }
}

impl LaneWatch {
    pub fn new(entry: &PendingEntry) -> Self {
        Self {
            label: entry.stream.label.clone(),
            probe: entry.stream.probe(entry.lane),
            front: None,
            quiet: Duration::ZERO,
            stall: None,
            has_moved: false,
            asked: None,
            answered: None,
            has_marks_held: false,
            reached: None,
            given_up: VecDeque::new(),
        }
    }

    /// The stream has reached the mark that the host recorded at this moment.
    pub fn advance(&mut self, recorded: Instant) {
        if self.reached < Some(recorded) {
            (self.reached, self.has_moved) = (Some(recorded), true);
        }
    }

    /// Whether the stream has a mark that it has not been seen to reach.
    pub fn is_waiting(&self) -> bool {
        self.front.is_some_and(|front| front.unreached.is_some())
    }

    pub fn given_up(&self) -> impl Iterator<Item = Marks> {
        self.given_up.iter().map(|&(entry, _)| entry)
    }

    pub fn is_unanswered(&self) -> bool {
        self.asked.is_some_and(|asked| asked.elapsed() > ANSWER_WITHIN)
    }

    pub fn has_reached(&self, recorded: Instant) -> bool {
        self.reached >= Some(recorded)
    }

    /// The entry's span goes without its GPU time, but the stream still has the work.
    pub fn remember(&mut self, entry: Marks) {
        self.has_marks_held = true;
        if self.given_up.len() < GIVEN_UP_KEPT {
            self.given_up.push_back((entry, Instant::now()));
        }
    }

    pub fn take_progress(&mut self, progress: StreamProgress) {
        (self.asked, self.answered) = (None, Some(progress.asked));
        let Ok((reached, first_held)) = progress.outcome else {
            // The context has failed, which has a warning of its own.
            self.has_marks_held = false;
            return self.given_up.clear();
        };
        self.has_marks_held = first_held.is_some();
        // An end that the poller no longer holds has been reached.
        let known = self.given_up.iter().filter(|&&(_, given_up_at)| given_up_at < progress.asked);
        let ends = known.filter_map(|(entry, _)| entry.exited);
        let last_end = ends.filter(|&end| first_held.is_none_or(|held| end < held)).max();
        if let Some(recorded) = reached.max(last_end) {
            self.advance(recorded);
        }
    }

    /// Finds the front among the lane's `pending` entries and those that were given up.
    pub fn find_front(&mut self, pending: impl Iterator<Item = Marks>) {
        let reached = self.reached;
        self.given_up.retain(|(entry, _)| entry.exited > reached);
        let all = pending.chain(self.given_up());
        let fronts = all.filter_map(|entry| {
            let mut marks = [entry.entered].into_iter().chain(entry.exited);
            let unreached = marks.find(|&recorded| !self.has_reached(recorded));
            (unreached.is_some() || entry.exited.is_none()).then_some(Front { entry, unreached })
        });
        // With every mark reached, the stream is in the innermost of the open entries.
        self.front = fronts.min_by_key(|front| {
            (front.unreached.is_none(), front.unreached, std::cmp::Reverse(front.entry.entered))
        });
    }

    pub fn describe(&self, names: &[Arc<str>]) -> Option<StreamStatus> {
        let Front { entry, unreached } = self.front?;
        let progress = match unreached {
            None => SpanProgress::Open,
            Some(_) if self.is_unanswered() => SpanProgress::Unknown,
            Some(_) if self.has_reached(entry.entered) => SpanProgress::Running,
            Some(recorded) if self.answered > Some(recorded) => SpanProgress::Queued,
            Some(_) => SpanProgress::Unknown,
        };
        let (quiet_for, is_stalled) = (self.quiet.as_secs_f64(), self.stall.is_some());
        Some(StreamStatus {
            quiet_for,
            is_stalled,
            raises_alert: self.stall.as_ref().is_some_and(|stall| stall.raises_alert),
            ..entry.describe(&self.label, progress, names)?
        })
    }
}
