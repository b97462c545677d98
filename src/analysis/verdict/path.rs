//! Walks the critical path back from the completion of a step.

use super::intervals::Interval;
use super::lanes::{Edge, Lanes, PLACEMENT_ERROR, Sample};
use super::records::Lane;
use super::waits::Wait;
use crate::analysis::names::NameId;

/// A shorter wait for the device cannot be told from chance.
const SHORTEST_WAIT: f64 = 500e-6;

/// What a stretch of the path was spent in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Spot {
    Timer(NameId),
    Sampled(NameId, Sample),
    /// On the loop's thread, in no span.
    BetweenSteps,
    /// On another thread or on a stream, in no span.
    OutsideSpans,
}

/// These are the fields of `Sides`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    Gpu,
    Host,
    /// With this card.
    Paced(usize),
}

impl Spot {
    /// What the edge's piece was spent in.
    pub fn before(edge: &Edge) -> Self {
        match edge.inside.zip(edge.sample) {
            Some((name, sample)) => Self::Sampled(name, sample),
            None => Self::inside(edge.inside, edge.lane == Lane::Loop),
        }
    }

    pub fn around(sample: Sample) -> Self {
        Self::inside(sample.around, sample.is_on_loop)
    }

    fn inside(name: Option<NameId>, is_on_loop: bool) -> Self {
        name.map_or(if is_on_loop { Self::BetweenSteps } else { Self::OutsideSpans }, Self::Timer)
    }
}

impl Side {
    /// The side of an edge's piece that no backlog on its own stream held up.
    pub fn keeping_pace(edge: &Edge) -> Self {
        edge.card.map_or(Self::Host, |card| Self::Paced(card as usize))
    }
}

pub struct Path<'a> {
    pub lanes: &'a Lanes,
    pub waits: &'a [Option<Wait>],
    pub follows_doubtful_waits: bool,
}

impl Path<'_> {
    /// Covers `window` once, from its end back, starting with what `lane` had reached by then.
    pub fn walk(&self, lane: Lane, window: Interval, mut visit: impl FnMut(Interval, Spot, Side)) {
        let (edges, mut now) = (&self.lanes.edges, window.end);
        let mut index = self.reached_by(lane, now);
        // Two edges that are microseconds apart may seem to wait for each other, so a wait is
        // followed only to an earlier edge than the last was.
        let mut last_release = f64::INFINITY;
        while let Some(current) = index.filter(|_| now > window.start) {
            let edge = &edges[current];
            let side = if edge.is_on_stream() { Side::Gpu } else { Side::keeping_pace(edge) };
            let from;
            (from, index) = match self.release_of(current) {
                Some(until) if edges[until].at < last_release.min(now + PLACEMENT_ERROR) => {
                    last_release = edges[until].at;
                    (last_release, Some(until))
                }
                _ => self.cause_of(current),
            };
            if from < now {
                visit(from.max(window.start)..now, self.spot_before(edge), side);
                now = from;
            }
        }
        if now > window.start {
            visit(window.start..now, Spot::BetweenSteps, Side::Host);
        }
    }

    fn reached_by(&self, lane: Lane, moment: f64) -> Option<usize> {
        // A stream's time may have been moved up, to keep its lane in order.
        let slack = if matches!(lane, Lane::Stream(_)) { PLACEMENT_ERROR } else { 0.0 };
        let (all, exact) = (self.lanes.indices_of(lane), self.lanes.first_after(lane, moment));
        let is_moved_up = self.lanes.edges[all.start..exact].last().is_none_or(|e| e.at < moment);
        let next = if is_moved_up { self.lanes.first_after(lane, moment + slack) } else { exact };
        next.checked_sub(1).filter(|index| all.contains(index))
    }

    fn release_of(&self, index: usize) -> Option<usize> {
        let wait = self.waits[index].filter(|wait| wait.is_certain || self.follows_doubtful_waits);
        Some(wait?.until)
    }

    /// For a piece with no wait: since when it held up its edge, and the edge that came before that.
    fn cause_of(&self, index: usize) -> (f64, Option<usize>) {
        let edge = &self.lanes.edges[index];
        match self.lanes.before(index) {
            // The stream had this edge in its queue when it reached the one before.
            Some(before) if edge.is_on_stream() && before.at > edge.recorded + PLACEMENT_ERROR => {
                (before.at, Some(index - 1))
            }
            _ if edge.is_on_stream() && edge.is_late() => (edge.recorded, Some(edge.on_thread)),
            _ if edge.is_on_stream() => (f64::INFINITY, Some(edge.on_thread)),
            Some(before) => (before.at, Some(index - 1)),
            None if edge.lane == Lane::Loop => (f64::NEG_INFINITY, None),
            // A thread's first span follows whatever the loop was doing when it started the thread.
            None => (edge.at, self.on_loop_after(edge.at)),
        }
    }

    fn on_loop_after(&self, moment: f64) -> Option<usize> {
        let next = self.lanes.first_after(Lane::Loop, moment);
        self.lanes.indices_of(Lane::Loop).contains(&next).then_some(next)
    }

    /// A worker in no span may have been waiting for a job that the loop handed over from the middle of
    /// a span, where there is no edge to see. In doubt, the time is therefore that span's.
    fn spot_before(&self, edge: &Edge) -> Spot {
        let may_have_waited = self.follows_doubtful_waits && edge.is_idle_worker();
        let on_loop = may_have_waited.then(|| self.on_loop_after(edge.at)).flatten();
        let giver = on_loop.map(|index| &self.lanes.edges[index]);
        Spot::before(giver.filter(|giver| giver.inside.is_some()).unwrap_or(edge))
    }

    /// Reports the times for which the loop's thread certainly synchronised with a stream.
    pub fn synchronisations(&self, mut visit: impl FnMut(Interval, Spot)) {
        for index in self.lanes.indices_of(Lane::Loop) {
            let Some(wait) = self.waits[index].filter(|wait| wait.is_synchronise) else { continue };
            let release = &self.lanes.edges[wait.until];
            let waited = self.lanes.occupied(index).start..release.at;
            if waited.end - waited.start >= SHORTEST_WAIT {
                visit(waited, Spot::before(&self.lanes.edges[index]));
            }
        }
    }
}
