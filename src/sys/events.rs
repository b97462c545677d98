//! Timing events, and the store that reuses them.

use std::sync::Mutex;

use super::driver::{Driver, Raw, check};
use super::fault::{Fault, NOT_READY};
use crate::base::lock;

/// A timing event. It has no destructor, since CUDA must not be called from just any drop: give
/// it back to its [`EventStore`].
pub struct Event(Raw);

/// The events of one context, and the calls on them.
///
/// Holding one is the proof that the context is alive (see the rule in `sys`), and an [`Event`]
/// is only ever used with the store that made it. Every method but `give_back` needs the context
/// to be current; without that it fails harmlessly.
pub struct EventStore {
    driver: &'static Driver,
    idle: Mutex<Vec<Event>>,
}

impl EventStore {
    pub fn new(driver: &'static Driver) -> Self {
        Self { driver, idle: Mutex::default() }
    }

    pub fn take(&self) -> Result<Event, Fault> {
        if let Some(event) = lock(&self.idle).pop() {
            return Ok(event);
        }
        let _relaxed = self.driver.relax()?;
        let mut event = Raw::NULL;
        // SAFETY: the pointer is to a live local. Flags of 0 enable timing.
        check("cuEventCreate", unsafe { (self.driver.api.create_event)(&mut event, 0) })?;
        Ok(Event(event))
    }

    /// The event may still be pending: recording it again overwrites that.
    pub fn give_back(&self, event: Event) {
        lock(&self.idle).push(event);
    }

    /// An event whose record failed still answers queries, with a stale time, so never read one.
    ///
    /// # Safety
    /// The stream must be alive.
    pub unsafe fn record(&self, event: &Event, stream: Raw) -> Result<(), Fault> {
        // SAFETY: the event is alive, and the caller vouches for the stream.
        check("cuEventRecord", unsafe { (self.driver.api.record_event)(event.0, stream) })
    }

    /// Needs relaxed capture mode.
    pub fn has_happened(&self, event: &Event) -> Result<bool, Fault> {
        // SAFETY: the event is alive.
        match unsafe { (self.driver.api.query_event)(event.0) } {
            NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        }
    }

    /// `None` while either event is pending. Needs relaxed capture mode.
    pub fn seconds_between(&self, first: &Event, second: &Event) -> Result<Option<f64>, Fault> {
        let mut ms = 0.0;
        // SAFETY: both events are alive, and the pointer is to a live local.
        match unsafe { (self.driver.api.elapsed_ms)(&mut ms, first.0, second.0) } {
            NOT_READY => Ok(None),
            code => check("cuEventElapsedTime", code).map(|()| Some(f64::from(ms) / 1e3)),
        }
    }

    pub fn idle_count(&self) -> usize {
        lock(&self.idle).len()
    }

    /// Destroys up to `count` idle events. Needs relaxed capture mode.
    pub fn destroy_idle(&self, count: usize) {
        let doomed = {
            let mut idle = lock(&self.idle);
            let keep = idle.len().saturating_sub(count);
            idle.split_off(keep)
        };
        for event in doomed {
            // SAFETY: the event is alive and has no other holder. Destroying a pending event is
            // legal and does not block.
            unsafe { (self.driver.api.destroy_event)(event.0) };
        }
    }
}
