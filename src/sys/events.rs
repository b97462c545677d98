//! Timing events, and the store that reuses them.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::driver::{Driver, Raw, Timing, check};
use super::fault::{Fault, NOT_READY};
use super::gate::Gate;
use super::teardown::is_exiting;
use crate::base::{Sharded, lock, own_shard, prefetch_for_pops};

/// A timing event. It has no destructor, since CUDA must not be called from just any drop: give
/// it back to its [`EventStore`].
pub struct Event {
    raw: Raw,
    /// The shard of the thread that took it, to which it goes back.
    shard: usize,
}

impl Event {
    /// The window's number takes the place of the event's handle, and never reaches an [`EventStore`].
    #[inline]
    pub(super) fn of_window(window: usize) -> Self {
        Self { raw: Raw(window), shard: 0 }
    }
}

/// An event that has been recorded on one of the application's streams, or an edge of another
/// clock's window.
pub struct Mark {
    pub(super) event: Event,
    /// The host's time just before it recorded a start, or just after it recorded an end.
    pub recorded: Instant,
}

impl Mark {
    /// This means something only to another clock.
    #[inline]
    pub fn window(&self) -> usize {
        self.event.raw.0
    }
}

/// The events of one context, and the calls on them.
///
/// An [`Event`] is only ever used with the store that made it. Every method that calls the driver
/// needs the context to be current, and so runs inside one of the context's `run` methods.
pub struct EventStore {
    driver: &'static Driver,
    gate: Arc<Gate>,
    idle: Sharded<Mutex<Vec<Raw>>>,
}

impl EventStore {
    pub fn new(driver: &'static Driver, gate: Arc<Gate>) -> Self {
        Self { driver, gate, idle: Sharded::default() }
    }

    /// The gate may have closed while this thread's last call was blocked, so each call asks again.
    #[inline]
    fn api(&self) -> Result<&'static Timing, Fault> {
        if is_exiting() {
            return Err(Fault::Exiting);
        }
        if self.gate.is_closed() { Err(Fault::Released) } else { Ok(&self.driver.api) }
    }

    /// Reuses an event of this thread, or else of any, so that there are never more events than
    /// were once in use together.
    #[inline(always)]
    pub fn take(&self) -> Result<Event, Fault> {
        let shard = own_shard();
        let mut idle = lock(self.idle.at(shard));
        let own = idle.pop();
        prefetch_for_pops(&idle);
        drop(idle);
        Ok(Event { raw: own.map_or_else(|| self.take_any_or_create(), Ok)?, shard })
    }

    #[cold]
    fn take_any_or_create(&self) -> Result<Raw, Fault> {
        if let Some(event) = self.idle.all().find_map(|idle| lock(idle).pop()) {
            return Ok(event);
        }
        let _relaxed = self.driver.relax()?;
        let mut event = Raw::NULL;
        // SAFETY: the pointer is to a live local. Flags of 0 enable timing.
        check("cuEventCreate", unsafe { (self.api()?.create_event)(&mut event, 0) })?;
        Ok(event)
    }

    /// The events may still be pending: recording one again overwrites that.
    pub fn give_back(&self, events: impl IntoIterator<Item = Event>) {
        let mut events = events.into_iter().peekable();
        while let Some(&Event { shard, .. }) = events.peek() {
            // One lock serves a whole run, since the thread that owns it is taking events meanwhile.
            let run = std::iter::from_fn(|| events.next_if(|event| event.shard == shard));
            lock(self.idle.at(shard)).extend(run.map(|event| event.raw));
        }
    }

    /// An event whose record failed still answers queries, with a stale time, so never read one.
    ///
    /// # Safety
    /// The stream must be alive.
    pub unsafe fn record(&self, event: &Event, stream: Raw) -> Result<(), Fault> {
        // SAFETY: the event is alive, and the caller vouches for the stream.
        check("cuEventRecord", unsafe { (self.api()?.record_event)(event.raw, stream) })
    }

    /// Needs relaxed capture mode.
    pub fn has_happened(&self, event: &Event) -> Result<bool, Fault> {
        // SAFETY: the event is alive.
        match unsafe { (self.api()?.query_event)(event.raw) } {
            NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        }
    }

    /// Returns `None` while either event is pending. Needs relaxed capture mode.
    pub fn seconds_between(&self, first: &Event, second: &Event) -> Result<Option<f64>, Fault> {
        let mut ms = 0.0;
        // SAFETY: both events are alive, and the pointer is to a live local.
        match unsafe { (self.api()?.elapsed_ms)(&mut ms, first.raw, second.raw) } {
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
        self.idle.all().map(|idle| lock(idle).len()).sum()
    }

    /// Destroys up to `count` idle events. Needs relaxed capture mode.
    pub fn destroy_idle(&self, count: usize) -> Result<(), Fault> {
        let mut doomed = Vec::new();
        for mut idle in self.idle.all().map(lock) {
            let keep = idle.len().saturating_sub(count - doomed.len());
            doomed.extend(idle.drain(keep..));
        }
        for event in doomed {
            // SAFETY: the event is alive and has no other holder. Destroying a pending event is
            // legal and does not block.
            unsafe { (self.api()?.destroy_event)(event) };
        }
        Ok(())
    }
}
