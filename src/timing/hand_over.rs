//! How the layer tells the span processor what to do with a span that OpenTelemetry ends.
//!
//! Our own OpenTelemetry layer calls the processor straight after the timing layer, on the same thread,
//! so a thread-local serves. With `build_parts` the layers may come in either order, so the ticket
//! is listed beforehand under the span's exported id.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use opentelemetry::trace::{SpanContext, SpanId, TraceId};
use tracing::Subscriber;
use tracing::span::Id;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

use super::annotations::Annotations;
use super::inbox::Inbox;
use super::message::Message;
use super::their_span::TraceIds;
use crate::base::{Notices, Sharded, UniqueId, lock};

pub enum HandOver {
    /// No span is exported.
    Nothing,
    /// Our own OpenTelemetry layer exports, and the ticket goes through a thread-local.
    Direct,
    /// The application exports its spans with no help from us, and there is no ticket.
    Theirs(TraceIds),
    /// This is `build_parts`.
    Listed(Arc<Directory>),
}

/// What the processor needs to know of one span.
pub struct Ticket {
    pub annotations: Annotations,
    /// The span's id, if the aggregator has results for it and so expects it.
    pub awaited_as: Option<UniqueId>,
}

impl Ticket {
    fn never_claimed(self, inbox: &Inbox) {
        if let Some(span) = self.awaited_as {
            inbox.send(Message::NotExported { span });
        }
    }
}

thread_local! {
    /// It has no destructor, so that it still works for a span that closes as its thread ends.
    static CLOSING: Cell<Option<ManuallyDrop<Ticket>>> = const { Cell::new(None) };
}

/// Leaves the ticket for the processor. [`EndHandOver`] must come after the OpenTelemetry layer.
#[inline]
pub fn leave(ticket: Ticket, inbox: &Inbox) {
    if let Some(earlier) = CLOSING.replace(Some(ManuallyDrop::new(ticket))) {
        ManuallyDrop::into_inner(earlier).never_claimed(inbox);
    }
}

/// Likewise for a span that ends on one of our own threads, and has no results to wait for.
pub fn leave_unawaited(annotations: Annotations) {
    CLOSING.set(Some(ManuallyDrop::new(Ticket { annotations, awaited_as: None })));
}

#[inline]
pub fn take() -> Option<Ticket> {
    CLOSING.take().map(ManuallyDrop::into_inner)
}

/// Takes back the ticket of a span that was not sampled, and so never reached the processor.
pub struct EndHandOver(pub Arc<Inbox>);

impl<S: Subscriber> Layer<S> for EndHandOver {
    fn on_close(&self, _: Id, _: Context<'_, S>) {
        if let Some(ticket) = take() {
            ticket.never_claimed(&self.0);
        }
    }
}

type ExportedId = (TraceId, SpanId);

/// The tickets of the application's open spans, by their exported ids.
pub struct Directory {
    tickets: Sharded<Mutex<HashMap<ExportedId, Ticket>>>,
    has_processor: AtomicBool,
    inbox: Arc<Inbox>,
    notices: Arc<Notices>,
}

impl Directory {
    pub fn new(inbox: Arc<Inbox>, notices: Arc<Notices>) -> Self {
        Self { tickets: Sharded::default(), has_processor: AtomicBool::new(false), inbox, notices }
    }

    /// The shard goes by span id, since a span may close on another thread than it was listed on.
    fn shard(&self, (_, span): &ExportedId) -> &Mutex<HashMap<ExportedId, Ticket>> {
        self.tickets.at(span.to_bytes()[7].into())
    }

    /// The ticket of a span that has just ended, if we have anything to add to it.
    pub fn claim(&self, span: &SpanContext) -> Option<Ticket> {
        if !self.has_processor.load(Ordering::Relaxed) {
            self.has_processor.store(true, Ordering::Relaxed);
        }
        let id = (span.trace_id(), span.span_id());
        lock(self.shard(&id)).remove(&id)
    }
}

/// One span's place in the [`Directory`], which it leaves when dropped.
pub struct Listing {
    directory: Arc<Directory>,
    id: Option<ExportedId>,
    /// Whether the last ticket that was listed makes the span wait for the aggregator.
    pub is_awaited: bool,
}

impl Listing {
    pub fn new(directory: Arc<Directory>) -> Self {
        Self { directory, id: None, is_awaited: false }
    }

    /// Lists the ticket under `exported` the first time, and later replaces it unless it is claimed.
    /// Returns false if the span's exported id is still unknown.
    pub fn update(&mut self, exported: Option<&SpanContext>, ticket: Ticket) -> bool {
        let first = exported.map(|span| (span.trace_id(), span.span_id()));
        let Some(id) = self.id.or(first) else { return false };
        let mut tickets = lock(self.directory.shard(&id));
        if self.id.replace(id).is_none() || tickets.contains_key(&id) {
            self.is_awaited = ticket.awaited_as.is_some();
            let own = ticket.awaited_as;
            // The subscriber may have this telemetry's layer twice.
            if let Some(other) = tickets.insert(id, ticket).filter(|old| old.awaited_as != own) {
                other.never_claimed(&self.directory.inbox);
            }
        }
        true
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let Directory { has_processor, inbox, notices, .. } = &*self.directory;
        let Some(id) = self.id.filter(|_| !inbox.origin.is_inherited()) else { return };
        let Some(ticket) = lock(self.directory.shard(&id)).remove(&id) else { return };
        ticket.never_claimed(inbox);
        if !has_processor.load(Ordering::Relaxed) {
            let message = "spans are being exported without their GPU time: wrap the tracer \
                           provider's span processor in Parts::span_processor";
            notices.once("set-up", "processor", message);
        }
    }
}
