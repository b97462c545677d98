//! Locks that never panic, and waits that always end.

// Others take these from here, so that a test can put loom's in their place.
pub use std::sync::atomic::{AtomicUsize, Ordering};
pub use std::sync::{Condvar, Mutex, MutexGuard};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

// Poisoning is ignored throughout: one thread's panic must not spread to every traced thread.

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// The moment at which to stop waiting.
#[derive(Clone, Copy)]
pub struct Deadline(Instant);

impl Deadline {
    /// Stands in for longer waits, since adding `Duration::MAX` to an `Instant` panics.
    pub const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

    pub fn after(wait: Duration) -> Self {
        Self(Instant::now() + wait.min(Self::LONGEST))
    }

    pub fn remaining(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    /// An earlier deadline, which leaves `reserve` (or at most half the time) for what follows.
    pub fn leaving(self, reserve: Duration) -> Self {
        Self(self.0 - reserve.min(self.remaining() / 2))
    }

    /// This deadline, or `wait` from now if that is sooner.
    pub fn within(self, wait: Duration) -> Self {
        Self(self.0.min(Self::after(wait).0))
    }

    /// Asks `is_done` every millisecond, and at least once. Returns whether it came to hold.
    pub fn poll(self, mut is_done: impl FnMut() -> bool) -> bool {
        while !is_done() {
            if self.remaining().is_zero() {
                return false;
            }
            std::thread::sleep(self.remaining().min(Duration::from_millis(1)));
        }
        true
    }

    /// Waits until `done` holds. Returns the guard, and whether it does.
    pub fn wait<'a, T>(
        self,
        changed: &Condvar,
        guard: MutexGuard<'a, T>,
        mut done: impl FnMut(&T) -> bool,
    ) -> (MutexGuard<'a, T>, bool) {
        let (guard, _) = changed
            .wait_timeout_while(guard, self.remaining(), |state| !done(state))
            .unwrap_or_else(PoisonError::into_inner);
        let is_done = done(&guard);
        (guard, is_done)
    }
}
