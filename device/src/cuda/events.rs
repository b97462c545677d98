//! Timing events, and the store that reuses them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::driver::{Driver, Raw, Timing, check};
use crate::fault::{Fault, NOT_READY};
use crate::process::{Gate, is_exiting, lock};

static IS_CONFIDENTIAL: AtomicBool = AtomicBool::new(false);

/// Call this when NVML reports Confidential Computing, under which the times of events are wrong.
/// No entry is timed from then on, since the mode does not change without a reset of the GPU.
pub fn distrust_event_times() {
    IS_CONFIDENTIAL.store(true, Ordering::Relaxed);
}

pub fn ensure_trusted_times() -> Result<(), Fault> {
    if IS_CONFIDENTIAL.load(Ordering::Relaxed) { Err(Fault::Confidential) } else { Ok(()) }
}

/// A timing event. It has no destructor, since CUDA must not be called from just any drop: give
/// it back to its [`EventStore`].
pub struct Event(Raw);

/// An event that has been recorded on one of the application's streams.
pub struct EventMark {
    pub(crate) event: Event,
    pub(crate) recorded: Instant,
}

/// The events of one context, and the calls on them.
///
/// An [`Event`] is only ever used with the store that made it. Every method that calls the driver
/// needs the context to be current, and so runs inside one of the context's `run` methods.
pub struct EventStore {
    driver: &'static Driver,
    gate: Arc<Gate>,
    idle: Mutex<Vec<Event>>,
}

impl EventStore {
    pub fn new(driver: &'static Driver, gate: Arc<Gate>) -> Self {
        Self { driver, gate, idle: Mutex::default() }
    }

    /// The gate may have closed while this thread's last call was blocked, so each call asks again.
    fn api(&self) -> Result<&'static Timing, Fault> {
        if is_exiting() {
            return Err(Fault::Exiting);
        }
        if self.gate.is_closed() { Err(Fault::Released) } else { Ok(&self.driver.api) }
    }

    /// Reuses an event if it can, so that there are never more than were once in use together.
    pub fn take(&self) -> Result<Event, Fault> {
        if let Some(event) = lock(&self.idle).pop() {
            return Ok(event);
        }
        let _relaxed = self.driver.relax()?;
        let mut event = Raw::NULL;
        // SAFETY: the pointer is to a live local. Flags of 0 enable timing.
        check("cuEventCreate", unsafe { (self.api()?.create_event)(&mut event, 0) })?;
        Ok(Event(event))
    }

    /// The events may still be pending: recording one again overwrites that.
    pub fn give_back(&self, events: impl IntoIterator<Item = Event>) {
        lock(&self.idle).extend(events);
    }

    /// An event whose record failed still answers queries, with a stale time, so never read one.
    ///
    /// # Safety
    /// The stream must be alive.
    pub unsafe fn record(&self, event: &Event, stream: Raw) -> Result<(), Fault> {
        // SAFETY: the event is alive, and the caller vouches for the stream.
        check("cuEventRecord", unsafe { (self.api()?.record_event)(event.0, stream) })
    }

    /// Needs relaxed capture mode.
    pub fn has_happened(&self, event: &Event) -> Result<bool, Fault> {
        // SAFETY: the event is alive.
        match unsafe { (self.api()?.query_event)(event.0) } {
            NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        }
    }

    /// Returns `None` while either event is pending. Needs relaxed capture mode.
    pub fn seconds_between(&self, first: &Event, second: &Event) -> Result<Option<f64>, Fault> {
        let mut ms = 0.0;
        // SAFETY: both events are alive, and the pointer is to a live local.
        match unsafe { (self.api()?.elapsed_ms)(&mut ms, first.0, second.0) } {
            NOT_READY => Ok(None),
            code => check("cuEventElapsedTime", code).map(|()| Some(f64::from(ms) / 1e3)),
        }
    }

    /// How long after `from` the other event happened, which may be negative. CUDA does not say what
    /// a reversed pair gives, so this trusts no negative answer. Needs relaxed capture mode.
    pub fn distance(&self, from: &Event, to: &Event) -> Option<f64> {
        match self.seconds_between(from, to) {
            Ok(Some(after)) if after > 0.0 => Some(after),
            _ => Some(-self.seconds_between(to, from).ok()?.filter(|&before| before >= 0.0)?),
        }
    }

    pub fn idle_count(&self) -> usize {
        lock(&self.idle).len()
    }

    /// Destroys up to `count` idle events. Needs relaxed capture mode.
    pub fn destroy_idle(&self, count: usize) -> Result<(), Fault> {
        let mut idle = lock(&self.idle);
        let kept = idle.len().saturating_sub(count);
        let doomed = idle.split_off(kept);
        drop(idle);
        for Event(event) in doomed {
            // SAFETY: the event is alive and has no other holder. Destroying a pending event is
            // legal and does not block.
            unsafe { (self.api()?.destroy_event)(event) };
        }
        Ok(())
    }
}
