//! Times spans that a library makes once, stores, and enters on every call.
//!
//! `tracing-opentelemetry` would export such a span once, when it is dropped, and file its children
//! under whichever trace was current at load. So a *stored* span is hidden from that layer, and
//! each sampled entry gets a *stand-in*: an ordinary span with the same callsite and fields, which
//! lives for that entry alone. Timing, export, events and children then need no special case.

mod stored;
mod targets;

use std::cell::{Cell, RefCell};

use tracing::Dispatch;
use tracing::span::{Attributes, Id, Record};

pub use stored::Stored;
pub use targets::Adopted;

use super::span_stack::{Key, SpanStack};

/// An entry of a stored span. It has no stand-in if its tree is not sampled.
struct StoredEntry {
    stored: Key,
    stand_in: Option<Id>,
}

thread_local! {
    static ENTRIES: RefCell<Vec<StoredEntry>> = const { RefCell::new(Vec::new()) };
    static MAKES_STAND_IN: Cell<bool> = const { Cell::new(false) };
}

fn with_entries<T>(access: impl FnOnce(&mut Vec<StoredEntry>) -> T) -> Option<T> {
    ENTRIES.try_with(|entries| Some(access(&mut *entries.try_borrow_mut().ok()?))).ok()?
}

/// Tells a stand-in from its stored span, while it is being filtered and created.
pub fn is_making_stand_in() -> bool {
    MAKES_STAND_IN.get()
}

/// Whether the tree of adopted entries that this thread is inside is sampled, if there is one.
pub fn is_tree_sampled(layer: usize) -> Option<bool> {
    with_entries(|all| Some(all.iter().rfind(|e| e.stored.layer == layer)?.stand_in.is_some()))?
}

/// Begins an entry that has no [`stand_in`] yet. Returns false if this thread is ending.
pub fn enter(key: &Key) -> bool {
    with_entries(|all| all.push(StoredEntry { stored: key.clone(), stand_in: None })).is_some()
}

/// This calls the whole subscriber, so no lock on a span's extensions may be held.
pub fn stand_in(key: &Key, stored: &Stored, subscriber: &Dispatch) {
    // A contextual parent would be the stored span, whose ancestors are those of load time. With
    // no timer around it, only a contextual one continues an attached OpenTelemetry context.
    let parent = SpanStack::with(|stack| Some(stack.innermost(key.layer)?.key.span.clone()));
    let metadata = stored.metadata;
    let stand_in = stored.with_values(|values| {
        let attributes = match parent {
            Some(parent) => Attributes::child_of(parent, metadata, values),
            None => Attributes::new(metadata, values),
        };
        let _making = MakingStandIn(MAKES_STAND_IN.replace(true));
        subscriber.enabled(metadata).then(|| subscriber.new_span(&attributes))
    });
    let Some(stand_in) = stand_in else { return };
    with_entries(|all| {
        all.iter_mut().rfind(|e| e.stored == *key).map(|e| e.stand_in = Some(stand_in.clone()))
    });
    subscriber.enter(&stand_in);
}

/// Puts the flag back, also if another layer panics.
struct MakingStandIn(bool);

impl Drop for MakingStandIn {
    fn drop(&mut self) {
        MAKES_STAND_IN.set(self.0);
    }
}

/// Ends the span's innermost entry on this thread, and returns false if it has none.
pub fn exit(key: &Key, subscriber: impl FnOnce() -> Option<Dispatch>) -> bool {
    let entry = with_entries(|entries| {
        Some(entries.remove(entries.iter().rposition(|entry| entry.stored == *key)?))
    });
    let Some(entry) = entry.flatten() else { return false };
    if let Some((stand_in, subscriber)) = entry.stand_in.and_then(|id| Some((id, subscriber()?))) {
        subscriber.exit(&stand_in);
        subscriber.try_close(stand_in);
    }
    true
}

/// Passes what was recorded on a stored span to the entry that this thread is inside.
pub fn record(key: &Key, values: &Record<'_>, subscriber: &Dispatch) {
    let stand_in = with_entries(|entries| {
        entries.iter().rfind(|entry| entry.stored == *key)?.stand_in.clone()
    });
    if let Some(stand_in) = stand_in.flatten() {
        subscriber.record(&stand_in, values);
    }
}
