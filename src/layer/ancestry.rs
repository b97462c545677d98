//! Finds the timed span that a new span belongs to, which decides its step and who pays for its time.
//!
//! That is not always its parent in the registry. A span that only another layer wants, such as a
//! DEBUG one on a verbose console, is no timed span, and turning it on must change no bill.

use std::sync::Arc;
use std::time::Instant;

use tracing::Subscriber;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::TimingLayer;
use super::entry::SpanStack;
use super::timed_span::TimedSpan;

impl TimingLayer {
    pub(super) fn parent_of<S: Subscriber + for<'a> LookupSpan<'a>>(
        &self,
        attributes: &Attributes<'_>,
        span: &SpanRef<'_, S>,
        context: &Context<'_, S>,
    ) -> Option<Arc<TimedSpan>> {
        if attributes.is_root() {
            return None;
        }
        let running = SpanStack::with(|stack| Some(stack.innermost(&self.core)?.timed.clone()));
        if attributes.parent().is_some() {
            return self.nearest_timed(span).or(running);
        }
        let is_ours = |current: &Id| {
            running.as_ref().is_some_and(|running| running.span == *current)
                || self.open_spans.get(&self.core, current).is_some()
                || context.span(current).is_some_and(|span| self.is_adopted(&span))
        };
        if context.current_span().id().is_none_or(is_ours) {
            return running;
        }
        // The current span may have come from a request on another thread, and be entered in a
        // worker's loop. Or it may have been made as a model was loaded, and be entered in a request.
        // Either way the request is the one that has labels, or else the one that began later.
        let nearest = self.nearest_timed(span);
        if nearest.as_deref().map(precedence) > running.as_deref().map(precedence) {
            nearest
        } else {
            running
        }
    }

    /// The search ends at a stored span too, whose ancestors are those of load time.
    fn nearest_timed<S: for<'a> LookupSpan<'a>>(
        &self,
        span: &SpanRef<'_, S>,
    ) -> Option<Arc<TimedSpan>> {
        for ancestor in span.scope().skip(1) {
            let timed = self.open_spans.get(&self.core, &ancestor.id());
            if timed.is_some() || self.is_adopted(&ancestor) {
                return timed;
            }
        }
        None
    }

    fn is_adopted<S: for<'a> LookupSpan<'a>>(&self, span: &SpanRef<'_, S>) -> bool {
        self.core.adopted().includes(span.metadata())
    }

    /// Warns if a stored span keeps a timed ancestor from closing. We cannot prevent that, since the
    /// registry gives a span its parent before any layer sees it.
    pub(super) fn warn_if_holding_open<S: for<'a> LookupSpan<'a>>(&self, stored: &SpanRef<'_, S>) {
        let timed =
            stored.scope().find_map(|ancestor| self.open_spans.get(&self.core, &ancestor.id()));
        let state = timed.as_deref().map(TimedSpan::state);
        let Some(state) = state.filter(|state| state.last_exit.is_some()) else { return };
        let message = format_args!(
            "the span {:?} cannot close or be exported while {}'s stored spans live, since they were \
             made inside it; load the model outside any span",
            state.row.name,
            stored.metadata().target()
        );
        self.core.shared.notices().once("adoption", "holds open", message);
    }
}

fn precedence(timed: &TimedSpan) -> (bool, Instant) {
    let state = timed.state();
    (state.labels.as_ref().is_some_and(|labels| !labels.is_empty()), state.created)
}
