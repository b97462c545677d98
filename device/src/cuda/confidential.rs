//! Whether this machine runs under Confidential Computing, which only NVML can tell.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::fault::Fault;

static IS_ON: AtomicBool = AtomicBool::new(false);

/// From now on no entry is timed. The mode does not change without a reset of the GPU.
pub fn distrust_event_times() {
    IS_ON.store(true, Ordering::Relaxed);
}

pub fn ensure_trusted_times() -> Result<(), Fault> {
    if IS_ON.load(Ordering::Relaxed) { Err(Fault::Confidential) } else { Ok(()) }
}
