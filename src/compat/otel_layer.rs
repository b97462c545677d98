//! Wraps our tracing-opentelemetry 0.34 layer, which could otherwise panic or abort the process.
//!
//! - It must not be called as a thread ends; see `thread_end.rs`.
//! - Two such layers keep their data in the same slot of each span, and the second panics. So ours
//!   stands back if the subscriber has another.
//! - Its spans are found by a downcast, which `reload::Layer` does not pass on. Inside one, it
//!   stands back too.
//!
//! The type by which such a layer is found is private, so we watch one search for it. If a later
//! release searches in any other way than we expect, our layer stands back and says so.

use std::any::TypeId;
use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use tracing::dispatcher::WeakDispatch;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::thread_end::{unless_thread_is_ending, watch_entered_spans};
use crate::base::{Loss, Losses};

/// Why the layer cannot work in its subscriber.
#[derive(Clone, Copy)]
pub enum Conflict {
    AnotherLayer,
    InsideReload,
}

pub struct GuardedOtelLayer<L> {
    layer: L,
    subscriber: OnceLock<WeakDispatch>,
    /// This is found out at the first span.
    conflict: OnceLock<Option<Conflict>>,
    on_conflict: Box<dyn Fn(Conflict) + Send + Sync>,
    /// A span that is made as its thread ends is counted here.
    lost: Arc<Losses>,
}

/// The downcasts that have reached the layer at `address` during a search, in which it answers none.
#[derive(Clone, Copy)]
struct Search {
    address: usize,
    downcasts: u32,
    could_answer: bool,
}

thread_local! {
    static SEARCH: Cell<Option<Search>> = const { Cell::new(None) };
}

impl<L: 'static> GuardedOtelLayer<L> {
    pub fn new(
        layer: L,
        lost: Arc<Losses>,
        on_conflict: impl Fn(Conflict) + Send + Sync + 'static,
    ) -> Self {
        let (subscriber, conflict) = Default::default();
        Self { layer, subscriber, conflict, on_conflict: Box::new(on_conflict), lost }
    }

    fn active(&self) -> Option<&L> {
        self.conflict.get().is_none_or(Option::is_none).then_some(&self.layer)
    }

    /// A search begins with one downcast, which the first OpenTelemetry layer answers, and goes on
    /// to others only if that succeeds. So if we see none, a layer before us has answered, and if
    /// we see several, a layer after us has.
    fn find_conflict(&self, span: &Id) -> Option<Conflict> {
        let subscriber = self.subscriber.get()?.upgrade()?;
        if subscriber.downcast_ref::<Self>().is_none() {
            return Some(Conflict::InsideReload);
        }
        let address = std::ptr::from_ref(self).addr();
        SEARCH.set(Some(Search { address, downcasts: 0, could_answer: false }));
        tracing_opentelemetry::get_otel_context(span, &subscriber);
        let is_alone =
            SEARCH.take().is_some_and(|search| search.downcasts == 1 && search.could_answer);
        (!is_alone).then_some(Conflict::AnotherLayer)
    }
}

impl<S: Subscriber, L: Layer<S>> Layer<S> for GuardedOtelLayer<L> {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.subscriber.get_or_init(|| subscriber.downgrade());
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if self.conflict.get().is_none() {
            let conflict = self.find_conflict(id);
            conflict.into_iter().for_each(&self.on_conflict);
            self.conflict.get_or_init(|| conflict);
        }
        if let Some(layer) = self.active()
            && unless_thread_is_ending(|| layer.on_new_span(attributes, id, context)).is_none()
        {
            self.lost.add(Loss::Shutdown, 1);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(layer) = self.active() {
            layer.on_record(id, values, context);
        }
    }

    fn on_follows_from(&self, id: &Id, follows: &Id, context: Context<'_, S>) {
        if let Some(layer) = self.active() {
            layer.on_follows_from(id, follows, context);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        if let Some(layer) = self.active() {
            layer.on_event(event, context);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if let Some(layer) = self.active() {
            unless_thread_is_ending(|| {
                layer.on_enter(id, context);
                watch_entered_spans();
            });
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        if let Some(layer) = self.active() {
            unless_thread_is_ending(|| layer.on_exit(id, context));
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if let Some(layer) = self.active() {
            layer.on_close(id, context);
        }
    }

    unsafe fn downcast_raw(&self, id: TypeId) -> Option<*const ()> {
        if id == TypeId::of::<Self>() {
            return Some(std::ptr::from_ref(self).cast());
        }
        // SAFETY: the wrapped layer lives as long as `self`, and vouches for its own answer.
        let answer = unsafe { self.active()?.downcast_raw(id) };
        let is_own = |search: &Search| search.address == std::ptr::from_ref(self).addr();
        let Some(search) = SEARCH.get().filter(is_own) else { return answer };
        SEARCH.set(Some(Search {
            downcasts: search.downcasts + 1,
            could_answer: answer.is_some(),
            ..search
        }));
        None
    }
}
