//! Measures the stretches between the marks of entries that overlap on one lane.
//!
//! Whose time a stretch is depends on which entries were open in it, and the aggregator decides that.
//! An entry that overlaps no other costs no further call of the driver.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use crate::cuda::events::{EventMark, EventStore};
use crate::measurement::Distances;
use crate::process::UniqueId;

/// The unanswered entries of one telemetry on one lane.
#[derive(Default)]
pub struct LaneMarks {
    /// Those whose start has not been reported, by when it was recorded.
    unreported: VecDeque<(Instant, UniqueId)>,
    /// Those that were open at `last_end`, which is kept for as long as there are any.
    open: Vec<UniqueId>,
    last_end: Option<Rc<EventMark>>,
}

impl LaneMarks {
    pub fn add_start(&mut self, entry: UniqueId, recorded: Instant) {
        let at = self.unreported.partition_point(|&(other, _)| other <= recorded);
        self.unreported.insert(at, (recorded, entry));
    }

    pub fn is_empty(&self) -> bool {
        self.unreported.is_empty() && self.open.is_empty()
    }

    /// Takes the end of `entry`, which has happened. Needs the context current, in relaxed capture mode.
    pub fn measure<'a>(
        &mut self,
        events: &EventStore,
        entry: UniqueId,
        end: &Rc<EventMark>,
        start_of: impl Fn(UniqueId) -> Option<&'a EventMark>,
    ) -> Distances {
        // Two threads' marks may have happened in another order than their host times say.
        let since = |mark: &EventMark| events.distance(&mark.event, &end.event);
        let since_last_end = self.last_end.as_deref().and_then(since);
        self.forget(events, entry);

        let (mut since_starts, mut at) = (Vec::new(), 0);
        while let Some(&(_, other)) = self.unreported.get(at).filter(|own| own.0 < end.recorded) {
            match start_of(other).and_then(since).filter(|&seconds| seconds >= 0.0) {
                Some(seconds) => {
                    since_starts.push((other, seconds));
                    self.open.push(other);
                    self.unreported.remove(at);
                }
                None => at += 1,
            }
        }
        let is_latest = since_last_end.is_none_or(|seconds| seconds >= 0.0);
        if !self.open.is_empty() && (is_latest || self.last_end.is_none()) {
            self.release_last_end(events);
            self.last_end = Some(end.clone());
        }
        Distances { since_last_end: since_last_end.map(|seconds| seconds.max(0.0)), since_starts }
    }

    /// The entry has been answered or cancelled. This calls nothing.
    pub fn forget(&mut self, events: &EventStore, entry: UniqueId) {
        if let Some(at) = self.open.iter().position(|&other| other == entry) {
            self.open.swap_remove(at);
        } else if let Some(at) = self.unreported.iter().position(|&(_, other)| other == entry) {
            self.unreported.remove(at);
        }
        if self.open.is_empty() {
            self.release_last_end(events);
        }
    }

    /// Gives back its event, unless its entry or the brackets still have it.
    pub fn release_last_end(&mut self, events: &EventStore) {
        events.give_back(self.last_end.take().and_then(Rc::into_inner).map(|mark| mark.event));
    }
}
