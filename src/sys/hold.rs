//! Keeps the pools from shedding spare memory at every synchronise.
//!
//! glibc's trim threshold is left alone: setting it also freezes the threshold for `mmap`, which
//! makes large allocations many times slower for the rest of the process.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::context::Context;
use super::driver::Raw;
use super::memory::{RELEASE_THRESHOLD, with_pool};
use super::registry::with_live_streams;
use crate::base::lock;

const KEEP_ALL: u64 = u64::MAX;

static HOLDERS: AtomicUsize = AtomicUsize::new(0);

/// While one exists, the pool of every device with a live stream keeps what is freed into it.
/// Dropping it calls the driver, which may hang.
pub struct PoolHold(());

impl PoolHold {
    pub fn begin() -> Self {
        HOLDERS.fetch_add(1, Ordering::SeqCst);
        each_context(Context::hold_if_wanted);
        Self(())
    }
}

impl Drop for PoolHold {
    fn drop(&mut self) {
        if HOLDERS.fetch_sub(1, Ordering::SeqCst) == 1 {
            each_context(Context::stop_holding);
        }
    }
}

fn each_context(visit: fn(&Context)) {
    with_live_streams(|streams| {
        streams.iter().filter_map(|stream| stream.context()).for_each(visit)
    });
}

/// What to put back.
pub struct Held {
    pool: Raw,
    threshold: u64,
}

impl Context {
    pub(super) fn hold_if_wanted(&self) {
        let mut held = lock(&self.held);
        if HOLDERS.load(Ordering::SeqCst) == 0 {
            return;
        }
        with_pool(self, |pool| {
            let threshold = pool.bytes(RELEASE_THRESHOLD)?;
            if threshold != KEEP_ALL {
                pool.set_release_threshold(KEEP_ALL)?;
                *held = Some(Held { pool: pool.raw, threshold });
            }
            Ok(())
        });
    }

    pub(super) fn stop_holding(&self) {
        let Some(held) = lock(&self.held).take() else { return };
        with_pool(self, |pool| {
            // If the application has since chosen another pool or threshold, that stands.
            let is_ours = pool.raw == held.pool && pool.bytes(RELEASE_THRESHOLD)? == KEEP_ALL;
            if is_ours { pool.set_release_threshold(held.threshold) } else { Ok(()) }
        });
    }
}
