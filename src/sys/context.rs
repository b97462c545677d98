//! What we keep for each CUDA context that the application has shown us.

use std::sync::{Arc, Mutex, OnceLock};

use super::clock::{AnchorClaim, Clock};
use super::device::Device;
use super::driver::{Driver, Raw};
use super::events::EventStore;
use super::fault::Fault;
use super::fork::Origin;
use super::hold::Held;
use crate::base::{Sharded, lock};

pub struct Context {
    pub driver: &'static Driver,
    pub origin: Origin,
    raw: Raw,
    pub device: Arc<Device>,
    pub events: EventStore,
    pub clock: Mutex<Clock>,
    next_anchor: Sharded<Mutex<Option<AnchorClaim>>>,
    pub held: Mutex<Option<Held>>,
    ended_by: OnceLock<Fault>,
}

impl Context {
    /// # Safety
    /// `raw` must outlive the result.
    pub unsafe fn new(driver: &'static Driver, raw: Raw) -> Result<Self, Fault> {
        // SAFETY: the caller vouches for the context.
        let _current = unsafe { driver.make_current(raw) }?;
        let _relaxed = driver.relax()?;
        Ok(Self {
            driver,
            origin: Origin::here(),
            raw,
            device: Arc::new(Device::current(driver)?),
            events: EventStore::new(driver),
            clock: Mutex::default(),
            next_anchor: Sharded::default(),
            held: Mutex::default(),
            ended_by: OnceLock::new(),
        })
    }

    /// Runs `calls` with this context current, then restores the thread's own. After a fault
    /// that ends the context, it returns that fault and calls nothing.
    pub fn run<T>(&self, calls: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
        if self.origin.is_inherited() {
            return Err(Fault::Forked);
        }
        if let Some(fault) = self.ended_by.get() {
            return Err(*fault);
        }
        // SAFETY: the context outlives `self`, by the contract of `new`.
        let result = unsafe { self.driver.make_current(self.raw) }.and_then(|_current| calls());
        result.inspect_err(|fault| {
            if fault.ends_context() {
                self.ended_by.get_or_init(|| *fault);
            }
        })
    }

    /// Like [`Self::run`], for calls that could otherwise break a graph capture.
    pub fn run_relaxed<T>(&self, calls: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
        self.run(|| {
            let _relaxed = self.driver.relax()?;
            calls()
        })
    }

    pub fn claim_next_anchor(&self) -> Result<AnchorClaim, Fault> {
        if self.origin.is_inherited() {
            return Err(Fault::Forked);
        }
        Ok(lock(self.next_anchor.own()).get_or_insert_default().clone())
    }

    /// Keeps the clock anchored while spans are being timed, so an idle program's GPU stays idle.
    /// Afterwards, sheds the events that a burst left behind, a few at a time.
    pub fn maintain(&self) {
        const IDLE_EVENTS_KEPT: usize = 2048;
        const SHED_AT_ONCE: usize = 1024;
        if self.origin.is_inherited() {
            return;
        }
        // A failure here shows up, with its reason, in the next call that a span makes.
        if self.events.has_lent_any() {
            let claims = || self.next_anchor.all().filter_map(|claim| lock(claim).take()).collect();
            let _ = self.run_relaxed(|| lock(&self.clock).tick(self.driver, &self.events, claims));
        } else if self.events.idle_count() >= IDLE_EVENTS_KEPT + SHED_AT_ONCE {
            let _ = self.run_relaxed(|| {
                self.events.destroy_idle(SHED_AT_ONCE);
                Ok(())
            });
        }
    }

    /// Destroys everything we made in this context that no span is using.
    pub fn release(&self) {
        if self.origin.is_inherited()
            || self.events.idle_count() == 0 && !lock(&self.clock).is_running()
        {
            return;
        }
        // A context that has ended takes our events with it.
        let _ = self.run_relaxed(|| {
            lock(&self.clock).stop(self.driver, &self.events);
            self.events.destroy_idle(usize::MAX);
            Ok(())
        });
    }
}

impl Drop for Context {
    // `retired` decides on which thread this runs, and that it runs before the context dies.
    fn drop(&mut self) {
        self.release();
        self.stop_holding();
    }
}
