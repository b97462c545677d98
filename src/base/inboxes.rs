//! Items that any thread leaves without meeting another, for someone to collect. `tests/loom.rs`
//! checks this file.
//!
//! The flags need no ordering of their own: each is set before a pass over the inboxes' locks, so a
//! push either comes before that pass, which finds its item, or after, and sees the flag.

use super::Sharded;
use super::prefetch::prefetch_next_slot;
use super::sync::{AtomicBool, Mutex, Ordering, lock};

/// An inbox gives back the memory of a larger burst.
const KEPT: usize = 2048;

pub struct Inboxes<T> {
    inboxes: Sharded<Mutex<Vec<T>>>,
    /// The collector swaps this for a full inbox, so that it holds up no thread while it works, and
    /// so that no thread frees what another has allocated.
    spare: Mutex<Vec<T>>,
    is_closed: AtomicBool,
    is_dozing: AtomicBool,
}

impl<T> Default for Inboxes<T> {
    fn default() -> Self {
        let (inboxes, spare, is_closed, is_dozing) = Default::default();
        Self { inboxes, spare, is_closed, is_dozing }
    }
}

impl<T> Inboxes<T> {
    /// Lets `add` add to this thread's inbox, unless they are closed. Returns whether it did.
    #[inline]
    pub fn add(&self, add: impl FnOnce(&mut Vec<T>)) -> bool {
        let mut inbox = lock(self.inboxes.own());
        let is_open = !self.is_closed();
        if is_open {
            add(&mut inbox);
            prefetch_next_slot(&inbox);
        }
        is_open
    }

    /// Gives the item back if they are closed.
    #[inline]
    pub fn push(&self, item: T) -> Result<(), T> {
        let mut inbox = lock(self.inboxes.own());
        if self.is_closed() {
            return Err(item);
        }
        inbox.push(item);
        prefetch_next_slot(&inbox);
        Ok(())
    }

    /// Hands every item to `take`. Those of one thread come in the order in which it left them.
    pub fn collect(&self, mut take: impl FnMut(T)) {
        let mut spare = lock(&self.spare);
        for mut inbox in self.inboxes.all().map(lock).filter(|inbox| !inbox.is_empty()) {
            std::mem::swap(&mut *inbox, &mut *spare);
            drop(inbox);
            spare.drain(..).for_each(&mut take);
            spare.shrink_to(KEPT);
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
