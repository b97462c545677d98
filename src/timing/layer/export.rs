//! The layer's part in export by the application: asking for a span's ids, and listing its ticket.

use opentelemetry::trace::TraceContextExt;
use tracing::span::Id;
use tracing::{Span, Subscriber};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::TimingLayer;
use crate::sys::unless_thread_is_ending;
use crate::timing::hand_over::{HandOver, Listing};
use crate::timing::span_state::SpanState;
use crate::timing::their_span::{self, Identity};

impl TimingLayer {
    /// Call this only where `id` has just been entered, or is likely to be the current span.
    #[inline]
    pub(super) fn keep_handle(&self, id: &Id, state: &mut SpanState) {
        if matches!(state.identity, Identity::Unknown) && state.handle.is_none() {
            their_span::keep_if_current(&mut state.handle, id, || self.subscriber());
        }
    }

    pub(super) fn keep_handle_if_entered(&self, id: &Id) {
        if matches!(self.hand_over, HandOver::Theirs(_)) {
            self.spans.with_timer(id, |state| self.keep_handle(id, state));
        }
    }

    /// Returns whether the application exports the span, if that is for its closure to say.
    #[inline]
    pub fn ask_for_ids(&self, id: &Id, span: &Span) -> Option<bool> {
        let HandOver::Theirs(ids) = &self.hand_over else { return None };
        let identity = unless_thread_is_ending(|| ids.ask(span, &self.recorder.notices))?;
        self.spans.with_timer(id, |state| state.identity = identity);
        identity.is_sampled()
    }

    /// Lists the span's ticket for the application's processor. Do not call this for a span that is
    /// yet to be entered: asking for its exported id starts it, which breaks `set_parent`.
    /// If it had to look for the exported span, it returns whether there is one.
    #[inline]
    pub(super) fn list(&self, id: &Id) -> Option<bool> {
        if matches!(self.hand_over, HandOver::Listed(_)) { self.list_ticket(id) } else { None }
    }

    fn list_ticket(&self, id: &Id) -> Option<bool> {
        if self.spans.with_timer(id, |state| state.list(None))? {
            return None;
        }
        let context = tracing_opentelemetry::get_otel_context(id, &self.subscriber()?);
        let Some(context) = context else { return Some(false) };
        self.sightings.exported_span.note();
        if context.span().is_recording() {
            self.spans.with_timer(id, |state| state.list(Some(context.span().span_context())));
        }
        Some(true)
    }
}

/// Leaves the listing to the registry, which drops it once every layer has seen the span's close.
/// Returns whether the span will wait for the aggregator.
#[inline(never)]
pub fn keep_until_closed<S: Subscriber + for<'a> LookupSpan<'a>>(
    listing: Listing,
    id: &Id,
    context: &Context<'_, S>,
) -> bool {
    let (Some(span), is_awaited) = (context.span(id), listing.is_awaited) else { return false };
    let mut extensions = span.extensions_mut();
    let others: Option<Vec<Listing>> = extensions.remove();
    extensions.insert(Vec::from_iter(others.into_iter().flatten().chain([listing])));
    is_awaited
}
