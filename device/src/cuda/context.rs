//! What we keep for each CUDA context that the application has shown us, and its memory figures.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::device::Device;
use super::driver::{Driver, Raw, check};
use super::events::EventStore;
use super::pool::{Pool, PoolMemory, SavedThreshold, Trim};
use crate::fault::Fault;
use crate::process::{Gate, Origin, is_exiting, lock, unless_exiting};
use crate::untimed::Untimed;

/// How many running telemetries want the pools to keep their spare memory.
pub(crate) static POOL_HOLDERS: AtomicUsize = AtomicUsize::new(0);

/// Holding one does not keep the application's context alive. Once that has been released, every
/// method fails without calling the driver.
pub struct Context {
    pub device: Arc<Device>,
    pub(crate) driver: &'static Driver,
    pub(crate) origin: Origin,
    pub(crate) raw: Raw,
    pub(crate) gate: Arc<Gate>,
    pub(crate) events: EventStore,
    held: Mutex<Option<SavedThreshold>>,
    ended_by: OnceLock<Fault>,
}

/// The whole device, in bytes.
pub struct DeviceMemory {
    pub used: u64,
    pub total: u64,
}

impl Context {
    /// # Safety
    /// `raw` must stay alive until the result's gate is closed and empty, or the result is dropped.
    pub(crate) unsafe fn new(driver: &'static Driver, raw: Raw) -> Result<Self, Fault> {
        // SAFETY: the caller vouches for the context.
        let _current = unsafe { driver.make_current(raw) }?;
        let _relaxed = driver.relax()?;
        let gate = Arc::<Gate>::default();
        Ok(Self {
            device: Arc::new(Device::current(driver)?),
            driver,
            origin: Origin::here(),
            raw,
            events: EventStore::new(driver, gate.clone()),
            gate,
            held: Mutex::default(),
            ended_by: OnceLock::new(),
        })
    }

    /// Runs `calls` with this context current, then restores the thread's own. After a fault that
    /// ends the context, it returns that fault and calls nothing.
    ///
    /// # Safety
    /// The caller must hold one of this context's streams, or a pass of its gate.
    pub(crate) unsafe fn run<T>(
        &self,
        calls: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        if self.origin.is_inherited() {
            return Err(Fault::Forked);
        }
        if is_exiting() {
            return Err(Fault::Exiting);
        }
        if let Some(fault) = self.ended_by.get() {
            return Err(*fault);
        }
        // SAFETY: the gate is not yet closed and empty, so the context is alive.
        let result = unsafe { self.driver.make_current(self.raw) }.and_then(|_current| calls());
        if let Err(fault) = result
            && fault.ends_context()
        {
            self.ended_by.get_or_init(|| fault);
        }
        result
    }

    /// Like [`Self::run`], but for any thread, and in the mode that cannot break a graph capture.
    pub(crate) fn run_relaxed<T>(
        &self,
        calls: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let _before_exit = unless_exiting().ok_or(Fault::Exiting)?;
        let _pass = self.gate.enter().ok_or(Fault::Released)?;
        let relaxed = || {
            let _relaxed = self.driver.relax()?;
            if self.gate.is_closed() { Err(Fault::Released) } else { calls() }
        };
        // SAFETY: this thread holds a pass.
        unsafe { self.run(relaxed) }
    }

    /// The number of the device that this thread is working on, if that is not this context's.
    pub(crate) fn other_current_device(&self) -> Option<usize> {
        if self.origin.is_inherited() || is_exiting() || self.ended_by.get().is_some() {
            return None;
        }
        self.driver.current_context().ok().filter(|&own| own != self.raw && own != Raw::NULL)?;
        let mut ordinal = 0;
        // SAFETY: the pointer is to a live local.
        check("cuCtxGetDevice", unsafe { (self.driver.api.context_device)(&mut ordinal) }).ok()?;
        (ordinal != self.device.ordinal).then_some(ordinal.unsigned_abs() as usize)
    }

    pub fn device_memory(&self) -> Option<DeviceMemory> {
        let (mut free, mut total) = (0, 0);
        let ask = || {
            // SAFETY: both pointers are to live locals.
            check("cuMemGetInfo", unsafe { (self.driver.api.memory_info)(&mut free, &mut total) })
        };
        self.run_relaxed(ask).ok()?;
        (total > 0)
            .then(|| DeviceMemory { used: total.saturating_sub(free) as u64, total: total as u64 })
    }

    fn with_pool<T>(&self, calls: impl FnOnce(Pool) -> Result<T, Fault>) -> Option<T> {
        let api = self.driver.pools.as_ref()?;
        self.run_relaxed(|| calls(Pool::of(api, self.device.ordinal)?)).ok()
    }

    /// This reads one attribute and not four, since a span may ask at every entry and exit.
    pub fn pool_allocated(&self) -> Option<u64> {
        self.with_pool(|pool| pool.allocated())
    }

    pub fn pool_memory(&self) -> Option<PoolMemory> {
        self.with_pool(|pool| pool.memory())
    }

    /// Returns the pool's spare memory to the device, and says how much it still holds. Frees that
    /// the host has not yet seen complete stay in the pool.
    pub fn trim_pool(&self, extent: Trim) -> Option<u64> {
        self.with_pool(|pool| pool.trim(extent))
    }

    /// Whether a blocking stream is capturing, such as another thread's per-thread stream, about
    /// which this thread cannot ask directly. The legacy stream answers for all of them.
    pub fn has_blocking_capture(&self) -> bool {
        // SAFETY: the legacy stream lives as long as its context, which is current.
        let ask = || unsafe { self.driver.ensure_not_capturing(Raw::LEGACY_STREAM) };
        self.run_relaxed(ask).is_err_and(|fault| fault.reason() == Untimed::Capturing)
    }

    pub(crate) fn hold_pool_if_wanted(&self) {
        let mut held = lock(&self.held);
        if POOL_HOLDERS.load(Ordering::SeqCst) > 0
            && let Some(before) = self.with_pool(|pool| pool.hold()).flatten()
        {
            *held = Some(before);
        }
    }

    pub(crate) fn stop_holding_pool(&self) {
        let held = lock(&self.held).take();
        if let Some(held) = held {
            self.with_pool(|pool| pool.restore(held));
        }
    }
}
