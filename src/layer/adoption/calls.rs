//! Groups the outermost adopted entries of a thread into *calls* of the model.
//!
//! Many models have no span around all their layers, so a call is dozens of such entries. They are
//! timed together or not at all, and are one trace. Nothing marks the end of a call, so the next one
//! begins when a span comes again, or the timed span around them is another.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use foldhash::HashSet;
use tracing::callsite::{DefaultCallsite, Identifier};
use tracing::field::FieldSet;
use tracing::metadata::Kind;
use tracing::span::{Attributes, Id};
use tracing::{Dispatch, Level, Metadata};

use super::stored::Stored;
use crate::base::names::TARGET;
use crate::base::{UniqueId, lock, with_local};
use crate::stats::TimedCall;

/// A thread's root is closed within two seconds of its last use, so few programs come near this limit.
const MAX_CALL_SPANS: usize = 4096;
/// Spans that are made for each entry never come again, so a call also ends after this many entries.
const MAX_OUTERMOST_ENTRIES: usize = 4096;

/// What becomes of the entries of one call.
#[derive(Clone)]
pub enum Treatment {
    Timed(Arc<TimedCall>),
    /// It is counted as left out, unless the summary is paused.
    LeftOut {
        is_counted: bool,
    },
}

struct Call {
    /// Ids rise with time, so a span with a higher one was made during the call and begins another.
    id: UniqueId,
    layer: UniqueId,
    around: Option<UniqueId>,
    first: Weak<Stored>,
    entered: HashSet<Id>,
    treatment: Treatment,
    span: Option<Weak<CallSpan>>,
}

thread_local! {
    static CALL: RefCell<Option<Call>> = const { RefCell::new(None) };
}

impl Call {
    /// Returns whether the span's entry is a part of it.
    fn add(&mut self, span: &Id, layer: UniqueId, around: Option<UniqueId>) -> bool {
        let is_added = (self.layer, self.around) == (layer, around)
            && self.span.as_ref().is_none_or(|span| span.strong_count() > 0)
            && self.entered.len() < MAX_OUTERMOST_ENTRIES
            && self.entered.insert(span.clone());
        if is_added && self.entered.len() == 2 {
            self.first.upgrade().inspect(|first| first.note_followers());
        }
        is_added
    }
}

/// Adds an outermost entry to this thread's call, if that is left out. Returns whether it is counted.
pub fn join_if_left_out(span: &Id, layer: UniqueId, around: Option<UniqueId>) -> Option<bool> {
    with_local(&CALL, |call| {
        let call = call.as_mut()?;
        let Treatment::LeftOut { is_counted } = call.treatment else { return None };
        call.add(span, layer, around).then_some(is_counted)
    })
}

/// Adds an outermost entry to this thread's call, or begins one that gets the `treatment`. `around` is
/// the timed span that the thread is inside. It also returns the span of a call that has just ended.
pub fn join(
    span: &Id,
    stored: &Arc<Stored>,
    around: Option<UniqueId>,
    treatment: impl FnOnce() -> Treatment,
) -> Option<(Treatment, Option<Weak<CallSpan>>)> {
    with_local(&CALL, |current| {
        if let Some(call) = current
            && stored.id < call.id
            && call.add(span, stored.layer, around)
        {
            return Some((call.treatment.clone(), None));
        }
        let (mut entered, ended) =
            current.take().map(|call| (call.entered, call.span)).unwrap_or_default();
        entered.clear();
        entered.insert(span.clone());
        let (id, first, treatment) = (UniqueId::next(), Arc::downgrade(stored), treatment());
        let call = Call { id, layer: stored.layer, around, first, entered, treatment, span: None };
        Some((current.insert(call).treatment.clone(), ended))
    })
}

/// The root of the trace of a call that has no span of the application's around it.
///
/// It is entered with each outermost entry, so it lasts until the last of them, whenever it is closed.
#[derive(Debug)]
pub struct CallSpan {
    pub id: Id,
    subscriber: Dispatch,
    was_used: AtomicBool,
}

static CALLSITE: DefaultCallsite = DefaultCallsite::new(&METADATA);
static METADATA: Metadata<'static> = {
    let fields = FieldSet::new(&[], Identifier(&CALLSITE));
    Metadata::new("model_call", TARGET, Level::INFO, None, None, None, fields, Kind::SPAN)
};

pub fn is_call_span(metadata: &Metadata<'_>) -> bool {
    std::ptr::eq(metadata, &METADATA)
}

impl Drop for CallSpan {
    fn drop(&mut self) {
        self.subscriber.try_close(self.id.clone());
    }
}

/// The spans of the calls that may go on. Their threads do not own them, since a thread may stay idle
/// for good, and must not call the subscriber as it ends.
#[derive(Debug, Default)]
pub struct CallSpans(Mutex<Vec<Arc<CallSpan>>>);

impl CallSpans {
    /// The root span of this thread's call, which is made if need be. A call that seems to consist of
    /// `stored` alone gets none. This may call the whole subscriber.
    pub fn current(&self, stored: &Stored, subscriber: &Dispatch) -> Option<Arc<CallSpan>> {
        let (known, entered) = with_local(&CALL, |call| {
            let call = call.as_ref()?;
            Some((call.span.as_ref().and_then(Weak::upgrade), call.entered.len()))
        })?;
        if let Some(span) = known {
            span.was_used.store(true, Ordering::Relaxed);
            return Some(span);
        }
        let is_alone = entered == 1 && !stored.may_have_followers();
        if is_alone || lock(&self.0).len() >= MAX_CALL_SPANS || !subscriber.enabled(&METADATA) {
            return None;
        }
        let id = subscriber
            .new_span(&Attributes::new_root(&METADATA, &METADATA.fields().value_set_all(&[])));
        let span = Arc::new(CallSpan { id, subscriber: subscriber.clone(), was_used: true.into() });
        lock(&self.0).push(span.clone());
        with_local(&CALL, |call| call.as_mut().map(|call| call.span = Some(Arc::downgrade(&span))));
        Some(span)
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    pub fn close(&self, span: &Weak<CallSpan>) {
        self.close_if(|own| std::ptr::eq(Arc::as_ptr(own), span.as_ptr()));
    }

    /// Closes the roots that have not been used since this was last called.
    pub fn close_idle(&self) {
        self.close_if(|own| {
            let is_entered = Arc::strong_count(own) > 1;
            !own.was_used.swap(is_entered, Ordering::Relaxed) && !is_entered
        });
    }

    pub fn close_all(&self) {
        self.close_if(|_| true);
    }

    fn close_if(&self, is_over: impl FnMut(&mut Arc<CallSpan>) -> bool) {
        // Closing calls the subscriber, so they are dropped after the lock.
        let _closed = Vec::from_iter(lock(&self.0).extract_if(.., is_over));
    }
}
