//! Finds the timed span that a new span belongs to, which decides its step and who pays for its time.
//!
//! That is not always its parent in the registry. A span that only another layer wants, such as a
//! DEBUG one on a verbose console, is no timed span, and turning it on must change no bill.

use std::sync::Arc;
use std::time::Instant;

use tracing::Subscriber;
use tracing::span::Attributes;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::core::LayerCore;
use super::stack::SpanStack;
use super::timed_span::{TimedSpan, Tracked};

pub fn parent_of<S: Subscriber + for<'a> LookupSpan<'a>>(
    layer: &LayerCore,
    attributes: &Attributes<'_>,
    span: &SpanRef<'_, S>,
    context: &Context<'_, S>,
) -> Option<Arc<TimedSpan>> {
    if attributes.is_root() {
        return None;
    }
    let running = SpanStack::with(|stack| Some(stack.innermost(layer)?.timed.clone()));
    if attributes.parent().is_some() {
        return nearest_timed(layer, span).or(running);
    }
    let is_foreign =
        |current| context.span(current).and_then(|span| Tracked::find(&span, layer)).is_none();
    if !context.current_span().id().is_some_and(is_foreign) {
        return running;
    }
    // The current span may have come from a request on another thread, and be entered in a worker's
    // loop. Or it may have been made as a model was loaded, and be entered in a request. Either way
    // the request is the one that has labels, or else the one that began later.
    let nearest = nearest_timed(layer, span);
    if nearest.as_deref().map(precedence) > running.as_deref().map(precedence) {
        nearest
    } else {
        running
    }
}

fn precedence(timed: &TimedSpan) -> (bool, Instant) {
    let state = timed.state();
    (state.labels.as_ref().is_some_and(|labels| !labels.is_empty()), state.created)
}

/// The search ends at a stored span too, whose ancestors are those of load time.
fn nearest_timed<S: for<'a> LookupSpan<'a>>(
    layer: &LayerCore,
    span: &SpanRef<'_, S>,
) -> Option<Arc<TimedSpan>> {
    span.scope().skip(1).find_map(|ancestor| Tracked::find(&ancestor, layer))?.timed().cloned()
}

/// The registry gives a stored span its parent before any layer sees it, so this cannot be prevented.
pub fn warn_if_holding_open<S: for<'a> LookupSpan<'a>>(layer: &LayerCore, stored: &SpanRef<'_, S>) {
    let timed =
        stored.scope().find_map(|ancestor| Tracked::find(&ancestor, layer)?.timed().cloned());
    let Some(state) =
        timed.as_deref().map(TimedSpan::state).filter(|state| state.last_exit.is_some())
    else {
        return;
    };
    let message = format_args!(
        "the span {:?} cannot close or be exported while {}'s stored spans live, since they were \
         made inside it; load the model outside any span",
        state.row.name,
        stored.metadata().target()
    );
    layer.shared.notices().once("adoption", "holds open", message);
}
