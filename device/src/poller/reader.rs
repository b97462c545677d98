//! Reads the two marks of one entry: how long it took, and when that was on the host's clock.

use std::rc::Rc;
use std::time::Instant;

use super::anchors::Anchors;
use super::brackets::{Brackets, Estimate};
use crate::command::LaneKey;
use crate::cuda::driver::Driver;
use crate::cuda::events::{EventMark, EventStore, ensure_trusted_times};
use crate::fault::Fault;
use crate::measurement::Measurement;
use crate::process::UniqueId;

/// Beyond this, drift between the clocks matters, and an entry's end is placed on its own.
const SHORT_SECONDS: f64 = 0.25;
/// Within a short entry, the clocks drift apart by no more than this.
const DRIFT_WITHIN_SHORT: f64 = 25e-6;

pub struct StartMark {
    pub mark: EventMark,
    /// Its telemetry and its lane.
    pub owner: (UniqueId, LaneKey),
    placed: Option<Estimate>,
}

pub struct EndMark {
    /// The brackets may go on using it after its entry has been answered.
    pub mark: Rc<EventMark>,
    /// When it was last known not to have happened, and first known to have.
    pending: Option<Instant>,
    seen: Option<Instant>,
}

impl StartMark {
    pub fn new(mark: EventMark, owner: (UniqueId, LaneKey)) -> Self {
        Self { mark, owner, placed: None }
    }

    /// When the stream reached it, if it has been [placed early](MarkReader::place_early).
    pub fn reached(&self) -> Option<Instant> {
        self.placed.map(|(moment, _)| moment.instant)
    }
}

impl EndMark {
    pub fn new(mark: EventMark) -> Self {
        Self { mark: Rc::new(mark), pending: None, seen: None }
    }

    /// Whether it has been placed without an anchor before.
    pub fn is_bracketed(&self) -> bool {
        self.seen.is_some()
    }
}

/// Its methods need the context current, in relaxed capture mode.
pub struct MarkReader<'a> {
    driver: &'a Driver,
    events: &'a EventStore,
    anchors: Anchors,
    brackets: Brackets,
}

impl<'a> MarkReader<'a> {
    pub fn new(driver: &'a Driver, events: &'a EventStore) -> Self {
        Self { driver, events, anchors: Anchors::default(), brackets: Brackets::new() }
    }

    /// Takes a new anchor if one is due.
    pub fn tick(&mut self) -> Result<(), Fault> {
        self.anchors.tick(self.driver, self.events)
    }

    /// Returns `None` if the stream had not reached the end at `now`, which was before this call.
    pub fn measure(
        &mut self,
        start: &StartMark,
        end: &mut EndMark,
        now: Instant,
    ) -> Result<Option<Measurement>, Fault> {
        let events = self.events;
        // Only the query is sure to report that the work in between has failed.
        if !events.has_happened(&end.mark.event)? {
            end.pending = Some(now);
            return Ok(None);
        }
        let Some(seconds) = events.seconds_between(&start.mark.event, &end.mark.event)? else {
            return Ok(None);
        };
        // NVML may have reported Confidential Computing since the start mark.
        ensure_trusted_times()?;
        if seconds < 0.0 || !seconds.is_finite() {
            return Err(Fault::Backwards);
        }
        let places = self.place(start, end, seconds);
        Ok(Some(Measurement {
            seconds,
            entered: start.mark.recorded,
            ran: places.map(|[start, end]| (start.0, end.0)),
            placement_error: places.and_then(|[a, b]| a.1.into_iter().chain(b.1).reduce(f64::max)),
        }))
    }

    fn place(
        &mut self,
        start: &StartMark,
        end: &mut EndMark,
        seconds: f64,
    ) -> Option<[Estimate; 2]> {
        let (events, is_short) = (self.events, seconds <= SHORT_SECONDS);
        let anchored = |moment| (moment, None);
        let began =
            start.placed.or_else(|| self.anchors.place_start(events, &start.mark).map(anchored));
        let ended = match began {
            Some((began, None)) if is_short => began.plus(seconds).map(anchored),
            _ if is_short => None,
            _ => self.anchors.place(events, &end.mark).map(anchored),
        };
        if let (Some(began), Some(ended)) = (began, ended) {
            return Some([began, ended]);
        }

        let seen = *end.seen.get_or_insert_with(Instant::now);
        let pending = end.pending.unwrap_or(start.mark.recorded);
        let bracketed_end = self.brackets.place_end(events, &end.mark, pending, seen);
        let began = began.or_else(|| self.brackets.place_start(events, &start.mark, seen))?;
        let ended = if is_short {
            (began.0.plus(seconds)?, began.1.map(|error| error + DRIFT_WITHIN_SHORT))
        } else {
            ended.or(bracketed_end)?
        };
        Some([began, ended])
    }

    /// Places the start of a long entry without waiting for its end, since anchors expire.
    pub fn place_early(&mut self, start: &mut StartMark) -> Result<(), Fault> {
        if start.placed.is_none() && self.events.has_happened(&start.mark.event)? {
            let anchored = self.anchors.place_start(self.events, &start.mark).map(|at| (at, None));
            start.placed = anchored
                .or_else(|| self.brackets.place_start(self.events, &start.mark, Instant::now()));
        }
        Ok(())
    }

    /// Gives back the brackets' event, and returns the anchors for the caller to stop. It does not call
    /// the driver.
    pub fn take_anchors(&mut self) -> Anchors {
        self.brackets.forget(self.events);
        std::mem::take(&mut self.anchors)
    }
}
