//! Times spans that a library makes once, stores, and enters on every call.
//!
//! `tracing-opentelemetry` would export such a span once, when it is dropped, and file its children
//! under whichever trace was current at load. So a `stored` span is hidden from that layer, and
//! each timed entry gets a *stand-in*: an ordinary span with the same callsite and fields, which
//! lives for that entry alone. Timing, export, events and children then need no special case.
//!
//! Entries are grouped into `calls` of the model, and the `budget` says which of those are timed.

mod budget;
mod calls;
mod stored;
mod targets;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
use tracing::Dispatch;
use tracing::span::{Attributes, Id, Record};

pub use calls::is_call_span;
pub use stored::Stored;
pub use targets::Adopted;

use crate::base::UniqueId;
use crate::stats::{AdoptedEntry, Place, Row, Statistics, TimedCall};
use calls::{CallSpan, Treatment};

/// An entry of a stored span.
struct StoredEntry {
    span: Id,
    stored: Arc<Stored>,
    treatment: Treatment,
    is_outermost: bool,
    /// It has the rest only if it is timed.
    stand_in: Option<Id>,
    place: Option<Arc<Place>>,
    call_span: Option<Arc<CallSpan>>,
    /// When it began, and what timing had cost this thread by then.
    began: Option<(Instant, Duration)>,
}

thread_local! {
    static ENTRIES: RefCell<Vec<StoredEntry>> = const { RefCell::new(Vec::new()) };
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

fn with_entries<T>(access: impl FnOnce(&mut Vec<StoredEntry>) -> Option<T>) -> Option<T> {
    ENTRIES.try_with(|entries| access(&mut *entries.try_borrow_mut().ok()?)).ok()?
}

/// Tells a stand-in from its stored span, while it is being filtered and created.
pub fn is_making_stand_in() -> bool {
    MAKES_STAND_IN.get()
}

/// What an entry needs of the layer that it is made in.
pub trait Surroundings {
    fn id(&self) -> UniqueId;
    fn adopted(&self) -> &Adopted;
    fn statistics(&self) -> &Statistics;
    fn subscriber(&self) -> Option<Dispatch>;
    /// The timed span that this thread is inside.
    fn innermost(&self) -> Option<(UniqueId, Id)>;
    /// Tells that span of a call that begins inside it, and that is `timed` or left out.
    fn note_call(&self, timed: Option<&TimedCall>);
}

/// Begins an entry. If it is an outermost one, this returns how many of those the span has had.
///
/// It calls the whole subscriber, so no lock of ours may be held.
pub fn enter(span: &Id, stored: Arc<Stored>, layer: &impl Surroundings) -> Option<u64> {
    let (adopted, statistics) = (layer.adopted(), layer.statistics());
    stored.note_entry();
    let inherited = with_entries(|entries| {
        Some(entries.iter().rfind(|outer| outer.stored.layer == stored.layer)?.treatment.clone())
    });
    let number = inherited.is_none().then(|| stored.count_outermost_entry());
    let treatment = inherited.or_else(|| {
        let begin = || {
            let call = adopted.begin_call(&stored, number.unwrap_or_default());
            layer.note_call(call.as_deref());
            let left_out = || Treatment::LeftOut { is_counted: !statistics.clock.is_paused() };
            call.map_or_else(left_out, Treatment::Timed)
        };
        let (treatment, ended) = calls::join(&stored, layer.innermost().map(|own| own.0), begin)?;
        ended.inspect(|span| adopted.call_spans.close(span));
        Some(treatment)
    })?;
    let timed = match &treatment {
        Treatment::Timed(call) => Some((stored.clone(), call.clone())),
        Treatment::LeftOut { is_counted } => {
            is_counted.then(|| stored.row(&statistics.rows).add_left_out());
            None
        }
    };
    let began = timed.is_some().then(|| (Instant::now(), thread_cost()));
    let (span, is_outermost) = (span.clone(), number.is_some());
    let (stand_in, place, call_span) = Default::default();
    let entry =
        StoredEntry { span, stored, treatment, is_outermost, stand_in, place, call_span, began };
    with_entries(|entries| {
        entries.push(entry);
        Some(())
    })?;
    if let Some(((stored, call), (began, _))) = timed.zip(began) {
        enter_stand_in(&stored, is_outermost, layer);
        spend(began.elapsed(), &call, adopted);
    }
    number
}

/// Makes and enters a stand-in, as a child of the timed span that this thread is inside. A
/// contextual parent would be the stored span, whose ancestors are those of load time. With no timed span
/// around it, though, only a contextual one continues an attached OpenTelemetry context.
fn enter_stand_in(
    stored: &Arc<Stored>,
    is_outermost: bool,
    layer: &impl Surroundings,
) -> Option<()> {
    let (subscriber, metadata) = (layer.subscriber()?, stored.metadata);
    let mut parent = layer.innermost().map(|own| own.1);
    if parent.is_none()
        && is_outermost
        && !Context::map_current(|context| context.has_active_span())
        && let Some(span) = layer.adopted().call_spans.current(stored, &subscriber)
    {
        let id = parent.insert(span.id.clone());
        with_entries(|entries| entries.last_mut().map(|own| own.call_span = Some(span)))?;
        subscriber.enter(id);
    }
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
        let Treatment::Timed(call) = &own.treatment else { return None };
        let find = |parent| statistics.rows.layers.place(parent, &row.name, own.stored.occupant());
        own.place = match outer.iter().rfind(|outer| outer.stored.layer == layer) {
            Some(outer) => outer.place.as_ref().and_then(|parent| find(Some(parent))),
            None => find(None),
        };
        let (call, place) = (call.clone(), own.place.clone());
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

/// Ends the span's innermost entry on this thread. Returns false if it is no stored span, or has none.
pub fn exit(span: &Id, layer: &impl Surroundings) -> bool {
    let entry = with_entries(|entries| {
        let at =
            entries.iter().rposition(|own| own.span == *span && own.stored.layer == layer.id())?;
        Some(entries.remove(at))
    });
    let Some(entry) = entry else { return false };
    if let (Treatment::Timed(call), Some((began, cost_before))) = (&entry.treatment, entry.began)
        && let Some(subscriber) = layer.subscriber()
    {
        let left = Instant::now();
        if let Some(stand_in) = entry.stand_in {
            subscriber.exit(&stand_in);
            subscriber.try_close(stand_in);
        }
        entry.call_span.inspect(|span| subscriber.exit(&span.id));
        spend(left.elapsed(), call, layer.adopted());
        if entry.is_outermost {
            call.add_host_time(began.elapsed(), thread_cost() - cost_before);
        }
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
