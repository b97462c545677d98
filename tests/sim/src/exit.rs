//! The driver tears itself down in an exit handler, which `cuInit` registers.
//!
//! Calls that come later are told that it is gone. An event call has been seen to crash instead, so
//! that is what it does here.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::*;

static IS_TORN_DOWN: AtomicBool = AtomicBool::new(false);

pub fn tear_down_at_exit() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Ordering::Relaxed) {
        register_teardown();
    }
}

pub fn register_teardown() {
    #[cfg(unix)]
    {
        extern "C" fn tear_down() {
            IS_TORN_DOWN.store(true, Ordering::Relaxed);
        }
        // SAFETY: the handler only stores to an atomic.
        assert_eq!(unsafe { libc::atexit(tear_down) }, 0, "atexit failed");
    }
}

pub fn is_torn_down() -> bool {
    IS_TORN_DOWN.load(Ordering::Relaxed)
}

/// The result of the call `name` once the driver is torn down.
pub fn late_call(name: &str) -> Outcome {
    if name.starts_with("cuEvent") {
        undefined(format_args!("{name} was called after the driver's exit handler"));
    }
    Err(DEINITIALIZED)
}
