//! Keeps OpenTelemetry from being called once this thread's locals are being destroyed.
//!
//! Its current context and `tracing-opentelemetry`'s stack of entered spans are thread-locals that
//! panic if used after their destruction, and a panic in a thread-local's destructor aborts the
//! process. Neither can be asked whether it is still there. But locals are destroyed in the reverse
//! order of their first use, so one of ours that is first used just after them is destroyed before.
//!
//! This is for opentelemetry 0.33 and tracing-opentelemetry 0.34. If they stop panicking, it only
//! loses the spans and events of a thread's last moments, which are counted.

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

fn watch() {
    // The application may have used the context itself, on a thread that we first see as it ends.
    let has_context = std::panic::catch_unwind(|| opentelemetry::Context::map_current(|_| ()));
    let is_running = has_context.is_ok() && AFTER_CONTEXT.try_with(|_| ()).is_ok();
    PHASE.set(if is_running { Phase::Running } else { Phase::Ending });
}

/// Call this after the OpenTelemetry layer has entered a span, and so made its stack.
#[cfg(feature = "_otlp")]
pub fn watch_entered_spans() {
    thread_local!(static AFTER_ENTERED_SPANS: Sentinel = const { Sentinel });
    _ = AFTER_ENTERED_SPANS.try_with(|_| ());
}
