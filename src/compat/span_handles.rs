//! Two things that `trace_ids` needs, and that `tracing` 0.1 has no call for.
//!
//! Both use only documented behaviour. If that changes, a span has no `[gpu]` child or ends earlier.

use std::cell::Cell;

use tracing::span::Id;
use tracing::{Dispatch, Span};

/// A layer gets only a span's id, and the one way to a handle is to ask for the current span.
pub fn handle_if_current(id: &Id, subscriber: impl FnOnce() -> Option<Dispatch>) -> Option<Span> {
    let current = || Some(Span::current()).filter(|span| span.id().as_ref() == Some(id));
    // A span may be entered on a thread whose default subscriber is another, or none.
    current().or_else(|| tracing::dispatcher::with_default(&subscriber()?, current))
}

thread_local! {
    static PROLONGS: Cell<bool> = const { Cell::new(false) };
}

/// Makes the application's span last until now, since newer releases of tracing-opentelemetry end it
/// at its last exit.
pub fn prolong(span: &Span) {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            PROLONGS.set(false);
        }
    }
    PROLONGS.set(true);
    let _reset = Reset;
    drop(span.enter());
}

/// Such an entry has no work in it, and is not timed.
pub fn is_being_prolonged() -> bool {
    PROLONGS.get()
}
