//! Items that any thread leaves without meeting another, for someone to collect. `tests/loom.rs`
//! checks this file.
//!
//! The flags need no ordering of their own: each is set before a pass over the inboxes' locks, so a
//! push either comes before that pass, which finds its item, or after, and sees the flag.

use super::Sharded;
use super::sync::{AtomicBool, Mutex, Ordering, lock};

/// An inbox gives back the memory of a larger burst.
const KEPT: usize = 2048;

pub struct Inboxes<T> {
    inboxes: Sharded<Mutex<Vec<T>>>,
    is_closed: AtomicBool,
    is_dozing: AtomicBool,
}

impl<T> Default for Inboxes<T> {
    fn default() -> Self {
        let (inboxes, is_closed, is_dozing) = Default::default();
        Self { inboxes, is_closed, is_dozing }
    }
}

impl<T> Inboxes<T> {
    /// Returns false, and drops the item, if they are closed.
    pub fn push(&self, item: T) -> bool {
        let mut inbox = lock(self.inboxes.own());
        let is_open = !self.is_closed();
        if is_open {
            inbox.push(item);
        }
        is_open
    }

    pub fn collect_into(&self, all: &mut impl Extend<T>) {
        for mut inbox in self.inboxes.all().map(lock) {
            all.extend(inbox.drain(..));
            inbox.shrink_to(KEPT);
        }
    }

    /// The next collection then has every item that will ever be accepted.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// If the next collection then finds nothing, the collector may sleep until it is woken.
    pub fn set_dozing(&self, is_dozing: bool) {
        self.is_dozing.store(is_dozing, Ordering::Relaxed);
    }

    /// After a push: whether it is for this thread to wake the collector.
    pub fn must_wake(&self) -> bool {
        self.is_dozing.load(Ordering::Relaxed) && self.is_dozing.swap(false, Ordering::Relaxed)
    }
}
