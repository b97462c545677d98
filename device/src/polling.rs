//! One telemetry's use of the pollers, and its part in the safety contract of `Stream::from_raw`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::fork;
use crate::poller::pollers;
use crate::poller::thread::{Dropped, Poller};
use crate::process::{Deadline, Origin};
use crate::registry::{any_stream, holds_a_dropped_stream};

/// Even with no time left, shutdown waits this long for our calls on dropped raw streams to return.
/// One that the driver is not blocking takes microseconds.
const RAW_GRACE: Duration = Duration::from_millis(250);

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
        let grace = Deadline::after(RAW_GRACE);
        let is_left_alone = grace.poll(|| !holds_a_dropped_stream());
        let mut raw = dropped_so_far();
        let mut are_released = || {
            raw.retain(|(poller, dropped)| !poller.has_released(dropped.up_to_last_raw));
            raw.is_empty()
        };
        // Whatever a poller does not destroy in the first part of the grace is left to its context.
        grace.within(RAW_GRACE / 5).poll(&mut are_released);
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
