//! Wrappers for our own OpenTelemetry layer.
//!
//! They are here because `set_parent` and `context()` find that layer by a downcast, and passing a
//! downcast on is `unsafe`.

use std::any::TypeId;
use std::sync::Arc;

use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Dispatch, Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::thread_end::{unless_thread_is_ending, watch_entered_spans};
use crate::base::{Loss, Losses};

macro_rules! pass_on_to {
    ($layer:ident) => {
        fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
            self.$layer.on_record(id, values, context);
        }

        fn on_follows_from(&self, id: &Id, follows: &Id, context: Context<'_, S>) {
            self.$layer.on_follows_from(id, follows, context);
        }

        fn on_close(&self, id: Id, context: Context<'_, S>) {
            self.$layer.on_close(id, context);
        }

        unsafe fn downcast_raw(&self, id: TypeId) -> Option<*const ()> {
            // SAFETY: the wrapped layer lives as long as `self`, and vouches for its own answer.
            unsafe { self.$layer.downcast_raw(id) }
        }
    };
}

/// Keeps the layer from aborting the process. A span that is made as its thread ends is counted as lost.
pub struct UntilThreadEnds<L, E> {
    pub for_spans: L,
    /// The same layer with other options, which adds events to the spans of the first.
    pub for_events: E,
    pub lost: Arc<Losses>,
}

impl<S: Subscriber, L: Layer<S>, E: Layer<S>> Layer<S> for UntilThreadEnds<L, E> {
    pass_on_to!(for_spans);

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if unless_thread_is_ending(|| self.for_spans.on_new_span(attributes, id, context)).is_none()
        {
            self.lost.add(Loss::Shutdown, 1);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        unless_thread_is_ending(|| {
            self.for_spans.on_enter(id, context);
            watch_entered_spans();
        });
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        unless_thread_is_ending(|| self.for_spans.on_exit(id, context));
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        self.for_events.on_event(event, context);
    }
}

/// Spares a filtered layer the entries and exits that its filter is known to hide. It would look
/// each span up in the registry, only to find that out again.
pub struct SkipHidden<L> {
    pub filtered: L,
    pub is_hidden: fn(&Id) -> bool,
}

impl<S: Subscriber, L: Layer<S>> Layer<S> for SkipHidden<L> {
    pass_on_to!(filtered);

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if !(self.is_hidden)(id) {
            self.filtered.on_enter(id, context);
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        if !(self.is_hidden)(id) {
            self.filtered.on_exit(id, context);
        }
    }

    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.filtered.on_register_dispatch(subscriber);
    }

    fn on_layer(&mut self, subscriber: &mut S) {
        self.filtered.on_layer(subscriber);
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.filtered.register_callsite(metadata)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        self.filtered.max_level_hint()
    }

    fn enabled(&self, metadata: &Metadata<'_>, context: Context<'_, S>) -> bool {
        self.filtered.enabled(metadata, context)
    }

    fn event_enabled(&self, event: &Event<'_>, context: Context<'_, S>) -> bool {
        self.filtered.event_enabled(event, context)
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        self.filtered.on_new_span(attributes, id, context);
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        self.filtered.on_event(event, context);
    }
}
