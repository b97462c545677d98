//! Holds our global locks across a `fork`, since the child may wrap streams of its own and must not
//! inherit them locked.

use std::sync::OnceLock;

/// Takes some global locks. The parent releases them by dropping the result, and the child by
/// calling it.
pub type TakeLocks = fn() -> Box<dyn FnOnce()>;

static LOCKS_OF_TELEMETRY: OnceLock<TakeLocks> = OnceLock::new();

/// Adds the global locks of `tracing-gpu`. Call this before any of them is first taken.
pub fn hold_across_forks(take: TakeLocks) {
    LOCKS_OF_TELEMETRY.get_or_init(|| take);
    guard_global_locks();
}

/// Call this before any of this crate's global locks is first taken.
#[cfg(unix)]
pub fn guard_global_locks() {
    use std::cell::Cell;
    use std::sync::Once;

    thread_local!(static HELD: Cell<Vec<Box<dyn FnOnce()>>> = const { Cell::new(Vec::new()) });

    extern "C" fn before() {
        let own = [crate::registry::lock_for_fork, crate::poller::pollers::lock_for_fork];
        let locks = LOCKS_OF_TELEMETRY.get().into_iter().chain(&own).map(|take| take());
        _ = HELD.try_with(|held| held.set(locks.collect()));
    }

    extern "C" fn in_parent() {
        _ = HELD.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        HELD.try_with(Cell::take).into_iter().flatten().for_each(|release| release());
    }

    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handlers do not unwind, and take only locks that nobody holds for long.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}

#[cfg(not(unix))]
pub fn guard_global_locks() {}
