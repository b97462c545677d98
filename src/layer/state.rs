//! What is kept of an open span: a small core, and parts that only some spans have.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use opentelemetry::trace::SpanContext;
use tracing::{Metadata, Span};

use super::adoption::is_call_span;
use super::core::Shared;
use super::fields::{Fields, RunsOn};
use super::role::Role;
use super::sampler::SampleGroup;
use crate::aggregator::ExportedId;
use crate::analysis::OTHER_NAMES;
use crate::base::names::{STEP, TARGET};
use crate::base::{UniqueId, Untimed, Values};
use crate::compat::UnsignedFields;
use crate::device::StreamLabel;
use crate::export::spans::{Annotations, Corrections};
use crate::records::TrackedMemory;
use crate::stats::{AdoptedEntry, CallsInside, Row, StepRecord, StepWork};
use crate::usage::{Account, Batching, LabelScope, LabelValues, RequestCost};

pub struct SpanState {
    pub row: Arc<Row>,
    /// A span that began during a pause is in the metrics but not in the summary. Nor is the root that
    /// we give to a model's call, which only its timed calls have.
    pub is_counted: bool,
    pub created: Instant,
    /// Only the stand-in of an adopted entry has this.
    pub adopted: Option<AdoptedEntry>,
    /// The parts of its entries that were in other timers, and that went into timing adopted spans.
    pub seconds_inside: f64,
    pub timing_cost: Duration,
    /// What slow timed calls had cost all threads when it was created.
    pub noticeable_cost_before: Duration,
    pub was_entered: bool,
    pub last_exit: Option<Instant>,
    /// Its own `gpu.stream`. Without one, each entry inherits from the spans around it.
    pub runs_on: Option<RunsOn>,
    pub entries: StreamEntries,
    pub exported: ExportedIds,
    /// They are known from its first exit, or from `share_batch`.
    pub sampled_ids: Option<ExportedId>,
    pub role: Role,
    /// It has one once it or a span inside it has GPU work.
    pub account: Option<Arc<Account>>,
    pub has_closed: bool,
    /// The last value of each field, if its layer keeps them.
    pub fields: Values,

    // It has these from its parent, unless it has its own.
    pub step: Option<Arc<InStep>>,
    pub labels: Option<Arc<LabelScope>>,
    pub sample_group: Option<SampleGroup>,

    pub extras: Option<Box<Extras>>,
}

/// Its entries that were on a stream.
#[derive(Default)]
pub struct StreamEntries {
    pub begun: u64,
    /// Those that have both their marks, and that the aggregator will answer for.
    pub ended: u64,
    pub first_stream: Option<Arc<StreamLabel>>,
    /// One of them was not inside an entry of its parent on the same stream.
    pub is_uncovered: bool,
    failure: Option<Untimed>,
}

/// What we know of the span's place in an exported trace.
#[derive(Default)]
pub enum ExportedIds {
    #[default]
    Unknown,
    /// It is inside an entry, at whose exit the application's `trace_ids` gets this handle. Older
    /// releases let a span change its trace from inside, and at an exit no handle can be made.
    ToBeAsked(Span),
    NotExported,
    /// Our span processor will get it.
    Registered(ExportedId),
    /// The application exports it by itself.
    External(Box<SpanContext>),
}

/// The step that a span is part of.
#[derive(Clone, Default)]
pub struct InStep {
    pub number: i64,
    pub epoch: Option<i64>,
    /// These are weak, so that a span which outlives its step does not keep it from being complete.
    pub totals: Weak<StepRecord>,
    pub work: Weak<StepWork>,
}

/// What most spans have none of.
#[derive(Default)]
pub struct Extras {
    /// A step's own span keeps the step's totals open from its start.
    pub own_step: Option<Arc<StepRecord>>,
    /// When it first left a step's thread only to be entered again, as a future is, and how deep.
    pub suspended: Option<(Instant, u16)>,
    has_own_labels: bool,
    pub batching: Batching,
    pub calls: CallsInside,
    /// What it had cost by then, if it is a request that was open at shutdown.
    pub cost_at_shutdown: Option<RequestCost>,
    /// The name to export it under, if OpenTelemetry or its row has another.
    pub name: Option<Arc<str>>,
    unsigned: UnsignedFields,
    /// The bytes that it has sent and received.
    pub bytes: [u64; 2],
    tracks_memory: bool,
    pub memory: Option<Box<TrackedMemory>>,
    #[cfg(feature = "nvtx")]
    pub style: crate::sys::nvtx::Style,
}

impl SpanState {
    /// Call [`Self::inherit`] next, and then [`Self::update`] with the same fields.
    pub fn open(shared: &Shared, metadata: &Metadata<'_>, fields: &mut Fields) -> Self {
        let name = fields.name.take();
        let name = name.as_deref().unwrap_or(metadata.name());
        let mut state = Self {
            row: shared.row(name),
            is_counted: !shared.statistics().clock.is_paused() && !is_call_span(metadata),
            created: Instant::now(),
            adopted: None,
            seconds_inside: 0.0,
            timing_cost: Duration::ZERO,
            noticeable_cost_before: shared.selection.adopted().noticeable_cost.so_far(),
            was_entered: false,
            last_exit: None,
            runs_on: None,
            entries: StreamEntries::default(),
            exported: ExportedIds::Unknown,
            sampled_ids: None,
            role: Role::default(),
            account: None,
            has_closed: false,
            fields: Values::default(),
            step: None,
            labels: None,
            sample_group: None,
            extras: None,
        };
        if state.is_counted {
            state.row.open(state.created);
        }
        if *state.row.name == *OTHER_NAMES {
            state.extras().name = Some(name.into());
        }
        if let Some(number) =
            fields.step.filter(|_| (metadata.name(), metadata.target()) == (STEP, TARGET))
        {
            let totals =
                state.is_counted.then(|| shared.statistics().steps.begin(number.unsigned_abs()));
            let weak = totals.as_ref().map_or_else(Weak::new, Arc::downgrade);
            state.step = Some(Arc::new(InStep {
                number,
                epoch: None,
                totals: weak,
                work: StepWork::claim(),
            }));
            state.extras().own_step = totals;
        }
        state
    }

    pub fn inherit(&mut self, shared: &Shared, parent: Option<&mut Self>) {
        if let Some(parent) = parent {
            self.step = self.step.take().or_else(|| parent.step.clone());
            self.sample_group = parent.sample_group;
            self.role = parent.role.inherited();
            // The parent may yet become a batch, and then this span must see its requests.
            self.labels = parent.live_labels(shared);
        }
        self.sample_group = shared.sampler.group(self.sample_group, self.created);
    }

    /// Takes what the span's creation, or a later `record`, said.
    pub fn update(&mut self, shared: &Shared, fields: Fields) {
        self.runs_on = fields.runs_on.or(self.runs_on.take());
        if let Some(labels) = fields.labels {
            self.own_labels().record(labels);
        }
        if let Some(name) = fields.name {
            self.rename(shared, &name);
        }
        if let Some(number) = fields.step {
            Arc::make_mut(self.step.get_or_insert_default()).number = number;
        }
        if let Some((step, epoch)) = self.step.as_mut().zip(fields.epoch) {
            Arc::make_mut(step).epoch = Some(epoch);
        }
        for (direction, bytes) in fields.bytes.into_iter().enumerate() {
            if let Some(bytes) = bytes {
                self.extras().bytes[direction] = bytes;
            }
        }
        if let Some(tracks_memory) = fields.tracks_memory {
            self.extras().tracks_memory = tracks_memory;
        }
        if !fields.unsigned.is_empty() {
            self.extras().unsigned.include(fields.unsigned);
        }
        #[cfg(feature = "nvtx")]
        if let Some(style) = fields.style {
            self.extras().style.update(style);
        }
    }

    fn rename(&mut self, shared: &Shared, name: &str) {
        self.extras().name = Some(name.into());
        let former = std::mem::replace(&mut self.row, shared.row(name));
        if self.is_counted {
            former.forget(self.created);
            self.row.open(self.created);
        }
    }

    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub fn is_a_step(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.own_step.is_some())
    }

    pub fn batching(&self) -> Batching {
        self.extras.as_ref().map(|extras| extras.batching).unwrap_or_default()
    }

    /// Returns its account, which is opened if it has none yet.
    pub fn open_account(&mut self, span: UniqueId, parent: Option<Arc<Account>>) -> Arc<Account> {
        self.account
            .get_or_insert_with(|| Account::open(span, parent, self.role.is_request))
            .clone()
    }

    pub fn tracks_memory(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.tracks_memory)
    }

    pub fn memory(&self) -> Option<Box<TrackedMemory>> {
        self.extras.as_ref()?.memory.clone()
    }

    /// Its labels, as a scope that will also show those that are recorded later, or that it gets as a batch.
    pub fn live_labels(&mut self, shared: &Shared) -> Option<Arc<LabelScope>> {
        let has_room = self.labels.as_ref().is_none_or(|labels| labels.is_shallow());
        match has_room && !shared.selection.labels.is_empty() {
            true => Some(self.own_labels().clone()),
            false => self.labels.clone(),
        }
    }

    /// The scope that only this span and those inside it have, which is made if there is none.
    pub fn own_labels(&mut self) -> &Arc<LabelScope> {
        let has_own = std::mem::replace(&mut self.extras().has_own_labels, true);
        let inherited = self.labels.take_if(|_| !has_own);
        self.labels.get_or_insert_with(|| LabelScope::new(LabelValues::default(), inherited))
    }

    /// What its exported form is to get from us.
    pub fn annotations(&self) -> Annotations {
        Annotations {
            step: self.step.as_ref().map(|step| (step.number, step.epoch)),
            memory: self.memory(),
            batch_requests: self.batching().requests,
            entries: self.entries.begun,
            stream: self.entries.first_stream.clone(),
        }
    }

    /// What is to be mended in its exported form, given the last values of its `fields`.
    pub fn corrections(&self, fields: Option<Values>) -> Corrections {
        let extras = self.extras.as_deref();
        Corrections {
            name: extras.and_then(|extras| extras.name.clone()),
            unsigned: extras.map(|extras| extras.unsigned.clone()).unwrap_or_default(),
            fields,
            is_request: self.batching().is_in_a_batch(),
            is_host_only: matches!(self.runs_on, Some(RunsOn::Host)),
        }
    }
}

impl StreamEntries {
    /// Counts an entry, and returns true, unless an earlier one has failed. A sum with a part
    /// missing is no result, so there is then no use in timing more.
    pub fn begin(&mut self, runs_on: &RunsOn) -> bool {
        if self.failure.is_some() {
            return false;
        }
        if self.begun == 0 {
            self.first_stream = runs_on.stream().map(|stream| stream.label.clone());
        }
        self.begun += 1;
        true
    }

    /// Takes back an entry that has begun.
    pub fn cancel(&mut self) {
        self.begun -= 1;
        self.first_stream.take_if(|_| self.begun == 0);
    }

    /// Takes back the exit of an entry that goes on, in place of one that has just begun.
    pub fn resume(&mut self) {
        (self.begun, self.ended) = (self.begun - 1, self.ended - 1);
    }

    pub fn fail(&mut self, reason: Untimed) {
        self.failure.get_or_insert(reason);
    }

    /// Why the span's GPU time cannot be complete. An entry has neither a failure nor an end if it
    /// was still open as its thread's locals were destroyed.
    pub fn untimed(&self) -> Option<Untimed> {
        self.failure.or((self.begun > self.ended).then_some(Untimed::Timeout))
    }
}
