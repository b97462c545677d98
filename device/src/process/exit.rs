//! Keeps our threads out of the drivers once the process is exiting.
//!
//! A driver tears itself down in an exit handler, while other threads still run, and a call made
//! then can crash the process. Our own exit handler runs earlier, and closes a gate on such calls.

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use super::gate::{Gate, Pass};

/// A driver call that is not blocked returns long before this.
pub const CALLS_END_WITHIN: Duration = Duration::from_millis(250);

static DRIVER_CALLS: LazyLock<Gate> = LazyLock::new(Gate::default);
static BEFORE_EXIT: OnceLock<fn()> = OnceLock::new();

/// A thread of ours holds the result while it calls CUDA, NVML or the application's device code.
/// It is `None` once the process is exiting.
pub fn unless_exiting() -> Option<Pass<'static>> {
    DRIVER_CALLS.enter()
}

pub fn is_exiting() -> bool {
    DRIVER_CALLS.is_closed()
}

/// Has the exit handler run `deliver` while the drivers can still be called. It must not unwind.
pub fn before_exit(deliver: fn()) {
    BEFORE_EXIT.get_or_init(|| deliver);
    register_exit_handler();
}

/// Exit handlers run in the reverse order of their registration, and ours needs the drivers. So call
/// this again whenever one has evidently started.
#[cfg(unix)]
pub fn register_exit_handler() {
    use std::process;
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::Relaxed;

    use super::sync::Deadline;

    /// A handler cannot be removed, and a program may make contexts without end.
    const MAX_REGISTRATIONS: u32 = 256;
    static REGISTRATIONS: AtomicU32 = AtomicU32::new(0);
    static REGISTERED_IN: AtomicU32 = AtomicU32::new(0);

    extern "C" fn at_exit() {
        if REGISTERED_IN.load(Relaxed) != process::id() || is_exiting() {
            return;
        }
        if let Some(deliver) = BEFORE_EXIT.get() {
            deliver();
        }
        Deadline::after(CALLS_END_WITHIN).poll(|| DRIVER_CALLS.close());
    }

    REGISTERED_IN.store(process::id(), Relaxed);
    let one_more = |count| (count < MAX_REGISTRATIONS).then_some(count + 1);
    if REGISTRATIONS.fetch_update(Relaxed, Relaxed, one_more).is_ok() {
        // SAFETY: the handler does not unwind, and does not call `exit`.
        unsafe { libc::atexit(at_exit) };
    }
}

/// Windows ends the other threads before it runs any handler.
#[cfg(not(unix))]
pub fn register_exit_handler() {}
