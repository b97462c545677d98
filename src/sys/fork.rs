//! Tells a forked child from its parent.
//!
//! The child has none of our threads, but has their locks as they were, and CUDA does not work
//! there. So whatever it inherits from us does nothing.

use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made. Asking is a plain load, unlike asking for the pid.
#[derive(Clone, Copy)]
pub struct Origin(u32);

impl Origin {
    pub fn here() -> Self {
        #[cfg(unix)]
        handlers::register();
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A child may wrap streams of its own, so the global locks are held across the fork.
#[cfg(unix)]
mod handlers {
    use std::cell::Cell;
    use std::sync::Once;
    use std::sync::atomic::Ordering;

    use crate::sys::{registry, retired};

    struct Held {
        registry: registry::Locks,
        retired: retired::Locks,
        #[cfg(feature = "nvtx")]
        _nvtx: crate::sys::nvtx::Locks,
    }

    thread_local!(static HELD: Cell<Option<Held>> = const { Cell::new(None) });

    pub fn register() {
        static REGISTERED: Once = Once::new();
        REGISTERED.call_once(|| {
            // SAFETY: the handlers do not unwind, and take only locks that nobody holds for long.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
    }

    extern "C" fn before() {
        let locks = Held {
            registry: registry::Locks::take(),
            retired: retired::Locks::take(),
            #[cfg(feature = "nvtx")]
            _nvtx: crate::sys::nvtx::Locks::take(),
        };
        _ = HELD.try_with(|held| held.set(Some(locks)));
    }

    extern "C" fn in_parent() {
        _ = HELD.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        super::FORKS.fetch_add(1, Ordering::Relaxed);
        if let Ok(Some(Held { registry, retired, .. })) = HELD.try_with(Cell::take) {
            registry.release_in_child();
            retired.release_in_child();
        }
    }
}
