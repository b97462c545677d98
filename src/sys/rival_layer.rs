//! Makes our OpenTelemetry layer stand back if the subscriber has another of the same release.
//!
//! Both would keep their data in the same slot of each span, and the second would panic. The type
//! by which such a layer is found is private, so we look for one by watching a search for it.

use std::any::TypeId;
use std::cell::Cell;
use std::sync::OnceLock;

use tracing::dispatcher::WeakDispatch;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

pub struct UnlessRivalled<L> {
    layer: L,
    subscriber: OnceLock<WeakDispatch>,
    is_alone: OnceLock<bool>,
    on_rival: Box<dyn Fn() + Send + Sync>,
}

/// How a search has gone for the layer at `address`, which answers nothing meanwhile.
#[derive(Clone, Copy)]
struct Search {
    address: usize,
    questions: u32,
    had_the_answer: bool,
}

thread_local! {
    static SEARCH: Cell<Option<Search>> = const { Cell::new(None) };
}

impl<L> UnlessRivalled<L> {
    pub fn new(layer: L, on_rival: impl Fn() + Send + Sync + 'static) -> Self {
        let (subscriber, is_alone) = Default::default();
        Self { layer, subscriber, is_alone, on_rival: Box::new(on_rival) }
    }

    #[inline]
    fn active(&self) -> Option<&L> {
        (self.is_alone.get() != Some(&false)).then_some(&self.layer)
    }

    /// A rival that comes earlier in the search spares us its first question, and one that comes
    /// later goes on to ask more. So we are alone if the one question was the one that we can answer.
    #[cold]
    fn search(&self, span: &Id) {
        let is_alone = self.subscriber.get().and_then(WeakDispatch::upgrade).is_none_or(|all| {
            let address = std::ptr::from_ref(self).addr();
            SEARCH.set(Some(Search { address, questions: 0, had_the_answer: false }));
            tracing_opentelemetry::get_otel_context(span, &all);
            SEARCH.take().is_some_and(|search| search.questions == 1 && search.had_the_answer)
        });
        if self.is_alone.set(is_alone).is_ok() && !is_alone {
            (self.on_rival)();
        }
    }
}

impl<S: Subscriber, L: Layer<S>> Layer<S> for UnlessRivalled<L> {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.subscriber.get_or_init(|| subscriber.downgrade());
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if self.is_alone.get().is_none() {
            self.search(id);
        }
        if let Some(layer) = self.active() {
            layer.on_new_span(attributes, id, context);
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
            layer.on_enter(id, context);
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        if let Some(layer) = self.active() {
            layer.on_exit(id, context);
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if let Some(layer) = self.active() {
            layer.on_close(id, context);
        }
    }

    unsafe fn downcast_raw(&self, id: TypeId) -> Option<*const ()> {
        // SAFETY: the wrapped layer lives as long as `self`, and vouches for its own answer.
        let answer = unsafe { self.active()?.downcast_raw(id) };
        let is_own = |search: &Search| search.address == std::ptr::from_ref(self).addr();
        let Some(search) = SEARCH.get().filter(is_own) else { return answer };
        let questions = search.questions + 1;
        SEARCH.set(Some(Search { questions, had_the_answer: answer.is_some(), ..search }));
        None
    }
}
