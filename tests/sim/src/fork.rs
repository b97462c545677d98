//! The driver is unusable in a child that was forked after `cuInit`.
//!
//! Comparing process ids would add a system call to every driver call, which the benchmark would
//! charge to the spans. A lock is no use either, since another thread may hold it at the fork.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_FORKED: AtomicBool = AtomicBool::new(false);

pub fn is_forked() -> bool {
    IS_FORKED.load(Ordering::Relaxed)
}

/// From now on, `is_forked` is true in every child.
pub fn watch() {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if IS_WATCHING.swap(true, Ordering::Relaxed) {
        return;
    }
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            IS_FORKED.store(true, Ordering::Relaxed);
        }
        // SAFETY: the handler only stores to an atomic, which a forked child may do.
        let code = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        assert_eq!(code, 0, "pthread_atfork failed");
    }
}
