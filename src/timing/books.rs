//! What all the timers of one layer share, and how the span processor finds one of them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use foldhash::HashMap;
use opentelemetry::trace::{SpanContext, SpanId, TraceId};

use super::at_hand;
use super::recorder::Recorder;
use super::timer::Timer;
use crate::base::{Sharded, lock};
use crate::sys::Origin;

pub type ExportedId = (TraceId, SpanId);

type Listing = Mutex<HashMap<ExportedId, Weak<Timer>>>;

pub struct Books {
    pub recorder: Recorder,
    pub origin: Origin,
    /// In `init`'s subscriber we know the layers' order, so timers are handed over and not listed.
    pub is_own_subscriber: bool,
    /// By span id, since a span may close on another thread than it was listed on.
    listed: Sharded<Listing>,
    processor_works: AtomicBool,
}

impl Books {
    pub fn new(recorder: Recorder, is_own_subscriber: bool) -> Self {
        let (listed, processor_works) = Default::default();
        Self { recorder, origin: Origin::here(), is_own_subscriber, listed, processor_works }
    }

    fn listing(&self, (_, span): &ExportedId) -> &Listing {
        self.listed.at(span.to_bytes()[7].into())
    }

    pub fn list(&self, id: ExportedId, timer: &Arc<Timer>) {
        lock(self.listing(&id)).insert(id, Arc::downgrade(timer));
    }

    /// The timer of a span that the SDK has just ended, if it has anything to add.
    pub fn claim(&self, span: &SpanContext) -> Option<Arc<Timer>> {
        if self.origin.is_inherited() {
            return None;
        }
        if self.is_own_subscriber {
            return at_hand::take_handed_over();
        }
        if !self.processor_works.load(Ordering::Relaxed) {
            self.processor_works.store(true, Ordering::Relaxed);
        }
        let id = (span.trace_id(), span.span_id());
        let timer = lock(self.listing(&id)).remove(&id);
        timer?.upgrade()
    }

    /// For a timer that ends without having been claimed.
    pub fn unlist(&self, id: ExportedId) {
        if self.origin.is_inherited() {
            return;
        }
        lock(self.listing(&id)).remove(&id);
        if !self.processor_works.load(Ordering::Relaxed) {
            self.recorder.notices.once(
                "set-up",
                "processor",
                "spans are being exported without their GPU time: wrap the tracer provider's \
                 span processor in Parts::span_processor",
            );
        }
    }
}
