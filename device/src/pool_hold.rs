//! Keeps the pools from shedding spare memory at every synchronise.
//!
//! glibc's trim threshold is left alone: setting it also freezes the threshold for `mmap`, which
//! makes large allocations many times slower for the rest of the process.

use std::sync::atomic::Ordering;

use crate::cuda::context::POOL_HOLDERS;
use crate::poller::pollers::contexts_in_use;

/// While one exists, the pool of every device with a live stream keeps what is freed into it.
/// Dropping it calls the driver, which may hang.
pub struct PoolHold(());

impl PoolHold {
    pub fn begin() -> Self {
        POOL_HOLDERS.fetch_add(1, Ordering::SeqCst);
        contexts_in_use().iter().for_each(|context| context.hold_pool_if_wanted());
        Self(())
    }
}

impl Drop for PoolHold {
    fn drop(&mut self) {
        if POOL_HOLDERS.fetch_sub(1, Ordering::SeqCst) == 1 {
            contexts_in_use().iter().for_each(|context| context.stop_holding_pool());
        }
    }
}
