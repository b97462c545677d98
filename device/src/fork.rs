//! Holds our global locks across a `fork`, since the child may wrap streams of its own and must not
//! inherit them locked.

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
        let locks = Held { registry: registry::Locks::take(), pollers: pollers::Locks::take() };
        _ = HELD.try_with(|held| held.set(Some(locks)));
    }

    extern "C" fn in_parent() {
        _ = HELD.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        if let Ok(Some(Held { registry, pollers })) = HELD.try_with(Cell::take) {
            registry.release_in_child();
            pollers.release_in_child();
        }
    }
}
