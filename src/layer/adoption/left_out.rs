//! The entries of calls that are not timed, which are nearly all of a service's.
//!
//! There are hundreds in each token, so most are only counted, by their callsite's name. Finding the
//! stored span would cost several cache misses.

use std::cell::RefCell;

use tracing::span::Id;

use crate::base::UniqueId;

struct Entry {
    span: Id,
    layer: UniqueId,
    /// The summary was not paused when its call began.
    is_counted: bool,
}

thread_local! {
    static ENTRIES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

fn with_entries<T>(access: impl FnOnce(&mut Vec<Entry>) -> Option<T>) -> Option<T> {
    ENTRIES.try_with(|entries| access(&mut *entries.try_borrow_mut().ok()?)).ok()?
}

/// If this thread is inside such an entry, returns whether that is counted.
pub fn innermost(layer: UniqueId) -> Option<bool> {
    with_entries(|entries| Some(entries.iter().rfind(|own| own.layer == layer)?.is_counted))
}

pub fn enter(span: &Id, layer: UniqueId, is_counted: bool) {
    with_entries(|entries| {
        entries.push(Entry { span: span.clone(), layer, is_counted });
        Some(())
    });
}

/// Returns whether the span had such an entry.
pub fn exit(span: &Id, layer: UniqueId) -> bool {
    let is_own = |own: &Entry| own.span == *span && own.layer == layer;
    with_entries(|entries| Some(entries.remove(entries.iter().rposition(is_own)?))).is_some()
}
