//! The layer's side of adoption: keeping and finding stored spans in the registry.

use std::sync::Arc;

use tracing::span::{Attributes, Record};
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::TimingLayer;
use crate::timing::adoption::{self, Stored};
use crate::timing::span_stack::Key;

impl TimingLayer {
    fn stored<S: for<'a> LookupSpan<'a>>(&self, span: &SpanRef<'_, S>) -> Option<Arc<Stored>> {
        span.extensions().get::<Arc<Stored>>().filter(|s| s.layer == self.address()).cloned()
    }

    pub(super) fn store<S: for<'a> LookupSpan<'a>>(
        &self,
        span: &SpanRef<'_, S>,
        values: &Attributes<'_>,
    ) {
        self.adopted.note_match(span.metadata());
        let stored = Stored::new(self.address(), span.metadata());
        values.record(&mut stored.visitor());
        let mut extensions = span.extensions_mut();
        // `insert` panics on a second value, as there would be with two of our layers.
        if extensions.get_mut::<Arc<Stored>>().is_none() {
            extensions.insert(Arc::new(stored));
        }
    }

    pub(super) fn record_on_stored<S: for<'a> LookupSpan<'a>>(
        &self,
        span: &SpanRef<'_, S>,
        values: &Record<'_>,
    ) {
        if let Some((stored, subscriber)) = self.stored(span).zip(self.subscriber()) {
            values.record(&mut stored.visitor());
            adoption::record(&self.key(&span.id()), values, &subscriber);
        }
    }

    /// Returns false if the span is a stand-in, and so an ordinary timer.
    pub(super) fn enter_stored<S: for<'a> LookupSpan<'a>>(
        &self,
        span: &SpanRef<'_, S>,
        key: &Key,
    ) -> bool {
        let is_sampled = adoption::is_tree_sampled(key.layer);
        if is_sampled == Some(false) {
            adoption::enter(key);
            return true;
        }
        let Some(stored) = self.stored(span) else { return false };
        let is_sampled = is_sampled.unwrap_or_else(|| {
            let number = stored.count_tree();
            if number > 1 && number.is_power_of_two() {
                self.warn_if_holding_open(span);
            }
            self.adopted.samples(number)
        });
        if adoption::enter(key)
            && is_sampled
            && let Some(subscriber) = self.subscriber()
        {
            adoption::stand_in(key, &stored, &subscriber);
        }
        true
    }

    /// The registry gives a span its parent before any layer sees it, so this cannot be prevented.
    fn warn_if_holding_open<S: for<'a> LookupSpan<'a>>(&self, stored: &SpanRef<'_, S>) {
        let made_in = stored.scope().find_map(|ancestor| {
            self.with_state(&ancestor, |state| state.last_exit.map(|_| state.row.name.clone()))
        });
        if let Some(name) = made_in.flatten() {
            let message = format_args!(
                "the span {name:?} cannot close or be exported while {}'s stored spans live, \
                 since they were made inside it; load the model outside any span",
                stored.metadata().target()
            );
            self.recorder.notices.once("adoption", "holds open", message);
        }
    }
}
