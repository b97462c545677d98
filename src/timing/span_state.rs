//! What the application's threads keep of an open span.
//!
//! None of our threads sees it before shutdown. When the span closes, it becomes a message and a ticket.

use std::sync::{Arc, Weak};
use std::time::Instant;

use opentelemetry::trace::SpanContext;
use tracing::Metadata;
use tracing::span::Id;

use super::annotations::{Annotations, Facts};
use super::cost::{CostLinks, CostSum};
use super::dial::Turn;
use super::fields::{Fields, Place, UnsignedFields};
use super::hand_over::{Listing, Ticket};
use super::labels::{LabelScope, LabelValues};
use super::message::{Closed, HostTime, Requests};
use super::position::Position;
use super::recorder::Recorder;
use super::slices::SliceLabel;
use super::span_stack::{Frame, InStep, Key, SpanStack};
use super::their_span::{Identity, TheirSpan};
use crate::base::names::{STEP, TARGET};
use crate::base::{UniqueId, Untimed, Values};
use crate::summary::{Entry, Lane, OTHER_NAMES, Row, StepRecord, StepWork};

pub struct SpanState {
    pub row: Arc<Row>,
    /// A span that began during a pause is in the metrics but not in the summary.
    pub is_counted: bool,
    pub created: Instant,
    /// When it first left a step's thread only to be entered again, as a future is, and how deep.
    suspended: Option<(Instant, u16)>,
    pub last_exit: Option<Instant>,
    pub was_entered: bool,
    /// The span's own `gpu.stream`. Without one, it inherits.
    place: Option<Place>,
    pub step: Option<Arc<InStep>>,
    /// A step's own span keeps the step's totals open from its start.
    own_step: Option<Arc<StepRecord>>,
    bytes: [u64; 2],
    tracks_memory: bool,
    #[cfg(feature = "nvtx")]
    style: crate::sys::nvtx::Style,
    /// The span's fields, for our own console and the timeline.
    pub values: Values,
    has_repeated_a_field: bool,
    pub annotations: Annotations,
    /// The span gets an id once it has anything to tell the aggregator.
    id: Option<UniqueId>,
    entries_sent: u64,
    /// These three are as in [`Closed`].
    pub requests: Option<Box<Requests>>,
    pub shares: u64,
    pub lacks_a_share: bool,
    pub listing: Option<Box<Listing>>,
    pub identity: Identity,
    /// The nearest timer among its ancestors.
    pub parent: Option<Id>,
    /// Its own scope, or else the nearest ancestor's.
    pub labels: Option<Arc<LabelScope>>,
    has_own_labels: bool,
    pub turn: Option<Turn>,
    pub cost: CostLinks,
}

impl SpanState {
    /// Call [`Self::inherit`] next if it has a parent, and then [`Self::update`] with the same fields.
    #[inline]
    pub fn open(
        recorder: &Recorder,
        metadata: &'static Metadata<'static>,
        fields: &mut Fields,
    ) -> Box<Self> {
        let name = fields.name.take();
        let row = match &name {
            Some(name) => recorder.row(name),
            None => recorder.row_of_callsite(metadata),
        };
        let (created, is_counted) = (Instant::now(), !recorder.statistics.clock.is_paused());
        if is_counted {
            row.open(created);
        }
        // With the box made first, the state is built in it and not copied there.
        let mut state = Box::write(
            Box::new_uninit(),
            Self {
                row,
                is_counted,
                created,
                suspended: None,
                last_exit: None,
                was_entered: false,
                place: None,
                step: None,
                own_step: None,
                bytes: [0; 2],
                tracks_memory: false,
                #[cfg(feature = "nvtx")]
                style: Default::default(),
                values: Values::default(),
                has_repeated_a_field: false,
                annotations: Annotations::default(),
                id: None,
                entries_sent: 0,
                requests: None,
                shares: 0,
                lacks_a_share: false,
                listing: None,
                identity: Identity::Unknown,
                parent: None,
                labels: None,
                has_own_labels: false,
                turn: None,
                cost: CostLinks::default(),
            },
        );
        if *state.row.name == *OTHER_NAMES {
            state.annotations.name = Some(name.as_deref().unwrap_or(metadata.name()).into());
        }
        state.annotations.unsigned = UnsignedFields::of(metadata.fields());
        if let Some(number) = fields.step
            && (metadata.name(), metadata.target()) == (STEP, TARGET)
        {
            state.begin_step(recorder, number);
        }
        state
    }

    #[cold]
    fn begin_step(&mut self, recorder: &Recorder, number: i64) {
        let begin = || recorder.statistics.steps.begin(number.unsigned_abs());
        self.own_step = self.is_counted.then(begin);
        let record = self.own_step.as_ref().map_or_else(Weak::new, Arc::downgrade);
        self.step = Some(Arc::new(InStep { number, epoch: None, record, work: StepWork::claim() }));
    }

    /// A span that is no step of its own is part of its parent's.
    #[inline]
    pub fn inherit(
        &mut self,
        parent: &Id,
        step: &Option<Arc<InStep>>,
        labels: &Option<Arc<LabelScope>>,
        turn: Option<Turn>,
    ) {
        (self.parent, self.labels, self.turn) = (Some(parent.clone()), labels.clone(), turn);
        if self.step.is_none() {
            self.step = step.clone();
        }
    }

    #[cold]
    fn rename(&mut self, recorder: &Recorder, name: &str) {
        self.annotations.name = Some(name.into());
        let former = std::mem::replace(&mut self.row, recorder.row(name));
        if self.is_counted {
            former.forget(self.created);
            self.row.open(self.created);
        }
    }

    /// Takes what the span's creation, or a later `record`, said.
    #[inline]
    pub fn update(&mut self, recorder: &Recorder, fields: &mut Fields) {
        if let Some(name) = &fields.name {
            self.rename(recorder, name);
        }
        if let Some(place) = fields.place.take() {
            self.annotations.facts.is_host_only = matches!(place, Place::Host);
            // The caller drops the former stream, once it holds no lock.
            fields.place = self.place.replace(place);
        }
        if let Some(number) = fields.step {
            Arc::make_mut(self.step.get_or_insert_default()).number = number;
        }
        if let Some((step, epoch)) = self.step.as_mut().zip(fields.epoch) {
            Arc::make_mut(step).epoch = Some(epoch);
        }
        self.has_repeated_a_field |= self.values.update(&mut fields.values);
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

    /// Pushes a frame. Returns the span's id if an entry is to be timed, and whether to measure memory.
    #[inline]
    pub fn enter(
        &mut self,
        key: Key,
        stack: &mut SpanStack,
        is_recursion: bool,
    ) -> (Option<UniqueId>, bool) {
        let outer = stack.innermost(key.layer);
        if self.step.is_none() {
            self.step = outer.and_then(|outer| outer.step.clone());
        }
        let is_the_step = self.own_step.is_some();
        let is_in_loop = is_the_step || outer.is_some_and(|outer| outer.is_in_loop);
        if is_in_loop && let Some(exited) = self.last_exit {
            self.suspended.get_or_insert((exited, stack.0.len() as u16));
        }
        let inherited = outer.map(|outer| &outer.place).filter(|place| place.is_inherited());
        let place = self.place.as_ref().or(inherited).cloned().unwrap_or_default();
        let id = if is_recursion { None } else { self.add_entry(&place) };
        if id.is_some() {
            let is_timed_parent = |outer: &Frame| {
                self.parent.as_ref() == Some(&outer.key.span) && outer.place.is_stream(&place)
            };
            self.cost.is_in_parents_time = outer.is_some_and(is_timed_parent);
        } else if let Some(outer) = outer.filter(|_| inherited.is_none() && self.place.is_none()) {
            // Its parent's window on another clock covers the spans inside this one too.
            self.cost.is_in_parents_time = self.parent.as_ref() == Some(&outer.key.span);
        }
        stack.0.push(Frame {
            key,
            name: self.row.id,
            place,
            has_own_stream: self.place.is_some(),
            step: self.step.clone(),
            is_the_step,
            is_in_loop,
            labels: self.labels.clone(),
            turn: self.turn,
            entry: None,
            entered: None,
            timed_on_host: None,
            failure: None,
            #[cfg(feature = "nvtx")]
            _range: crate::sys::nvtx::Range::start(&self.row.name, &self.style),
        });
        (id, !std::mem::replace(&mut self.was_entered, true) && self.tracks_memory)
    }

    /// Takes the outcome of the entry, if one has ended. Returns whether to measure memory.
    #[inline]
    pub fn exit(&mut self, outcome: Option<Result<Instant, Untimed>>, now: Instant) -> bool {
        self.last_exit = Some(now);
        match outcome {
            Some(Ok(_)) => self.entries_sent += 1,
            Some(Err(reason)) => self.fail_entry(reason),
            None => {}
        }
        self.tracks_memory
    }

    /// The scope that only this span and those inside it have, which is made if there is none.
    pub fn own_labels(&mut self) -> &Arc<LabelScope> {
        let inherited = self.labels.take_if(|_| !self.has_own_labels);
        self.has_own_labels = true;
        self.labels.get_or_insert_with(|| LabelScope::new(LabelValues::default(), inherited))
    }

    pub fn has_ended_an_entry(&self) -> bool {
        self.entries_sent > 0
    }

    /// The sum that a child adds its GPU time to. An id may have been reused by a later span.
    pub fn sum_for_child(&mut self, child_created: Instant) -> Option<Arc<CostSum>> {
        (self.created <= child_created).then(|| self.cost.inner.get_or_insert_default().clone())
    }

    /// Whether it has GPU time for its parent's cost. A batch's goes to its requests instead.
    #[inline]
    pub fn has_cost_for_parent(&self) -> bool {
        let has_own = self.annotations.facts.entries > 0 && !self.cost.is_in_parents_time;
        let is_in_a_window = self.annotations.facts.entries == 0 && self.cost.is_in_parents_time;
        (has_own || self.cost.inner.is_some() && !is_in_a_window || self.annotations.is_request)
            && self.requests.is_none()
    }

    /// This is for a span that is closing, and that the application exports.
    #[inline]
    pub fn take_their_span(&mut self) -> Option<TheirSpan> {
        let Identity::Sampled(ids) = self.identity else { return None };
        if self.annotations.facts.entries == 0 && !self.annotations.is_request {
            return None;
        }
        let name = self.annotations.name.take().unwrap_or_else(|| self.row.name.clone());
        Some(TheirSpan { ids, name, facts: self.take_facts() })
    }

    pub fn slice_label(&self) -> SliceLabel {
        let step = self.step.as_ref().map(|step| step.number);
        SliceLabel::here(self.row.name.clone(), step, &self.values)
    }

    #[inline]
    pub fn id(&mut self) -> UniqueId {
        *self.id.get_or_insert_with(UniqueId::next)
    }

    /// Counts an entry at `place`, and returns the span's id if that entry is to be timed.
    #[inline]
    fn add_entry(&mut self, place: &Place) -> Option<UniqueId> {
        if matches!(place, Place::Host) || self.annotations.untimed.is_some() {
            return None;
        }
        if self.annotations.facts.entries == 0 {
            self.annotations.facts.stream = place.stream().map(|stream| stream.label.clone());
        }
        self.annotations.facts.entries += 1;
        Some(self.id())
    }

    /// Like `add_entry`, in the place of an entry that has been cancelled if one `was_open`.
    pub fn move_entry(&mut self, was_open: bool, place: &Place) -> Option<UniqueId> {
        self.annotations.facts.entries -= u64::from(was_open);
        self.annotations.facts.stream.take_if(|_| self.annotations.facts.entries == 0);
        self.add_entry(place)
    }

    pub fn fail_entry(&mut self, reason: Untimed) {
        self.annotations.untimed.get_or_insert(reason);
    }

    /// Why the span's GPU time cannot be complete. An entry has neither a reason nor an end if it
    /// was still open as its thread's locals were destroyed.
    fn untimed(&self) -> Option<Untimed> {
        let has_open_entry = self.annotations.facts.entries > self.entries_sent;
        self.annotations.untimed.or(has_open_entry.then_some(Untimed::Timeout))
    }

    /// The span's id, if the aggregator has or will have results for it or from it.
    #[inline]
    pub fn awaited_as(&self) -> Option<UniqueId> {
        let has_requests = self.requests.as_ref().is_some_and(|requests| requests.lists_any());
        self.id.filter(|_| self.entries_sent > 0 || self.shares > 0 || has_requests)
    }

    /// Adds what the span keeps elsewhere.
    #[inline]
    fn complete(&self, facts: Facts) -> Facts {
        let step = self.step.as_ref().map(|step| (step.number, step.epoch));
        Facts { step, batch_requests: self.requests.as_ref().map(|all| all.count), ..facts }
    }

    #[inline]
    fn take_facts(&mut self) -> Facts {
        let own = &mut self.annotations.facts;
        let facts = Facts { stream: own.stream.take(), memory: own.memory.take(), ..*own };
        self.complete(facts)
    }

    fn annotations_so_far(&self) -> Annotations {
        let own = self.annotations.clone();
        Annotations { facts: self.complete(own.facts), untimed: self.untimed(), ..own }
    }

    /// This is for a span that is exported although it is still open, and so has no GPU time.
    pub fn unfinished_annotations(&self) -> Annotations {
        let mut annotations = self.annotations_so_far();
        if let Some(source) = &mut annotations.source {
            source.latest = Some(self.values.clone().into());
        }
        Annotations { untimed: annotations.untimed.or(Some(Untimed::Timeout)), ..annotations }
    }

    /// This is for a span that is closing.
    #[inline]
    pub fn take_ticket(&mut self) -> Ticket {
        let (name, mut source) = (self.annotations.name.take(), self.annotations.source.take());
        if self.has_repeated_a_field
            && let Some(source) = &mut source
        {
            source.latest = Some(std::mem::take(&mut self.values).into());
        }
        let (facts, untimed) = (self.take_facts(), self.untimed());
        let annotations = Annotations { source, name, facts, untimed, ..self.annotations };
        Ticket { annotations, awaited_as: self.awaited_as() }
    }

    /// Brings the span's listed ticket up to date. Returns false if there is something to list, but
    /// the span's `exported` identity has never been given.
    pub fn list(&mut self, exported: Option<&SpanContext>) -> bool {
        let ticket =
            Ticket { annotations: self.annotations_so_far(), awaited_as: self.awaited_as() };
        let is_empty = ticket.annotations.is_empty() && ticket.awaited_as.is_none();
        is_empty || self.listing.as_mut().is_none_or(|listing| listing.update(exported, ticket))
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

    /// Counts the span's host time, and returns what is needed to count the rest.
    #[inline]
    pub fn close(self: Box<Self>, recorder: &Recorder, is_exported: bool) -> Closed {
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
        let host = HostTime {
            generation: recorder.record_host(&self.row, opened, seconds, is_on_a_stream),
            untimed: self.untimed(),
            row: self.row,
            seconds,
            step: self.own_step.or(self.step.and_then(|step| step.record.upgrade())),
            labels: self.labels,
            is_on_a_stream,
        };
        let (entries, shares, lacks_a_share) = (self.entries_sent, self.shares, self.lacks_a_share);
        let (requests, cost) = (self.requests, self.cost);
        Closed { host, entries, shares, lacks_a_share, requests, is_exported, cost }
    }
}
