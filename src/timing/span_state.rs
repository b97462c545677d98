//! What the application's threads keep of an open span, in the registry.
//!
//! None of our threads ever sees it. When the span closes, it becomes a message and a ticket.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Instant;

use opentelemetry::trace::SpanContext;

use super::annotations::Annotations;
use super::fields::{Fields, Place};
use super::hand_over::{Listing, Ticket};
use super::message::{Closed, HostTime, MAX_LISTED_REQUESTS, Requests};
use super::recorder::Recorder;
use super::span_stack::InStep;
use crate::base::{UniqueId, Untimed, Values, lock};
use crate::summary::{Clock, Row, StepRecord};
use crate::sys::Origin;

/// The registry's extension of a span that is a timer.
pub struct Timer {
    /// The layer that made it, as in `Key`.
    pub layer: usize,
    pub origin: Origin,
    /// The extensions have a lock too, but a forked child could not try that one without waiting.
    pub state: Mutex<SpanState>,
}

impl Timer {
    pub fn lock(&self) -> MutexGuard<'_, SpanState> {
        lock(&self.state)
    }
}

pub struct SpanState {
    pub row: Arc<Row>,
    /// A span that began during a pause is in the metrics but not in the summary.
    pub is_counted: bool,
    created: Instant,
    /// Only a step's verdict needs the first entry's time.
    first_entry: Option<Instant>,
    pub last_exit: Option<Instant>,
    was_entered: bool,
    /// The span's own `gpu.stream`. Without one, it inherits.
    pub place: Option<Place>,
    pub step: Option<InStep>,
    /// A step's own span keeps the step incomplete from its start.
    own_step: Option<Arc<StepRecord>>,
    is_the_step: bool,
    bytes: [u64; 2],
    pub tracks_memory: bool,
    #[cfg(feature = "nvtx")]
    pub style: crate::sys::nvtx::Style,
    /// The span's fields, for our own console.
    pub values: Values,
    pub annotations: Annotations,
    /// The span gets an id once it has anything to tell the aggregator.
    id: Option<UniqueId>,
    entries_sent: u64,
    /// These three are as in [`Closed`].
    pub requests: Requests,
    pub shares: u64,
    pub lacks_a_share: bool,
    pub listing: Option<Listing>,
}

impl SpanState {
    pub fn open(recorder: &Recorder, name: &str, step: Option<InStep>) -> Self {
        let (row, created) = (recorder.row(name), Instant::now());
        let is_counted = !recorder.statistics.clock.is_paused();
        if is_counted {
            row.open(created);
        }
        Self {
            row,
            is_counted,
            created,
            first_entry: None,
            last_exit: None,
            was_entered: false,
            place: None,
            step,
            own_step: None,
            is_the_step: false,
            bytes: [0; 2],
            tracks_memory: false,
            #[cfg(feature = "nvtx")]
            style: Default::default(),
            values: Values::default(),
            annotations: Annotations::default(),
            id: None,
            entries_sent: 0,
            requests: Requests::default(),
            shares: 0,
            lacks_a_share: false,
            listing: None,
        }
    }

    /// Makes this span a step of its own.
    pub fn begin_step(&mut self, recorder: &Recorder, number: i64) {
        self.is_the_step = true;
        self.own_step =
            self.is_counted.then(|| recorder.statistics.steps.begin(number.unsigned_abs()));
        let record = self.own_step.as_ref().map_or_else(Weak::new, Arc::downgrade);
        self.step = Some(InStep { number, epoch: None, record });
    }

    /// Takes what the span's creation, or a later `record`, said.
    pub fn update(&mut self, recorder: &Recorder, fields: &mut Fields) {
        if let Some(name) = &fields.name {
            let former = std::mem::replace(&mut self.row, recorder.row(name));
            if self.is_counted {
                former.forget(self.created);
                self.row.open(self.created);
            }
        }
        if let Some(place) = fields.place.take() {
            self.annotations.is_host_only = matches!(place, Place::Host);
            self.place = Some(place);
        }
        if let Some(number) = fields.step {
            self.step.get_or_insert_default().number = number;
        }
        if let Some(step) = &mut self.step {
            step.epoch = fields.epoch.or(step.epoch);
        }
        self.bytes = [0, 1].map(|way| fields.bytes[way].unwrap_or(self.bytes[way]));
        self.tracks_memory = fields.tracks_memory.unwrap_or(self.tracks_memory);
        self.annotations.unsigned.include(fields.unsigned);
        #[cfg(feature = "nvtx")]
        self.style.update(std::mem::take(&mut fields.style));
        if let Some((field, expected)) = fields.misused {
            let message = format_args!("the span field {field} is ignored unless it is {expected}");
            recorder.notices.once("fields", field, message);
        }
    }

    /// Returns whether this is the span's first entry.
    pub fn enter(&mut self, outer_step: Option<&InStep>) -> bool {
        if self.step.is_none() {
            self.step = outer_step.cloned();
        }
        if self.step.is_some() {
            self.first_entry.get_or_insert_with(Instant::now);
        }
        !std::mem::replace(&mut self.was_entered, true)
    }

    pub fn id(&mut self) -> UniqueId {
        *self.id.get_or_insert_with(UniqueId::next)
    }

    /// Counts an entry at `place`, and returns the span's id if that entry is to be timed.
    pub fn add_entry(&mut self, place: &Place) -> Option<UniqueId> {
        if matches!(place, Place::Host) || self.annotations.untimed.is_some() {
            return None;
        }
        if self.annotations.entries == 0 {
            self.annotations.stream = place.stream().map(|stream| stream.label.clone());
        }
        self.annotations.entries += 1;
        Some(self.id())
    }

    pub fn cancel_entry(&mut self) {
        self.annotations.entries -= 1;
        self.annotations.stream.take_if(|_| self.annotations.entries == 0);
    }

    /// Notes whether an entry went to the aggregator.
    pub fn end_entry(&mut self, outcome: Result<(), Untimed>) {
        self.entries_sent += u64::from(outcome.is_ok());
        self.annotations.untimed = self.annotations.untimed.or(outcome.err());
    }

    /// Why the span's GPU time cannot be complete. An entry has neither a reason nor an end if it
    /// was still open as its thread's locals were destroyed.
    fn untimed(&self) -> Option<Untimed> {
        let has_open_entry = self.annotations.entries > self.entries_sent;
        self.annotations.untimed.or(has_open_entry.then_some(Untimed::Timeout))
    }

    /// The span's id, if the aggregator has or will have results for it or from it.
    pub fn awaited_as(&self) -> Option<UniqueId> {
        self.id.filter(|_| self.entries_sent > 0 || self.shares > 0 || !self.requests.is_empty())
    }

    /// Returns `None` if there is nothing to add to the exported span.
    pub fn ticket(&self) -> Option<Ticket> {
        let step = self.step.as_ref().map(|step| (step.number, step.epoch));
        let (annotations, awaited_as) = (
            Annotations { step, untimed: self.untimed(), ..self.annotations.clone() },
            self.awaited_as(),
        );
        (!annotations.is_empty() || awaited_as.is_some())
            .then_some(Ticket { annotations, awaited_as })
    }

    /// Brings the span's listed ticket up to date. It is first listed when `exported` is given.
    pub fn list(&mut self, exported: Option<&SpanContext>) {
        if let Some((ticket, listing)) = self.ticket().zip(self.listing.as_mut()) {
            listing.update(exported, ticket);
        }
    }

    /// Counts the span's host time, and returns what is needed to count the rest.
    pub fn close(&mut self, recorder: &Recorder, is_exported: bool) -> Closed {
        // The exported span also ends at its last exit, however long a handle outlives that.
        let seconds = (self.last_exit.unwrap_or_else(Instant::now) - self.created).as_secs_f64();
        let is_on_a_stream = self.annotations.entries > 0;
        recorder.report(&self.row, Clock::Host, seconds);
        recorder.record_bytes(&self.row, self.bytes, self.is_counted);
        if self.lacks_a_share {
            let message = format_args!(
                "requests have no share of GPU time: unfinished batches already list \
                 {MAX_LISTED_REQUESTS} of them"
            );
            recorder.notices.once("batches", "listed", message);
        }
        // The registry may drop this state much later, and a flush promises that the stream is free.
        self.place = None;
        let host = HostTime {
            row: self.row.clone(),
            generation: self
                .is_counted
                .then(|| self.row.close(self.created, seconds, is_on_a_stream)),
            seconds,
            interval: self.first_entry.zip(self.last_exit),
            step: self.own_step.take().or_else(|| self.step.as_ref()?.record.upgrade()),
            is_the_step: self.is_the_step,
            is_on_a_stream,
            untimed: self.untimed(),
        };
        let (entries, shares, lacks_a_share) = (self.entries_sent, self.shares, self.lacks_a_share);
        Closed {
            host,
            entries,
            shares,
            lacks_a_share,
            requests: std::mem::take(&mut self.requests),
            is_exported,
        }
    }
}
