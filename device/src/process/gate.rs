//! Lets threads use a context without keeping it alive. `tests/loom.rs` checks this file.
//!
//! A driver call can block for ever, so a thread that makes one must not be what keeps a context
//! from being released. It passes the gate instead, and whoever releases the context closes the gate
//! and can see whether anyone is still inside.
//!
//! When a context's last stream is dropped, its poller destroys our events, closes the gate and
//! waits for it to be empty. A flush waits for that. Shutdown closes the gate itself if the poller
//! is too slow, and gives calls that have begun 250 ms to return, whatever its deadline. A call
//! that the driver blocks for longer cannot be taken back, and then `Report::streams_released` is
//! false.

use super::sync::{AtomicUsize, Ordering};

const CLOSED: usize = 1;
const ONE_THREAD: usize = 2;

/// The flag and the number of threads inside share one word, so that they change together.
#[derive(Default)]
pub struct Gate(AtomicUsize);

/// A thread is inside the gate for as long as it holds this.
pub struct Pass<'a>(&'a Gate);

impl Gate {
    /// Returns `None` once the gate is closed.
    pub fn enter(&self) -> Option<Pass<'_>> {
        let one_more = |state| (state & CLOSED == 0).then_some(state + ONE_THREAD);
        self.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, one_more).ok()?;
        Some(Pass(self))
    }

    pub fn is_closed(&self) -> bool {
        self.0.load(Ordering::Relaxed) & CLOSED != 0
    }

    /// Closes the gate for good, and returns whether everyone has left. It may be called again.
    pub fn close(&self) -> bool {
        self.0.fetch_or(CLOSED, Ordering::Acquire) < ONE_THREAD
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(ONE_THREAD, Ordering::Release);
    }
}
