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
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            static REGISTERED: std::sync::Once = std::sync::Once::new();
            REGISTERED.call_once(|| {
                // SAFETY: the handler only adds to an atomic.
                unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}
