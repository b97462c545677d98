//! Times spans that a library makes once, stores, and enters on every call.
//!
//! `tracing-opentelemetry` would export such a span once, when it is dropped, and file its children
//! under whichever trace was current at load. So a *stored* span is hidden from that layer, and
//! each sampled entry gets a *stand-in*: an ordinary span with the same callsite and fields, which
//! lives for that entry alone. Timing, export, events and children then need no special case.

mod stored;
mod targets;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use tracing::Dispatch;
use tracing::span::{Attributes, Id, Record};

pub use stored::Stored;
pub use targets::Adopted;

/// An entry of a stored span. It has no stand-in if its tree is not sampled.
struct StoredEntry {
    stored: Arc<Stored>,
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

/// Begins an entry, and returns whether it should get a [`stand_in`]: as the entry around it did,
/// or else as `begin_tree` says.
pub fn enter(stored: &Arc<Stored>, begin_tree: impl FnOnce() -> bool) -> bool {
    let push = |entries: &mut Vec<StoredEntry>| {
        let outer = entries.iter().rfind(|entry| entry.stored.layer == stored.layer);
        let is_sampled = outer.map_or_else(begin_tree, |outer| outer.stand_in.is_some());
        entries.push(StoredEntry { stored: stored.clone(), stand_in: None });
        is_sampled
    };
    with_entries(push).unwrap_or(false)
}

/// Makes and enters a stand-in, as a child of `parent`: the timed span that this thread is inside. A
/// contextual parent would be the stored span, whose ancestors are those of load time. With no timed span
/// around it, though, only a contextual one continues an attached OpenTelemetry context.
///
/// This calls the whole subscriber, so no lock of ours may be held.
pub fn stand_in(stored: &Arc<Stored>, parent: Option<Id>, subscriber: &Dispatch) {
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
        all.iter_mut()
            .rfind(|e| Arc::ptr_eq(&e.stored, stored))
            .map(|e| e.stand_in = Some(stand_in.clone()))
    });
    subscriber.enter(&stand_in);
}

/// The address of the stored span, if `span` is the stand-in of this thread's innermost entry of one.
pub fn stored_behind(span: &Id) -> Option<usize> {
    with_entries(|entries| {
        let own = entries.last().filter(|entry| entry.stand_in.as_ref() == Some(span))?;
        Some(Arc::as_ptr(&own.stored).addr())
    })?
}

/// Puts the flag back, also if another layer panics.
struct MakingStandIn(bool);

impl Drop for MakingStandIn {
    fn drop(&mut self) {
        MAKES_STAND_IN.set(self.0);
    }
}

/// Ends the span's innermost entry on this thread.
pub fn exit(stored: &Arc<Stored>, subscriber: impl FnOnce() -> Option<Dispatch>) {
    let stand_in = with_entries(|entries| {
        entries
            .remove(entries.iter().rposition(|entry| Arc::ptr_eq(&entry.stored, stored))?)
            .stand_in
    });
    if let Some(stand_in) = stand_in.flatten()
        && let Some(subscriber) = subscriber()
    {
        subscriber.exit(&stand_in);
        subscriber.try_close(stand_in);
    }
}

/// Keeps what was recorded on a stored span, and passes it to the entry that this thread is inside.
pub fn record(stored: &Arc<Stored>, values: &Record<'_>, subscriber: Option<Dispatch>) {
    values.record(&mut stored.visitor());
    let stand_in = with_entries(|entries| {
        entries.iter().rfind(|entry| Arc::ptr_eq(&entry.stored, stored))?.stand_in.clone()
    });
    if let Some((stand_in, subscriber)) = stand_in.flatten().zip(subscriber) {
        subscriber.record(&stand_in, values);
    }
}
