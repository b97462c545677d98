//! The adopted entries that this thread is inside.
//!
//! An entry of a timed call has a stand-in span. An entry of a call that is left out is only
//! remembered here, so that the entries inside it are left out too.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
use tracing::Dispatch;
use tracing::span::{Id, Record};

use super::calls::{CallSpan, Treatment};
use super::cost::thread_cost;
use super::stored::Stored;
use super::targets::Adopted;
use crate::base::{UniqueId, with_local};
use crate::stats::{AdoptedEntry, Layers, Place, TimedCall};

struct Entry {
    span: Id,
    layer: UniqueId,
    kind: Kind,
}

enum Kind {
    Timed(Box<Timed>),
    LeftOut { is_counted: bool },
}

struct Timed {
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
}

impl Entry {
    fn timed(&mut self) -> Option<&mut Timed> {
        if let Kind::Timed(timed) = &mut self.kind { Some(timed) } else { None }
    }
}

/// Returns `None` if the thread is ending.
fn push(span: &Id, layer: UniqueId, kind: Kind) -> Option<()> {
    with_local(&ENTRIES, |entries| {
        entries.push(Entry { span: span.clone(), layer, kind });
        Some(())
    })
}

/// The treatment of the entry that this thread is inside, which a new entry inherits.
pub fn inherited(layer: UniqueId) -> Option<Treatment> {
    with_local(&ENTRIES, |entries| match entries.iter().rfind(|own| own.layer == layer)?.kind {
        Kind::Timed(ref timed) => Some(Treatment::Timed(timed.call.clone())),
        Kind::LeftOut { is_counted } => Some(Treatment::LeftOut { is_counted }),
    })
}

pub fn enter_left_out(span: &Id, layer: UniqueId, is_counted: bool) {
    push(span, layer, Kind::LeftOut { is_counted });
}

/// Begins an entry inside `parent`, the timed span that this thread is in.
///
/// It calls the whole subscriber, so no lock of ours may be held.
pub fn enter_timed(
    (span, stored): (&Id, &Arc<Stored>),
    call: &Arc<TimedCall>,
    parent: Option<Id>,
    adopted: &Adopted,
    subscriber: &Dispatch,
) {
    let (began, is_outermost) = (Instant::now(), inherited(stored.layer).is_none());
    let needs_a_root = is_outermost
        && parent.is_none()
        && !Context::map_current(|context| context.has_active_span());
    let call_span = needs_a_root.then(|| adopted.call_spans.current(stored, subscriber)).flatten();
    let root = call_span.as_ref().map(|span| span.id.clone());
    let timed = Timed {
        stored: stored.clone(),
        call: call.clone(),
        is_outermost,
        began,
        cost_before: thread_cost(),
        stand_in: None,
        place: None,
        call_span,
    };
    if push(span, stored.layer, Kind::Timed(Box::new(timed))).is_none() {
        return;
    }
    root.iter().for_each(|root| subscriber.enter(root));
    if let Some(stand_in) = stored.make_stand_in(parent.or(root), subscriber) {
        with_local(&ENTRIES, |all| all.last_mut()?.timed()?.stand_in.replace(stand_in.clone()));
        subscriber.enter(&stand_in);
    }
    adopted.noticeable_cost.spend(began.elapsed(), call);
}

/// Finds the call and the place of the stand-in that is being made, if it is one of this `layer`.
pub fn describe_stand_in(layer: UniqueId, name: &Arc<str>, model: &Layers) -> Option<AdoptedEntry> {
    with_local(&ENTRIES, |entries| {
        let (own, outer) = entries.split_last_mut().filter(|(own, _)| own.layer == layer)?;
        let own = own.timed()?;
        let find = |parent| model.place(parent, name, own.stored.occupant());
        own.place = match outer.iter_mut().rfind(|outer| outer.layer == layer) {
            Some(outer) => outer.timed()?.place.as_ref().and_then(|parent| find(Some(parent))),
            None => find(None),
        };
        let (call, place) = (own.call.clone(), own.place.clone());
        Some(AdoptedEntry { call, place, is_outermost: own.is_outermost })
    })
}

/// The address of the stored span, if `span` is the stand-in of this thread's innermost entry of one.
pub fn stored_behind(span: &Id) -> Option<usize> {
    with_local(&ENTRIES, |entries| {
        let own = entries.last_mut()?.timed().filter(|own| own.stand_in.as_ref() == Some(span))?;
        own.stored.address()
    })
}

/// Ends the span's innermost entry on this thread. Returns whether it had one.
pub fn exit(
    span: &Id,
    layer: UniqueId,
    adopted: &Adopted,
    subscriber: impl FnOnce() -> Option<Dispatch>,
) -> bool {
    let is_own = |own: &Entry| own.span == *span && own.layer == layer;
    let entry = with_local(&ENTRIES, |all| Some(all.remove(all.iter().rposition(is_own)?)));
    let Some(Entry { kind: Kind::Timed(timed), .. }) = entry else { return entry.is_some() };
    let left = Instant::now();
    if let Some(subscriber) = subscriber() {
        if let Some(stand_in) = timed.stand_in {
            subscriber.exit(&stand_in);
            subscriber.try_close(stand_in);
        }
        timed.call_span.inspect(|span| subscriber.exit(&span.id));
    }
    adopted.noticeable_cost.spend(left.elapsed(), &timed.call);
    if timed.is_outermost {
        timed.call.add_host_time(timed.began.elapsed(), thread_cost() - timed.cost_before);
    }
    true
}

/// Keeps what was recorded on a stored span, and passes it to the entry that this thread is inside.
pub fn record(stored: &Arc<Stored>, values: &Record<'_>, subscriber: Option<Dispatch>) {
    values.record(&mut stored.visitor());
    let stand_in = with_local(&ENTRIES, |entries| {
        let mut timed = entries.iter_mut().filter_map(Entry::timed);
        timed.rfind(|own| Arc::ptr_eq(&own.stored, stored))?.stand_in.clone()
    });
    if let Some((stand_in, subscriber)) = stand_in.zip(subscriber) {
        subscriber.record(&stand_in, values);
    }
}
