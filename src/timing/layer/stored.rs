//! The layer's side of adoption: finding stored spans in the registry.

use std::sync::Arc;

use tracing::span::Attributes;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::{TimingLayer, keep};
use crate::timing::adoption::{self, Stored};
use crate::timing::frames::Key;
use crate::timing::timer::Timer;

impl TimingLayer {
    pub(super) fn stored<S: for<'a> LookupSpan<'a>>(
        &self,
        span: &SpanRef<'_, S>,
    ) -> Option<Arc<Stored>> {
        let stored = span.extensions().get::<Arc<Stored>>().cloned();
        stored.filter(|stored| stored.layer == self.key(&span.id()).layer)
    }

    pub(super) fn store<S: for<'a> LookupSpan<'a>>(
        &self,
        span: &SpanRef<'_, S>,
        values: &Attributes<'_>,
    ) {
        self.adopted.note_match(span.metadata());
        let made_in = span.parent().and_then(|parent| match self.stored(&parent) {
            Some(stored) => stored.made_in.clone(),
            None => self.timer(&parent).as_ref().map(Arc::downgrade),
        });
        let stored = Stored::new(self.key(&span.id()).layer, span.metadata(), made_in);
        values.record(&mut stored.visitor());
        keep(span, Arc::new(stored));
    }

    pub(super) fn timer_or_enter_stored<S: for<'a> LookupSpan<'a>>(
        &self,
        span: &SpanRef<'_, S>,
        key: &Key,
    ) -> Option<Arc<Timer>> {
        let extensions = span.extensions();
        let Some(stored) = extensions.get::<Arc<Stored>>().filter(|s| s.layer == key.layer) else {
            drop(extensions);
            return self.timer(span);
        };
        if adoption::enter(key, || {
            stored.begin_tree(self.adopted.one_in, &self.books.recorder.notices)
        }) {
            let stored = stored.clone();
            drop(extensions);
            self.subscriber().inspect(|subscriber| adoption::stand_in(key, &stored, subscriber));
        }
        None
    }
}
