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
mod evidence;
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
pub use evidence::SetUpEvidence;
pub use filter::{FILTER_FIX, Selection};
pub use processor::Processors;
pub use sampler::TimingSampler;
pub use timed_span::{OpenSpans, kept_fields};
pub use unfinished::{close_aggregator, end_open_spans};

use crate::base::Values;
use crate::compat::is_being_prolonged;
use adoption::Stored;
use entry::{SpanStack, adopted};
use fields::Fields;
use state::SpanState;
use timed_span::{TimedSpan, Tracked};

pub struct TimingLayer {
    pub core: Arc<LayerCore>,
    /// All the layers of one telemetry share this.
    pub open_spans: Arc<OpenSpans>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for TimingLayer {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.core.set_subscriber(subscriber);
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let (core, metadata) = (&self.core, attributes.metadata());
        let Some(span) = self.span(id, &context) else { return };
        let is_adopted = core.adopted().includes(metadata);
        if is_adopted && !adoption::is_making_stand_in() {
            let stored = Stored::new(attributes, core.id, core.adopted().note_match(metadata));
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
        let parent = self.parent_of(attributes, &span, &context);
        let mut state = SpanState::open(&core.shared, metadata, &mut fields);
        state.inherit(&core.shared, parent.as_ref().map(|parent| parent.state()).as_deref_mut());
        let is_root = parent.is_none() && state.step.is_none();
        state.role.declare(metadata, &fields, state.labels.as_deref(), is_root);
        state.update(&core.shared, fields);
        state.fields = values.unwrap_or_default();
        if is_adopted {
            adopted::open_stand_in(&mut state, core);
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
                adoption::entries::record(&stored, values, self.core.subscriber())
            }
            None => {}
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let Some(span) = self.span(id, &context).filter(|_| !is_being_prolonged()) else { return };
        if adopted::enter_if_left_out(id, span.metadata(), &self.core) {
            return;
        }
        match Tracked::find(&span, &self.core) {
            Some(Tracked::Timed(timed)) => entry::enter(&timed),
            Some(Tracked::Stored(stored)) => {
                let number = adopted::enter(id, &stored, &self.core);
                if number.is_some_and(|number| number > 1 && number.is_power_of_two()) {
                    self.warn_if_holding_open(&span);
                }
            }
            None => {}
        }
    }

    fn on_exit(&self, id: &Id, _: Context<'_, S>) {
        let core = &self.core;
        if core.shared.origin.is_inherited()
            || is_being_prolonged()
            || adoption::entries::exit(id, core.id, core.adopted(), || core.subscriber())
        {
            return;
        }
        // A panic that is unwinding through the span may have poisoned its extensions.
        let entered = SpanStack::with(|stack| stack.entered(core, id));
        if let Some(timed) = entered.or_else(|| self.open_spans.get(core, id)) {
            entry::exit(&timed);
        }
    }

    fn on_close(&self, id: Id, _: Context<'_, S>) {
        if !self.core.shared.origin.is_inherited()
            && let Some(timed) = self.open_spans.close(&self.core, &id)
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
}
