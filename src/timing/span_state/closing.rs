//! What becomes of a span's state as it closes: its host time is counted, and the rest is sent on.

use std::time::Instant;

use super::SpanState;
use crate::analysis::{Entry, Lane};
use crate::stats::Generation;
use crate::timing::annotations::{Annotations, Facts};
use crate::timing::cost::CostLinks;
use crate::timing::fields::Place;
use crate::timing::hand_over::Ticket;
use crate::timing::message::{Closed, HostTime};
use crate::timing::position::Position;
use crate::timing::recorder::Recorder;
use crate::timing::their_span::{Identity, Ids, TheirSpan};

/// A closed span's host time, as in [`HostTime`].
#[derive(Clone, Copy)]
pub struct Counted {
    seconds: f64,
    generation: Option<Generation>,
}

impl SpanState {
    /// Its ids, if the application exports it and it is to have a child.
    #[inline]
    pub fn ids_for_child(&self) -> Option<Ids> {
        let Identity::Sampled(ids) = self.identity else { return None };
        (self.annotations.facts.entries > 0 || self.annotations.is_request).then_some(ids)
    }

    #[inline(always)]
    pub fn take_their_span(&mut self, ids: Ids) -> TheirSpan {
        let name = self.annotations.name.take().unwrap_or_else(|| self.row.name.clone());
        TheirSpan { ids, name, facts: self.take_facts() }
    }

    /// This is for the caller to drop once it holds no lock, since it may be a stream's last holder.
    #[inline]
    pub fn take_place(&mut self) -> Option<Place> {
        self.place.take()
    }

    #[inline]
    pub fn take_ticket(&mut self) -> Ticket {
        let (name, mut source) = (self.annotations.name.take(), self.annotations.source.take());
        if self.has_repeated_a_field
            && let Some(source) = &mut source
        {
            source.latest = self.values.take().map(Box::new);
        }
        let (facts, untimed) = (self.take_facts(), self.untimed());
        let annotations = Annotations { source, name, facts, untimed, ..self.annotations };
        Ticket { annotations, awaited_as: self.awaited_as() }
    }

    #[inline]
    fn take_facts(&mut self) -> Facts {
        let own = &mut self.annotations.facts;
        let facts = Facts { stream: own.stream.take(), memory: own.memory.take(), ..*own };
        self.complete(facts)
    }

    /// An async step waits for a future between that future's polls too.
    #[cold]
    fn record_suspension(&self, recorder: &Recorder) -> Option<()> {
        let ((since, depth), until) = self.suspended.zip(self.last_exit)?;
        self.step
            .as_ref()?
            .work
            .upgrade()
            .filter(|step| step.is_async && self.own_step.is_none())?;
        let clock = &recorder.statistics.clock;
        recorder.statistics.activity.add_entry(Entry {
            name: self.row.id,
            thread: Lane::Loop,
            depth: Position::verdict_depth(depth) - 1,
            host: clock.wall_time_at(since)..clock.wall_time_at(until),
            device: None,
        });
        Some(())
    }

    /// Counts the span's host time.
    #[inline]
    pub fn count(&self, recorder: &Recorder) -> Counted {
        // The exported span also ends at its last exit, however long a handle outlives that. Only a
        // request is held, and not entered, while its work is done.
        let end = self.last_exit.filter(|_| !self.annotations.is_request);
        let seconds = (end.unwrap_or_else(Instant::now) - self.created).as_secs_f64();
        let is_on_a_stream = self.annotations.facts.entries > 0;
        let opened = self.is_counted.then_some(self.created);
        recorder.record_bytes(&self.row, self.bytes, self.is_counted);
        if self.suspended.is_some() {
            self.record_suspension(recorder);
        }
        let generation = recorder.record_host(&self.row, opened, seconds, is_on_a_stream);
        Counted { seconds, generation }
    }

    /// Returns what is needed to count the rest.
    #[inline(always)]
    pub fn close(self: Box<Self>, counted: Counted, is_exported: bool) -> Closed {
        let host = HostTime {
            generation: counted.generation,
            seconds: counted.seconds,
            untimed: self.untimed(),
            is_on_a_stream: self.annotations.facts.entries > 0,
            row: self.row,
            step: self.own_step.or(self.step.and_then(|step| step.record.upgrade())),
            labels: self.labels,
        };
        let (entries, shares, lacks_a_share) = (self.entries_sent, self.shares, self.lacks_a_share);
        // Taken apart, the links go straight to where the result is wanted.
        let (requests, CostLinks { inner, parent, is_in_parents_time }) =
            (self.requests, self.cost);
        let cost = CostLinks { inner, parent, is_in_parents_time };
        Closed { host, entries, shares, lacks_a_share, requests, is_exported, cost }
    }
}
