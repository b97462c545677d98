//! The subscriber's callbacks, which run on the application's threads and wait only if asked to.
//!
//! A span that passes the `filter` becomes a `timed_span`, whose `state` lives in the registry.
//! `fields` turns its `gpu.stream` into a stream, and its `role` says whether it is a request. An `entry`
//! is one enter of it and the matching exit. It may follow its thread to other `cards`, and the
//! first exit also finds the span's `exported_ids`.
//!
//! At the `close` the host time is counted. OpenTelemetry then ends its own form of the span, and our
//! `processor` gets that. The two meet in `aggregator/join.rs`, and wait for the device together.

mod adoption;
mod ancestry;
mod batch;
mod cards;
mod close;
mod core;
mod entry;
mod exported_ids;
mod fields;
mod filter;
mod processor;
mod role;
mod sampler;
mod state;
mod timed_span;
mod unfinished;

use std::sync::Arc;

use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

pub use self::core::{ExportMode, LayerCore, Shared};
pub use adoption::Adopted;
pub use batch::share_batch;
pub use filter::{FILTER_FIX, Selection, SetUpEvidence};
pub use processor::Processors;
pub use sampler::TimingSampler;
pub use timed_span::{OpenSpans, kept_fields};
pub use unfinished::{close_aggregator, end_open_spans};

use crate::base::{UniqueId, Values};
use crate::compat::is_being_prolonged;
use crate::stats::{Statistics, TimedCall};
use adoption::Stored;
use ancestry::Ancestry;
use entry::SpanStack;
use fields::Fields;
use state::SpanState;
use timed_span::{TimedSpan, Tracked};

pub struct TimingLayer {
    pub core: Arc<LayerCore>,
    pub open_spans: Arc<OpenSpans>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for TimingLayer {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.core.set_subscriber(subscriber);
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let (core, metadata) = (&self.core, attributes.metadata());
        let Some(span) = self.span(id, &context) else { return };
        let adopted = core.shared.selection.adopted();
        if adopted.includes(metadata) && !adoption::is_making_stand_in() {
            let stored = Stored::new(attributes, core.id, adopted.note_match(metadata));
            return Tracked::Stored(stored).attach_to(&span);
        }
        let values = core.keeps_fields.then(|| Values::read(&Record::new(attributes.values())));
        let mut fields = Fields::read(&core.shared, metadata, |visitor| attributes.record(visitor));
        if core.shared.synchronizes {
            let inherited =
                || SpanStack::with(|stack| Some(stack.innermost(core)?.runs_on.clone()));
            core.shared.synchronize(
                fields.runs_on.clone().or_else(inherited).unwrap_or_default().stream(),
            );
        }
        let parent = self.ancestry().parent_of(attributes, &span, &context);
        let mut state = SpanState::open(&core.shared, metadata, &mut fields);
        state.inherit(&core.shared, parent.as_ref().map(|parent| parent.state()).as_deref_mut());
        let is_root = parent.is_none() && state.step.is_none();
        state.role.declare(metadata, &fields, state.labels.as_deref(), is_root);
        state.update(&core.shared, fields);
        state.fields = values.unwrap_or_default();
        if adopted.includes(metadata) {
            state.adopted =
                adoption::describe_stand_in(core.id, &state.row, core.shared.statistics());
            if let Some(one_in) = adopted.one_in.filter(|&one_in| one_in > 1 && state.is_counted) {
                state.row.mark_as_sample(one_in);
            }
        }
        let timed = TimedSpan::new(core, id, parent.as_ref(), state);
        self.open_spans.add(&timed);
        Tracked::Timed(timed).attach_to(&span);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        let Some(span) = self.span(id, &context) else { return };
        match Tracked::find(&span, &self.core) {
            Some(Tracked::Timed(timed)) => {
                if self.core.keeps_fields {
                    let later = Values::read(values);
                    timed.state().fields.update(later);
                }
                let fields = Fields::read(&self.core.shared, span.metadata(), |visitor| {
                    values.record(visitor)
                });
                entry::record(&timed, fields);
            }
            Some(Tracked::Stored(stored)) => {
                adoption::record(&stored, values, self.core.subscriber())
            }
            None => {}
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let Some(span) = self.span(id, &context).filter(|_| !is_being_prolonged()) else { return };
        if adoption::enter_if_left_out(id, span.metadata(), self) {
            return;
        }
        match Tracked::find(&span, &self.core) {
            Some(Tracked::Timed(timed)) => entry::enter(&timed),
            Some(Tracked::Stored(stored)) => {
                let number = adoption::enter(id, &stored, self);
                if number.is_some_and(|number| number > 1 && number.is_power_of_two()) {
                    self.ancestry().warn_if_holding_open(&span);
                }
            }
            None => {}
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        if self.core.shared.origin.is_inherited() || is_being_prolonged() {
            return;
        }
        if adoption::exit(id, self) {
            return;
        }
        // A panic that is unwinding through the span may have poisoned its extensions.
        let entered = SpanStack::with(|stack| stack.entered(&self.core, id)).map(Tracked::Timed);
        if let Some(Tracked::Timed(timed)) =
            entered.or_else(|| Tracked::find(&context.span(id)?, &self.core))
        {
            entry::exit(&timed);
        }
    }

    fn on_close(&self, id: Id, _: Context<'_, S>) {
        if !self.core.shared.origin.is_inherited()
            && let Some(timed) = self.open_spans.close(&id)
        {
            close::close(&timed);
        }
    }
}

impl TimingLayer {
    /// In a forked child this finds no span, so the layer does nothing there.
    fn span<'a, S>(&self, id: &Id, context: &'a Context<'_, S>) -> Option<SpanRef<'a, S>>
    where
        S: Subscriber + for<'b> LookupSpan<'b>,
    {
        if self.core.shared.origin.is_inherited() { None } else { context.span(id) }
    }

    fn ancestry(&self) -> Ancestry<'_> {
        Ancestry { layer: &self.core, open_spans: &self.open_spans }
    }
}

impl adoption::Surroundings for TimingLayer {
    fn id(&self) -> UniqueId {
        self.core.id
    }

    fn adopted(&self) -> &Adopted {
        self.core.shared.selection.adopted()
    }

    fn statistics(&self) -> &Statistics {
        self.core.shared.statistics()
    }

    fn subscriber(&self) -> Option<Dispatch> {
        self.core.subscriber()
    }

    fn innermost(&self) -> Option<(UniqueId, Id)> {
        SpanStack::with(|stack| {
            stack.innermost(&self.core).map(|frame| (frame.timed.id, frame.timed.span.clone()))
        })
    }

    fn note_call(&self, timed: Option<&TimedCall>) {
        SpanStack::with(|stack| {
            let mut state = stack.innermost(&self.core)?.timed.state();
            let calls = &mut state.extras().calls;
            calls.all += 1;
            calls.left_out += u64::from(timed.is_none());
            calls.weight += timed.map_or(0.0, |call| call.weight);
            Some(())
        });
    }
}
