//! The queues from the application's threads to the aggregator, and their limits.
//!
//! No message is ever dropped. A span asks for room before it begins an entry or is held, and every
//! message belongs to something that was given room, so the queues are bounded all the same.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::message::{Ended, Message};
use crate::base::{Inboxes, JobThread, UniqueId, Untimed};
use crate::sys::Origin;

/// How much the spans that wait may [weigh](super::weight) together. It is a little less than our
/// export queue takes at once, since they may all be ready in the same moment.
pub const MAX_HELD_MIB: usize = 24;
/// How many more spans may wait than entries, since a request waits with no entry of its own.
const EXTRA_HELD: usize = 65_536;

pub struct Inbox {
    pub origin: Origin,
    pub max_pending: usize,
    messages: Inboxes<Message>,
    /// Ended spans have queues of their own, since they are several times the size of a message.
    ended: Inboxes<Ended>,
    aggregator: Arc<JobThread>,
    /// These count the entries that have room, the ended spans that have, and those spans' weight.
    pending: AtomicUsize,
    held: AtomicUsize,
    held_weight: AtomicUsize,
}

/// The room that the aggregator has finished with. It is given back once for a whole round, so
/// that the counters stay in the caches of the threads that make spans.
#[derive(Default)]
pub struct Freed {
    pub entries: usize,
    pub spans: usize,
    pub weight: usize,
}

fn try_add(counter: &AtomicUsize, amount: usize, limit: usize) -> bool {
    let add = |used: usize| used.checked_add(amount).filter(|&sum| sum <= limit);
    amount == 0 || counter.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
}

impl Inbox {
    pub fn new(max_pending: usize, aggregator: Arc<JobThread>) -> Self {
        let (messages, ended, pending, held, held_weight) = Default::default();
        Self {
            origin: Origin::here(),
            max_pending,
            messages,
            ended,
            aggregator,
            pending,
            held,
            held_weight,
        }
    }

    /// How many entries are open or waiting for the device.
    pub fn pending(&self) -> usize {
        self.pending.load(Ordering::Relaxed)
    }

    /// At the limit it is the new entry that goes untimed: the old ones are nearest completion.
    pub fn admit_entry(&self) -> bool {
        try_add(&self.pending, 1, self.max_pending)
    }

    pub fn free(&self, Freed { entries, spans, weight }: Freed) {
        for (counter, amount) in
            [(&self.pending, entries), (&self.held, spans), (&self.held_weight, weight)]
        {
            if amount > 0 {
                counter.fetch_sub(amount, Ordering::Relaxed);
            }
        }
    }

    /// Gives the message back after shutdown.
    #[inline]
    pub fn send(&self, message: Message) -> Option<Message> {
        if let Err(refused) = self.messages.push(message) {
            return Some(refused);
        }
        self.wake_if(self.messages.must_wake());
        None
    }

    /// Fails, with the reason, if the span cannot wait for its results.
    pub fn admit_span(&self, span: UniqueId, weight: usize) -> Result<(), Untimed> {
        let has_place = try_add(&self.held, 1, self.max_pending.saturating_add(EXTRA_HELD));
        if has_place && try_add(&self.held_weight, weight, MAX_HELD_MIB << 20) {
            return Ok(());
        }
        self.free(Freed { spans: has_place.into(), ..Freed::default() });
        self.send(Message::NotExported { span });
        Err(if self.is_closed() { Untimed::Timeout } else { Untimed::Overflow })
    }

    /// Takes a span that has been admitted, or gives it back after shutdown.
    #[inline]
    pub fn hold(&self, span: Ended) -> Option<Ended> {
        if let Err(refused) = self.ended.push(span) {
            return Some(refused);
        }
        self.wake_if(self.ended.must_wake());
        None
    }

    /// Waking a thread costs more than the rest of a span, so a busy aggregator polls instead.
    fn wake_if(&self, is_dozing: bool) {
        if is_dozing {
            self.aggregator.wake();
        }
    }

    /// If the next collections then find nothing, the aggregator may sleep until it is woken.
    pub fn set_dozing(&self, is_dozing: bool) {
        self.messages.set_dozing(is_dozing);
        self.ended.set_dozing(is_dozing);
    }

    pub fn collect_messages(&self, take: impl FnMut(Message)) {
        self.messages.collect(take);
    }

    pub fn collect_ended(&self, take: impl FnMut(Ended)) {
        self.ended.collect(take);
    }

    /// The next collections then have all that will ever be accepted.
    pub fn close(&self) {
        // No span may be accepted once the message that closes it can be refused.
        self.ended.close();
        self.messages.close();
    }

    pub fn is_closed(&self) -> bool {
        self.messages.is_closed()
    }
}
