//! What the application's threads keep of an open span.
//!
//! None of our threads sees it before shutdown. When the span closes, it becomes a message and a ticket.

mod closing;

use std::sync::{Arc, Weak};
use std::time::Instant;

use opentelemetry::trace::SpanContext;
use tracing::span::Id;
use tracing::{Metadata, Span};

use super::annotations::{Annotations, Facts};
use super::cost::{CostLinks, CostSum};
use super::dial::Turn;
use super::fields::{Fields, Place, RareFields, UnsignedFields};
use super::hand_over::{Listing, Ticket};
use super::labels::{LabelScope, LabelValues};
use super::message::Requests;
use super::recorder::Recorder;
use super::slices::SliceLabel;
use super::span_stack::{Frame, InStep, Key, SpanStack};
use super::their_span::Identity;
use crate::analysis::OTHER_NAMES;
use crate::base::names::{STEP, TARGET};
use crate::base::{UniqueId, Untimed, Values, push_in_place};
use crate::stats::{Row, StepRecord, StepWork};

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
    pub values: Option<Values>,
    has_repeated_a_field: bool,
    pub annotations: Annotations,
    /// The span gets an id once it has anything to tell the aggregator.
    id: Option<UniqueId>,
    entries_sent: u64,
    /// These three are as in [`Closed`](super::message::Closed).
    pub requests: Option<Box<Requests>>,
    pub shares: u64,
    pub lacks_a_share: bool,
    pub listing: Option<Box<Listing>>,
    pub identity: Identity,
    /// This is kept from an enter to its exit, when the span is asked for its ids. Older releases let
    /// a span change its trace from inside, and by its exit `tracing` has no way to make a handle.
    pub handle: Option<Span>,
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
        let name = fields.rare.as_mut().and_then(|rare| rare.name.take());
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
                values: None,
                has_repeated_a_field: false,
                annotations: Annotations::NONE,
                id: None,
                entries_sent: 0,
                requests: None,
                shares: 0,
                lacks_a_share: false,
                listing: None,
                identity: Identity::Unknown,
                handle: None,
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
        if let Some(RareFields { step: Some(number), .. }) = fields.rare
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
    #[inline(always)]
    pub fn update(&mut self, recorder: &Recorder, fields: &mut Fields) {
        if let Some(place) = fields.place.take() {
            self.annotations.facts.is_host_only = matches!(place, Place::Host);
            // The caller drops the former stream, once it holds no lock.
            if let Some(former) = self.place.replace(place) {
                fields.place = Some(former);
            }
        }
        if let Some(values) = &mut fields.values {
            self.has_repeated_a_field |= self.values.get_or_insert_default().update(values);
        }
        self.annotations.unsigned.include(fields.unsigned);
        if let Some(rare) = &mut fields.rare {
            self.update_rare(recorder, rare);
        }
    }

    #[inline(never)]
    fn update_rare(&mut self, recorder: &Recorder, fields: &mut RareFields) {
        if let Some(name) = &fields.name {
            self.rename(recorder, name);
        }
        if let Some(number) = fields.step {
            Arc::make_mut(self.step.get_or_insert_default()).number = number;
        }
        if let Some((step, epoch)) = self.step.as_mut().zip(fields.epoch) {
            Arc::make_mut(step).epoch = Some(epoch);
        }
        self.bytes = [0, 1].map(|way| fields.bytes[way].unwrap_or(self.bytes[way]));
        self.tracks_memory = fields.tracks_memory.unwrap_or(self.tracks_memory);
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
        push_in_place(&mut stack.0, || Frame {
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

    pub fn slice_label(&self) -> SliceLabel {
        let step = self.step.as_ref().map(|step| step.number);
        SliceLabel::here(
            self.row.name.clone(),
            step,
            self.values.as_ref().unwrap_or(&Values::default()),
        )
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

    fn annotations_so_far(&self) -> Annotations {
        let own = self.annotations.clone();
        Annotations { facts: self.complete(own.facts), untimed: self.untimed(), ..own }
    }

    /// This is for a span that is exported although it is still open, and so has no GPU time.
    pub fn unfinished_annotations(&self) -> Annotations {
        let mut annotations = self.annotations_so_far();
        if let Some(source) = &mut annotations.source {
            source.latest = self.values.clone().map(Box::new);
        }
        Annotations { untimed: annotations.untimed.or(Some(Untimed::Timeout)), ..annotations }
    }

    /// Brings the span's listed ticket up to date. Returns false if there is something to list, but
    /// the span's `exported` identity has never been given.
    pub fn list(&mut self, exported: Option<&SpanContext>) -> bool {
        let ticket =
            Ticket { annotations: self.annotations_so_far(), awaited_as: self.awaited_as() };
        let is_empty = ticket.annotations.is_empty() && ticket.awaited_as.is_none();
        is_empty || self.listing.as_mut().is_none_or(|listing| listing.update(exported, ticket))
    }
}
