//! Finds the timer that a new span belongs to, which decides its step and who pays for its time.
//!
//! That is not always its parent in the registry. A span that only another layer wants, such as a
//! DEBUG one on a verbose console, is no timer, and turning it on must change no bill.

use std::time::Instant;

use tracing::Subscriber;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::TimingLayer;
use crate::timing::span_stack::{Frame, SpanStack};
use crate::timing::span_state::SpanState;

impl TimingLayer {
    #[inline]
    pub(super) fn inherit<S: Subscriber + for<'a> LookupSpan<'a>>(
        &self,
        attributes: &Attributes<'_>,
        id: &Id,
        state: &mut SpanState,
        context: &Context<'_, S>,
    ) {
        if attributes.is_root()
            || attributes.parent().is_some() && self.inherit_from_named(id, state, context)
        {
            return;
        }
        let current = attributes.is_contextual().then(|| context.current_span());
        let current = current.as_ref().and_then(|current| current.id());
        SpanStack::with(|stack| {
            let frame = stack.innermost(self.key(id).layer);
            let running = frame.map(|frame| &frame.key.span);
            if let Some(current) = current.filter(|current| Some(*current) != running)
                && self.inherit_through(current, running, id, state, context)
            {
                return Some(());
            }
            let Frame { key, step, labels, turn, .. } = frame?;
            state.inherit(&key.span, step, labels, *turn);
            Some(())
        });
    }

    /// Gives the span its labels, once it has a parent.
    #[inline(never)]
    pub(super) fn open_labels(&self, attributes: &Attributes<'_>, state: &mut SpanState) {
        // The parent may yet become a batch, and then this span must see its requests.
        if let Some(parent) = &state.parent
            && state.labels.as_ref().is_none_or(|labels| labels.is_shallow())
            && let Some(labels) = self.spans.with_timer(parent, |its| its.own_labels().clone())
        {
            state.labels = Some(labels);
        }
        let names = &self.recorder.labels;
        if names.are_declared_by(attributes.metadata()) {
            state.own_labels().record(names.read(|own| attributes.record(own)));
        }
    }

    /// Returns false if the parent that the span names leads to no timer.
    #[inline(never)]
    fn inherit_from_named<S: Subscriber + for<'a> LookupSpan<'a>>(
        &self,
        id: &Id,
        state: &mut SpanState,
        context: &Context<'_, S>,
    ) -> bool {
        self.nearest_ancestor(id, context).is_some_and(|nearest| self.inherit_from(&nearest, state))
    }

    /// Chooses between the timer that this thread is `running` and the one above a `current` span
    /// that is no timer. Returns false if the first should be the parent.
    ///
    /// That span may have come from a request on another thread, and be entered in a worker's loop.
    /// Or it may have been made as a model was loaded, and be entered in a request. Either way the
    /// request is the one that has labels, or else the one that began later.
    #[inline(never)]
    fn inherit_through<S: Subscriber + for<'a> LookupSpan<'a>>(
        &self,
        current: &Id,
        running: Option<&Id>,
        id: &Id,
        state: &mut SpanState,
        context: &Context<'_, S>,
    ) -> bool {
        !self.spans.contains(current)
            && self.nearest_ancestor(id, context).is_some_and(|nearest| {
                self.rank(&nearest) > running.and_then(|running| self.rank(running))
                    && self.inherit_from(&nearest, state)
            })
    }

    fn rank(&self, timer: &Id) -> Option<(bool, Instant)> {
        let (labels, created) =
            self.spans.with_timer(timer, |its| (its.labels.clone(), its.created))?;
        Some((labels.is_some_and(|labels| !labels.is_empty()), created))
    }

    /// The search ends at a stored span too, whose ancestors are those of load time.
    fn nearest_ancestor<S: Subscriber + for<'a> LookupSpan<'a>>(
        &self,
        id: &Id,
        context: &Context<'_, S>,
    ) -> Option<Id> {
        let mut ancestors = context.span_scope(id)?.skip(1).map(|ancestor| ancestor.id());
        ancestors.find(|ancestor| self.spans.contains(ancestor))
    }

    /// Returns false if `parent` is no timer.
    fn inherit_from(&self, parent: &Id, state: &mut SpanState) -> bool {
        let inherit = |its: &mut SpanState| state.inherit(parent, &its.step, &its.labels, its.turn);
        self.spans.with_timer(parent, inherit).is_some()
    }
}
