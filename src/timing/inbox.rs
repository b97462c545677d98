//! The queues from the application's threads to the aggregator, and their limits.
//!
//! No message is ever dropped. A span asks for room before it begins an entry or is held, and every
//! message belongs to something that was given room, so the queues are bounded all the same.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::message::{Ended, Message};
use crate::base::{Inboxes, JobThread, OwnInbox, UniqueId, Untimed};
use crate::device::Origin;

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

    /// Returns `None` after shutdown.
    #[inline]
    pub fn for_messages(&self) -> Option<Sending<'_, Message>> {
        self.open(&self.messages)
    }

    /// Likewise, for a span that has been admitted.
    #[inline]
    pub fn for_ended(&self) -> Option<Sending<'_, Ended>> {
        self.open(&self.ended)
    }

    #[inline]
    fn open<'a, T>(&'a self, inboxes: &'a Inboxes<T>) -> Option<Sending<'a, T>> {
        Some(Sending { own: inboxes.own()?, inboxes, aggregator: &self.aggregator })
    }

    /// This is for a message that means nothing after shutdown.
    pub fn send(&self, message: Message) {
        if let Some(sending) = self.for_messages() {
            sending.send(message);
        }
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

/// This thread's queue. What is added while this is held is collected, even if the queue closes
/// meanwhile. So what is to be sent need not be put together before it is sure to be taken.
pub struct Sending<'a, T> {
    own: OwnInbox<'a, T>,
    inboxes: &'a Inboxes<T>,
    aggregator: &'a JobThread,
}

impl<T> Sending<'_, T> {
    /// Adds an item ahead of the one that is sent.
    #[inline(always)]
    pub fn add_with(&mut self, make: impl FnOnce() -> T) {
        self.own.push_with(make);
    }

    #[inline(always)]
    pub fn send(self, item: T) {
        self.send_with(|| item);
    }

    #[inline(always)]
    pub fn send_with(mut self, make: impl FnOnce() -> T) {
        self.own.push_with(make);
        drop(self.own);
        // Waking a thread costs more than the rest of a span, so a busy aggregator polls instead.
        if self.inboxes.must_wake() {
            self.aggregator.wake();
        }
    }
}
