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

#[cfg(not(unix))]
pub fn guard_global_locks() {}

#[cfg(unix)]
pub use handlers::guard_global_locks;

#[cfg(unix)]
mod handlers {
    use std::cell::Cell;
    use std::sync::Once;

    use crate::poller::pollers;
    use crate::registry;

    struct Held {
        registry: registry::Locks,
        pollers: pollers::Locks,
        of_telemetry: Option<Box<dyn FnOnce()>>,
    }

    thread_local!(static HELD: Cell<Option<Held>> = const { Cell::new(None) });

    /// Call this before any of those locks is first taken.
    pub fn guard_global_locks() {
        static REGISTERED: Once = Once::new();
        REGISTERED.call_once(|| {
            // SAFETY: the handlers do not unwind, and take only locks that nobody holds for long.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
    }

    extern "C" fn before() {
        let locks = Held {
            of_telemetry: super::LOCKS_OF_TELEMETRY.get().map(|take| take()),
            registry: registry::Locks::take(),
            pollers: pollers::Locks::take(),
        };
        _ = HELD.try_with(|held| held.set(Some(locks)));
    }

    extern "C" fn in_parent() {
        _ = HELD.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        if let Ok(Some(Held { registry, pollers, of_telemetry })) = HELD.try_with(Cell::take) {
            registry.release_in_child();
            pollers.release_in_child();
            of_telemetry.into_iter().for_each(|release| release());
        }
    }
}
