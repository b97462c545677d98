//! The entries of calls that are timed, and the spans that stand in for them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
use tracing::Dispatch;
use tracing::span::{Attributes, Id, Record};

use super::calls::CallSpan;
use super::stored::Stored;
use super::targets::Adopted;
use crate::base::UniqueId;
use crate::stats::{AdoptedEntry, Place, Row, Statistics, TimedCall};

struct Entry {
    span: Id,
    stored: Arc<Stored>,
    call: Arc<TimedCall>,
    is_outermost: bool,
    began: Instant,
    /// What timing had cost this thread by then.
    cost_before: Duration,
    stand_in: Option<Id>,
    place: Option<Arc<Place>>,
    call_span: Option<Arc<CallSpan>>,
}

thread_local! {
    static ENTRIES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
    static MAKES_STAND_IN: Cell<bool> = const { Cell::new(false) };
    static COST: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The time that this thread has spent on stand-ins, which the spans that it was inside are longer by.
pub fn thread_cost() -> Duration {
    COST.get()
}

fn spend(time: Duration, call: &TimedCall, adopted: &Adopted) {
    COST.set(COST.get() + time);
    if call.is_noticeable {
        adopted.noticeable_cost.add(time);
    }
}

fn with_entries<T>(access: impl FnOnce(&mut Vec<Entry>) -> Option<T>) -> Option<T> {
    ENTRIES.try_with(|entries| access(&mut *entries.try_borrow_mut().ok()?)).ok()?
}

/// Tells a stand-in from its stored span, while it is being filtered and created.
pub fn is_making_stand_in() -> bool {
    MAKES_STAND_IN.get()
}

/// The call of the entry that this thread is inside, if any.
pub fn innermost_call(layer: UniqueId) -> Option<Arc<TimedCall>> {
    with_entries(|all| Some(all.iter().rfind(|own| own.stored.layer == layer)?.call.clone()))
}

/// Begins an entry inside `parent`, the timed span that this thread is in.
///
/// It calls the whole subscriber, so no lock of ours may be held.
pub fn enter(
    (span, stored): (&Id, &Arc<Stored>),
    call: &Arc<TimedCall>,
    parent: Option<Id>,
    adopted: &Adopted,
    subscriber: &Dispatch,
) {
    let (began, is_outermost) = (Instant::now(), innermost_call(stored.layer).is_none());
    let needs_a_root = is_outermost
        && parent.is_none()
        && !Context::map_current(|context| context.has_active_span());
    let call_span = needs_a_root.then(|| adopted.call_spans.current(stored, subscriber)).flatten();
    let root = call_span.as_ref().map(|span| span.id.clone());
    let entry = Entry {
        span: span.clone(),
        stored: stored.clone(),
        call: call.clone(),
        is_outermost,
        began,
        cost_before: thread_cost(),
        stand_in: None,
        place: None,
        call_span,
    };
    let is_kept = with_entries(|entries| {
        entries.push(entry);
        Some(())
    });
    if is_kept.is_some() {
        root.iter().for_each(|root| subscriber.enter(root));
        enter_stand_in(stored, parent.or(root), subscriber);
        spend(began.elapsed(), call, adopted);
    }
}

/// A contextual parent would be the stored span, whose ancestors are those of load time. With no timed
/// span around it, though, only a contextual one continues an attached OpenTelemetry context.
fn enter_stand_in(stored: &Stored, parent: Option<Id>, subscriber: &Dispatch) -> Option<()> {
    let metadata = stored.metadata;
    let stand_in = stored.with_values(|values| {
        let attributes = match parent {
            Some(parent) => Attributes::child_of(parent, metadata, values),
            None => Attributes::new(metadata, values),
        };
        let _making = MakingStandIn(MAKES_STAND_IN.replace(true));
        subscriber.enabled(metadata).then(|| subscriber.new_span(&attributes))
    })?;
    with_entries(|entries| entries.last_mut().map(|own| own.stand_in = Some(stand_in.clone())));
    subscriber.enter(&stand_in);
    Some(())
}

/// Finds the call and the place of the stand-in that is being made, if it is one of this `layer`.
pub fn describe_stand_in(
    layer: UniqueId,
    row: &Row,
    statistics: &Statistics,
) -> Option<AdoptedEntry> {
    with_entries(|entries| {
        let (own, outer) = entries.split_last_mut().filter(|(own, _)| own.stored.layer == layer)?;
        let find = |parent| statistics.rows.layers.place(parent, &row.name, own.stored.occupant());
        own.place = match outer.iter().rfind(|outer| outer.stored.layer == layer) {
            Some(outer) => outer.place.as_ref().and_then(|parent| find(Some(parent))),
            None => find(None),
        };
        let (call, place) = (own.call.clone(), own.place.clone());
        Some(AdoptedEntry { call, place, is_outermost: own.is_outermost })
    })
}

/// The address of the stored span, if `span` is the stand-in of this thread's innermost entry of one.
pub fn stored_behind(span: &Id) -> Option<usize> {
    with_entries(|entries| {
        let own = entries.last().filter(|entry| entry.stand_in.as_ref() == Some(span))?;
        Some(Arc::as_ptr(&own.stored).addr())
    })
}

/// Puts the flag back, also if another layer panics.
struct MakingStandIn(bool);

impl Drop for MakingStandIn {
    fn drop(&mut self) {
        MAKES_STAND_IN.set(self.0);
    }
}

/// Ends the span's innermost entry on this thread. Returns whether it had one.
pub fn exit(
    span: &Id,
    layer: UniqueId,
    adopted: &Adopted,
    subscriber: impl FnOnce() -> Option<Dispatch>,
) -> bool {
    let is_own = |own: &Entry| own.span == *span && own.stored.layer == layer;
    let entry = with_entries(|entries| Some(entries.remove(entries.iter().rposition(is_own)?)));
    let Some(entry) = entry else { return false };
    let left = Instant::now();
    if let Some(subscriber) = subscriber() {
        if let Some(stand_in) = entry.stand_in {
            subscriber.exit(&stand_in);
            subscriber.try_close(stand_in);
        }
        entry.call_span.inspect(|span| subscriber.exit(&span.id));
    }
    spend(left.elapsed(), &entry.call, adopted);
    if entry.is_outermost {
        entry.call.add_host_time(entry.began.elapsed(), thread_cost() - entry.cost_before);
    }
    true
}

/// Keeps what was recorded on a stored span, and passes it to the entry that this thread is inside.
pub fn record(stored: &Arc<Stored>, values: &Record<'_>, subscriber: Option<Dispatch>) {
    values.record(&mut stored.visitor());
    let stand_in = with_entries(|entries| {
        entries.iter().rfind(|entry| Arc::ptr_eq(&entry.stored, stored))?.stand_in.clone()
    });
    if let Some((stand_in, subscriber)) = stand_in.zip(subscriber) {
        subscriber.record(&stand_in, values);
    }
}
