//! Keeps OpenTelemetry from being called once this thread's locals are being destroyed.
//!
//! Its current context and `tracing-opentelemetry`'s stack of entered spans are thread-locals that
//! panic if used after their destruction, and a panic in a thread-local's destructor aborts the
//! process. Neither can be asked whether it is still there. But locals are destroyed in the reverse
//! order of their first use, so one of ours that is first used just after them is destroyed before.

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Unwatched,
    Running,
    Ending,
}

struct Sentinel;

impl Drop for Sentinel {
    fn drop(&mut self) {
        PHASE.set(Phase::Ending);
    }
}

thread_local! {
    /// This one has no destructor, so it can be read to the very end.
    static PHASE: Cell<Phase> = const { Cell::new(Phase::Unwatched) };
    static AFTER_CONTEXT: Sentinel = const { Sentinel };
}

/// Runs `call`, which uses OpenTelemetry's current context, unless that may be gone.
pub fn unless_thread_is_ending<T>(call: impl FnOnce() -> T) -> Option<T> {
    if PHASE.get() == Phase::Unwatched {
        watch();
    }
    (PHASE.get() == Phase::Running).then(call)
}

#[cold]
fn watch() {
    // The application may have used the context itself, on a thread that we first see as it ends.
    let has_context = std::panic::catch_unwind(|| opentelemetry::Context::map_current(|_| ()));
    let is_running = has_context.is_ok() && AFTER_CONTEXT.try_with(|_| ()).is_ok();
    PHASE.set(if is_running { Phase::Running } else { Phase::Ending });
}

#[cfg(feature = "_otlp")]
pub use layer::UntilThreadEnds;

#[cfg(feature = "_otlp")]
mod layer {
    use std::any::TypeId;

    use tracing::span::{Attributes, Id, Record};
    use tracing::{Event, Subscriber};
    use tracing_subscriber::layer::{Context, Layer};

    use super::{Sentinel, unless_thread_is_ending};

    thread_local!(static AFTER_ENTERED_SPANS: Sentinel = const { Sentinel });

    /// Wraps the OpenTelemetry layer. A span that is made as its thread ends is not exported.
    pub struct UntilThreadEnds<L>(pub L);

    impl<S: Subscriber, L: Layer<S>> Layer<S> for UntilThreadEnds<L> {
        fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
            unless_thread_is_ending(|| self.0.on_new_span(attributes, id, context));
        }

        fn on_enter(&self, id: &Id, context: Context<'_, S>) {
            unless_thread_is_ending(|| {
                self.0.on_enter(id, context);
                _ = AFTER_ENTERED_SPANS.try_with(|_| ());
            });
        }

        fn on_exit(&self, id: &Id, context: Context<'_, S>) {
            unless_thread_is_ending(|| self.0.on_exit(id, context));
        }

        fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
            self.0.on_record(id, values, context);
        }

        fn on_follows_from(&self, id: &Id, follows: &Id, context: Context<'_, S>) {
            self.0.on_follows_from(id, follows, context);
        }

        fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
            self.0.on_event(event, context);
        }

        fn on_close(&self, id: Id, context: Context<'_, S>) {
            self.0.on_close(id, context);
        }

        // `set_parent` and `context()` find the wrapped layer through this.
        unsafe fn downcast_raw(&self, id: TypeId) -> Option<*const ()> {
            // SAFETY: the wrapped layer lives as long as `self`, and vouches for its own answer.
            unsafe { self.0.downcast_raw(id) }
        }
    }
}
