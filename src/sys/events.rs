//! Timing events, and the store that reuses them.

use std::sync::Mutex;

use super::driver::{Driver, Raw, check};
use super::fault::{Fault, NOT_READY};
use crate::base::{Sharded, lock, own_shard};

/// A timing event. It has no destructor, since CUDA must not be called from just any drop: give
/// it back to its [`EventStore`].
pub struct Event {
    raw: Raw,
    /// That of the thread that took it, to which it goes back.
    shard: usize,
    is_lent: bool,
}

#[derive(Default)]
struct Shelf {
    idle: Vec<Raw>,
    lent: usize,
}

/// The events of one context, and the calls on them.
///
/// Holding one is the proof that the context is alive (see the rule in `sys`), and an [`Event`]
/// is only ever used with the store that made it. Every method but `give_back` needs the context
/// to be current; without that it fails harmlessly.
pub struct EventStore {
    driver: &'static Driver,
    shelves: Sharded<Mutex<Shelf>>,
}

impl EventStore {
    pub fn new(driver: &'static Driver) -> Self {
        Self { driver, shelves: Sharded::default() }
    }

    /// For a span. While any is lent, the clock has to be kept anchored.
    pub fn lend(&self) -> Result<Event, Fault> {
        let shard = own_shard();
        let mut own = lock(self.shelves.at(shard));
        if let Some(raw) = own.idle.pop() {
            own.lent += 1;
            return Ok(Event { raw, shard, is_lent: true });
        }
        drop(own);
        let event = self.take()?;
        lock(self.shelves.at(shard)).lent += 1;
        Ok(Event { is_lent: true, ..event })
    }

    /// From any thread's shelf, so that there are never more events than were once in use together.
    pub fn take(&self) -> Result<Event, Fault> {
        let idle = self.shelves.all().find_map(|shelf| lock(shelf).idle.pop());
        Ok(Event {
            raw: idle.map_or_else(|| self.create(), Ok)?,
            shard: own_shard(),
            is_lent: false,
        })
    }

    fn create(&self) -> Result<Raw, Fault> {
        let _relaxed = self.driver.relax()?;
        let mut event = Raw::NULL;
        // SAFETY: the pointer is to a live local. Flags of 0 enable timing.
        check("cuEventCreate", unsafe { (self.driver.api.create_event)(&mut event, 0) })?;
        Ok(event)
    }

    /// The event may still be pending: recording it again overwrites that.
    pub fn give_back(&self, event: Event) {
        let mut shelf = lock(self.shelves.at(event.shard));
        shelf.lent -= usize::from(event.is_lent);
        shelf.idle.push(event.raw);
    }

    /// An event whose record failed still answers queries, with a stale time, so never read one.
    ///
    /// # Safety
    /// The stream must be alive.
    pub unsafe fn record(&self, event: &Event, stream: Raw) -> Result<(), Fault> {
        // SAFETY: the event is alive, and the caller vouches for the stream.
        check("cuEventRecord", unsafe { (self.driver.api.record_event)(event.raw, stream) })
    }

    /// Needs relaxed capture mode.
    pub fn has_happened(&self, event: &Event) -> Result<bool, Fault> {
        // SAFETY: the event is alive.
        match unsafe { (self.driver.api.query_event)(event.raw) } {
            NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        }
    }

    /// `None` while either event is pending. Needs relaxed capture mode.
    pub fn seconds_between(&self, first: &Event, second: &Event) -> Result<Option<f64>, Fault> {
        let mut ms = 0.0;
        // SAFETY: both events are alive, and the pointer is to a live local.
        match unsafe { (self.driver.api.elapsed_ms)(&mut ms, first.raw, second.raw) } {
            NOT_READY => Ok(None),
            code => check("cuEventElapsedTime", code).map(|()| Some(f64::from(ms) / 1e3)),
        }
    }

    pub fn idle_count(&self) -> usize {
        self.shelves.all().map(|shelf| lock(shelf).idle.len()).sum()
    }

    pub fn has_lent_any(&self) -> bool {
        self.shelves.all().any(|shelf| lock(shelf).lent > 0)
    }

    /// Destroys up to `count` idle events. Needs relaxed capture mode.
    pub fn destroy_idle(&self, count: usize) {
        let mut doomed = Vec::new();
        for mut shelf in self.shelves.all().map(lock) {
            let keep = shelf.idle.len().saturating_sub(count - doomed.len());
            doomed.extend(shelf.idle.drain(keep..));
        }
        for event in doomed {
            // SAFETY: the event is alive and has no other holder. Destroying a pending event is
            // legal and does not block.
            unsafe { (self.driver.api.destroy_event)(event) };
        }
    }
}
