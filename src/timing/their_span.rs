//! A span that the application exports by itself, with any release of OpenTelemetry.
//!
//! All that we can learn of it is its ids, so its `[gpu]` child carries what we would have put on it.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanContext, SpanId, TraceFlags, TraceId};
use opentelemetry_sdk::trace::SpanData;
use tracing::span::Id;
use tracing::{Dispatch, Span};

use super::annotations::{Facts, device_child};
use super::gpu_time::GpuTime;
use crate::base::Notices;
use crate::base::names::scope;

/// Those of a trace and of a span in it. As arrays of bytes, they would be slow to move.
#[derive(Clone, Copy)]
pub struct Ids {
    trace: [u64; 2],
    span: u64,
}

type FindIds = dyn Fn(&Span) -> Option<Ids> + Send + Sync;

/// The application's way of finding a span's ids.
#[derive(Clone)]
pub struct TraceIds(Arc<FindIds>);

impl fmt::Debug for TraceIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TraceIds")
    }
}

impl TraceIds {
    pub fn new(
        find: impl Fn(&Span) -> Option<([u8; 16], [u8; 8])> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |span| {
            let (trace, span) = find(span)?;
            let trace = u128::from_be_bytes(trace);
            Some(Ids {
                trace: [(trace >> 64) as u64, trace as u64],
                span: u64::from_be_bytes(span),
            })
        }))
    }

    /// This runs the application's code, so no lock of ours may be held.
    #[inline]
    pub fn ask(&self, span: &Span, notices: &Notices) -> Identity {
        let ids = notices.survive("closure", "trace_ids", || self.0(span)).flatten();
        let Some(ids) = ids else { return Identity::NotSampled };
        if ids.trace[0] | ids.trace[1] == 0 || ids.span == 0 {
            let message = "trace_ids gave ids of all zeros, so a span has no [gpu] child: see that \
                           your OpenTelemetry layer's filter passes it, that the closure uses that \
                           layer's release, and that it returns None for a span that is not sampled";
            notices.once("set-up", "ids", message);
            return Identity::NotSampled;
        }
        Identity::Sampled(ids)
    }
}

/// What we know of an open span's ids.
#[derive(Clone, Copy)]
pub enum Identity {
    Unknown,
    NotSampled,
    Sampled(Ids),
}

impl Identity {
    #[inline]
    pub fn is_sampled(&self) -> Option<bool> {
        match self {
            Self::Unknown => None,
            known => Some(matches!(known, Self::Sampled(..))),
        }
    }
}

/// Puts in `slot` a handle of the span `id`, if that is the current span of its subscriber on this
/// thread. A handle is slow to move while it is new, so it is checked where it is kept.
#[inline]
pub fn keep_if_current(
    slot: &mut Option<Span>,
    id: &Id,
    subscriber: impl FnOnce() -> Option<Dispatch>,
) {
    if slot.insert(Span::current()).id().as_ref() != Some(id) {
        *slot = subscriber().and_then(|subscriber| if_current_in(&subscriber, id));
    }
}

/// A span may be entered on a thread whose default subscriber is another, or none.
#[cold]
fn if_current_in(subscriber: &Dispatch, id: &Id) -> Option<Span> {
    let current = tracing::dispatcher::with_default(subscriber, Span::current);
    (current.id().as_ref() == Some(id)).then_some(current)
}

thread_local! {
    static PROLONGS: Cell<bool> = const { Cell::new(false) };
}

/// Makes the application's span last until now, since newer releases end it at its last exit.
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
#[inline]
pub fn is_being_prolonged() -> bool {
    PROLONGS.get()
}

/// A closed span that is sampled.
pub struct TheirSpan {
    pub ids: Ids,
    pub name: Arc<str>,
    pub facts: Facts,
}

impl TheirSpan {
    pub fn child(
        self,
        gpu: &GpuTime,
        of_request: Vec<KeyValue>,
        ran: (SystemTime, SystemTime),
    ) -> SpanData {
        let mut attributes = self.facts.attributes(gpu);
        attributes.extend(of_request);
        let [high, low] = self.ids.trace.map(u128::from);
        let (trace, span) = (TraceId::from(high << 64 | low), SpanId::from(self.ids.span));
        let parent = SpanContext::new(trace, span, TraceFlags::SAMPLED, false, Default::default());
        device_child(&parent, &self.name, scope(), ran, attributes)
    }
}
