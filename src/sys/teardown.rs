//! Keeps our threads out of the drivers once the process is exiting.
//!
//! A driver tears itself down in an exit handler, while other threads still run, and a call made
//! then can crash the process. Our own exit handler runs earlier, and closes this gate.

use std::sync::LazyLock;

use super::gate::{Gate, Pass};

static DRIVER_CALLS: LazyLock<Gate> = LazyLock::new(Gate::default);

/// A thread of ours holds the result while it calls CUDA, NVML or the application's device code.
/// It is `None` once the process is exiting.
pub fn unless_exiting() -> Option<Pass<'static>> {
    DRIVER_CALLS.enter()
}

pub fn is_exiting() -> bool {
    DRIVER_CALLS.is_closed()
}

/// Forbids any further call, and returns whether those that had begun have returned.
#[cfg(unix)]
pub fn forbid_driver_calls() -> bool {
    DRIVER_CALLS.close()
}
