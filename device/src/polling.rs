//! What one telemetry holds while it runs: the pollers' threads and, if asked to, the pools' spare
//! memory. Its part in the safety contract of `Stream::from_raw` is here too.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::cuda::context::POOL_HOLDERS;
use crate::fork;
use crate::poller::pollers;
use crate::poller::thread::{Dropped, Poller};
use crate::process::{CALLS_END_WITHIN, Deadline, Origin};
use crate::registry::{any_stream, holds_a_dropped_stream};

/// The pollers have their threads for as long as any of these has begun and not ended.
pub struct Polling {
    origin: Origin,
    is_running: AtomicBool,
}

impl Default for Polling {
    fn default() -> Self {
        fork::guard_global_locks();
        Self { origin: Origin::here(), is_running: AtomicBool::new(false) }
    }
}

impl Polling {
    /// It also attaches the streams that were made before, which calls the driver.
    pub fn begin(&self) {
        if !self.is_running.swap(true, Ordering::Relaxed) {
            pollers::add_user();
            any_stream(|stream| {
                stream.attach();
                false
            });
        }
    }

    pub fn end(&self) {
        if self.is_running.swap(false, Ordering::Relaxed) && !self.origin.is_inherited() {
            pollers::remove_user();
        }
    }

    /// Waits until we have let go of every stream that has been dropped, and returns whether we
    /// have. A stream with an owner is safe however late that is, so a blocked one is not waited for.
    pub fn await_releases(&self, deadline: Deadline) -> bool {
        deadline.poll(|| !holds_a_dropped_stream())
            && dropped_so_far().iter().all(|(poller, dropped)| {
                deadline.poll(|| {
                    poller.has_released(dropped.all)
                        || poller.is_blocked() && poller.has_released(dropped.up_to_last_raw)
                })
            })
    }

    /// Waits for the pollers to clean up, and then forbids any call on dropped raw streams and their
    /// contexts. Returns false if one that began earlier has still not returned.
    pub fn join(&self, deadline: Deadline) -> bool {
        deadline.poll(|| !pollers::all().iter().any(|poller| poller.is_stopping()));
        self.await_releases(deadline);
        // Our calls on dropped raw streams get this long to return, even if the deadline has passed.
        let grace = Deadline::after(CALLS_END_WITHIN);
        let is_left_alone = grace.poll(|| !holds_a_dropped_stream());
        let mut raw = dropped_so_far();
        let mut are_released = || {
            raw.retain(|(poller, dropped)| !poller.has_released(dropped.up_to_last_raw));
            raw.is_empty()
        };
        // Whatever a poller does not destroy in the first part of the grace is left to its context.
        grace.within(CALLS_END_WITHIN / 5).poll(&mut are_released);
        grace.poll(|| raw.iter().filter(|(poller, _)| !poller.abandon()).count() == 0)
            && is_left_alone
    }
}

impl Drop for Polling {
    fn drop(&mut self) {
        self.end();
    }
}

fn dropped_so_far() -> Vec<(Arc<Poller>, Dropped)> {
    pollers::all().into_iter().map(|poller| (poller.clone(), poller.dropped())).collect()
}

/// While one exists, the pool of every device with a live stream keeps what is freed into it.
/// Dropping it calls the driver, which may hang.
///
/// glibc's trim threshold is left alone: setting it also freezes the threshold for `mmap`, which
/// makes large allocations many times slower for the rest of the process.
pub struct PoolHold(());

impl PoolHold {
    pub fn begin() -> Self {
        POOL_HOLDERS.fetch_add(1, Ordering::SeqCst);
        pollers::contexts_in_use().iter().for_each(|context| context.hold_pool_if_wanted());
        Self(())
    }
}

impl Drop for PoolHold {
    fn drop(&mut self) {
        if POOL_HOLDERS.fetch_sub(1, Ordering::SeqCst) == 1 {
            pollers::contexts_in_use().iter().for_each(|context| context.stop_holding_pool());
        }
    }
}
