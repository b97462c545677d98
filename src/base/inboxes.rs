//! Items that any thread leaves without meeting another, for someone to collect. `tests/loom.rs`
//! checks this file.
//!
//! The flags need no ordering of their own: each is set before a pass over the inboxes' locks, so a
//! push either comes before that pass, which finds its item, or after, and sees the flag.

use super::Sharded;
use super::in_place::push_in_place;
use super::lock;
use super::prefetch::prefetch_for_pushes;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

/// An inbox gives back the memory of a burst that is larger than both. With less, a busy thread
/// would have to grow its inbox again after every collection.
const KEPT_ITEMS: usize = 2048;
const KEPT_BYTES: usize = 1 << 20;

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
    /// This thread's inbox, unless they are closed.
    #[inline]
    pub fn own(&self) -> Option<OwnInbox<'_, T>> {
        let items = lock(self.inboxes.own());
        (!self.is_closed()).then_some(OwnInbox(items))
    }

    /// Hands every item to `take`. Those of one thread come in the order in which it left them.
    pub fn collect(&self, mut take: impl FnMut(T)) {
        self.collect_lists(|items| items.drain(..).for_each(&mut take));
    }

    /// Likewise, with a list for each thread. `take` must leave an empty list.
    pub fn collect_lists(&self, mut take: impl FnMut(&mut Vec<T>)) {
        let mut spare = lock(&self.spare);
        for mut inbox in self.inboxes.all().map(lock).filter(|inbox| !inbox.is_empty()) {
            std::mem::swap(&mut *inbox, &mut *spare);
            drop(inbox);
            take(&mut spare);
            spare.shrink_to(KEPT_ITEMS.max(KEPT_BYTES / size_of::<T>()));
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

/// What is pushed while this is held is collected together.
pub struct OwnInbox<'a, T>(MutexGuard<'a, Vec<T>>);

impl<T> OwnInbox<'_, T> {
    #[inline(always)]
    pub fn push(&mut self, item: T) {
        self.push_with(|| item);
    }

    /// `make` runs under the inbox's lock.
    #[inline(always)]
    pub fn push_with(&mut self, make: impl FnOnce() -> T) {
        push_in_place(&mut self.0, make);
        prefetch_for_pushes(&self.0);
    }

    pub fn waiting(&self) -> usize {
        self.0.len()
    }
}
