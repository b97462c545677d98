//! The layer's part in adoption: what it does when a stored span is entered.

use std::sync::Arc;

use tracing::Subscriber;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::TimingLayer;
use crate::timing::adoption::{self, Stored};
use crate::timing::hand_over::HandOver;
use crate::timing::open_spans::OpenSpan;
use crate::timing::span_state::SpanState;

impl TimingLayer {
    pub(super) fn open_stored(&self, attributes: &Attributes<'_>, id: &Id) {
        self.adopted.note_match(attributes.metadata());
        self.spans.insert(id, OpenSpan::Stored(Stored::new(attributes)));
    }

    pub(super) fn note_stored(&self, id: &Id) {
        if matches!(self.hand_over, HandOver::Direct) {
            adoption::note_stored(id);
        }
    }

    /// Returns false if the span is not a stored one.
    #[inline(never)]
    pub(super) fn enter_stored<S: Subscriber + for<'a> LookupSpan<'a>>(
        &self,
        id: &Id,
        context: &Context<'_, S>,
    ) -> bool {
        let (key, mut tree) = (self.key(id), 0);
        let enter = |stored: &Arc<Stored>| {
            let begin_tree = || {
                tree = stored.count_tree();
                self.adopted.samples(tree)
            };
            adoption::enter(&key, begin_tree).then(|| stored.clone())
        };
        let Some(sampled) = self.spans.with_stored(id, enter) else { return false };
        if tree > 1 && tree.is_power_of_two() {
            self.warn_if_holding_open(id, context);
        }
        if let Some(stored) = sampled
            && let Some(subscriber) = self.subscriber()
        {
            adoption::stand_in(&key, &stored, &subscriber);
        }
        true
    }

    /// The registry gives a span its parent before any layer sees it, so this cannot be prevented.
    fn warn_if_holding_open<S: Subscriber + for<'a> LookupSpan<'a>>(
        &self,
        id: &Id,
        context: &Context<'_, S>,
    ) {
        let name_if_left = |state: &mut SpanState| state.last_exit.map(|_| state.row.name.clone());
        let mut ancestors = context.span_scope(id).into_iter().flatten();
        if let Some(Some(name)) =
            ancestors.find_map(|a| self.spans.with_timer(&a.id(), name_if_left))
        {
            let message = format_args!(
                "the span {name:?} cannot close or be exported while {}'s stored spans live, \
                 since they were made inside it; load the model outside any span",
                context.metadata(id).map_or("", |stored| stored.target())
            );
            self.recorder.notices.once("adoption", "holds open", message);
        }
    }
}
