//! Device memory as the driver reports it, and the pool behind `cuMemAllocAsync`.

use std::ffi::c_uint;

use super::context::Context;
use super::driver::{Pools, Raw, check};
use super::fault::Fault;
use super::registry::DeviceStream;

pub(super) const RELEASE_THRESHOLD: c_uint = 4;
const RESERVED: c_uint = 5;
const PEAK_RESERVED: c_uint = 6;
const ALLOCATED: c_uint = 7;
const PEAK_ALLOCATED: c_uint = 8;

/// The whole device, in bytes.
pub struct DeviceMemory {
    pub used: u64,
    pub total: u64,
}

/// This process's pool, in bytes.
pub struct PoolMemory {
    pub allocated: u64,
    pub reserved: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
}

/// Usable only inside `Context::run_relaxed`: even reading an attribute breaks a graph capture.
pub(super) struct Pool<'a> {
    api: &'a Pools,
    pub raw: Raw,
}

impl Pool<'_> {
    pub fn set_release_threshold(&self, bytes: u64) -> Result<(), Fault> {
        // SAFETY: the pool is the device's current one, and this attribute is 64 bits wide.
        check("cuMemPoolSetAttribute", unsafe {
            (self.api.set_attribute)(self.raw, RELEASE_THRESHOLD, &bytes)
        })
    }

    pub fn bytes(&self, attribute: c_uint) -> Result<u64, Fault> {
        let mut bytes = 0;
        // SAFETY: the pool is the device's current one, and these attributes are 64 bits wide.
        check("cuMemPoolGetAttribute", unsafe {
            (self.api.attribute)(self.raw, attribute, &mut bytes)
        })?;
        Ok(bytes)
    }
}

pub(super) fn with_pool<T>(
    context: &Context,
    calls: impl FnOnce(Pool) -> Result<T, Fault>,
) -> Option<T> {
    let api = context.driver.pools.as_ref()?;
    let result = context.run_relaxed(|| {
        // Looked up each time, since the application may replace the device's pool.
        let mut raw = Raw::NULL;
        // SAFETY: the pointer is to a live local.
        check("cuDeviceGetMemPool", unsafe {
            (api.device_pool)(&mut raw, context.device.ordinal)
        })?;
        calls(Pool { api, raw })
    });
    result.ok()
}

impl DeviceStream {
    /// Keeps the first stream on each device.
    pub fn one_per_device<S: AsRef<Self>>(streams: &[S]) -> Vec<&Self> {
        let mut chosen: Vec<&Self> = Vec::new();
        for stream in streams.iter().map(S::as_ref) {
            let ordinal = |stream: &Self| stream.device().map(|device| device.ordinal);
            if stream.device().is_some() && chosen.iter().all(|c| ordinal(c) != ordinal(stream)) {
                chosen.push(stream);
            }
        }
        chosen
    }

    pub fn device_memory(&self) -> Option<DeviceMemory> {
        let context = self.context()?;
        let (mut free, mut total) = (0, 0);
        let ask = || {
            // SAFETY: both pointers are to live locals.
            check("cuMemGetInfo", unsafe {
                (context.driver.api.memory_info)(&mut free, &mut total)
            })
        };
        context.run_relaxed(ask).ok()?;
        (total > 0)
            .then(|| DeviceMemory { used: total.saturating_sub(free) as u64, total: total as u64 })
    }

    /// One attribute and not four, since a span may ask at every entry and exit.
    pub fn pool_allocated(&self) -> Option<u64> {
        with_pool(self.context()?, |pool| pool.bytes(ALLOCATED))
    }

    pub fn pool_memory(&self) -> Option<PoolMemory> {
        with_pool(self.context()?, |pool| {
            Ok(PoolMemory {
                allocated: pool.bytes(ALLOCATED)?,
                reserved: pool.bytes(RESERVED)?,
                peak_allocated: pool.bytes(PEAK_ALLOCATED)?,
                peak_reserved: pool.bytes(PEAK_RESERVED)?,
            })
        })
    }

    /// Returns the pool's spare memory to the device, and says how much it still holds. Frees that
    /// the host has not yet seen complete stay in the pool.
    pub fn trim_pool(&self) -> Option<u64> {
        with_pool(self.context()?, |pool| {
            // SAFETY: the pool is the device's current one. Trimming spares live allocations.
            check("cuMemPoolTrimTo", unsafe { (pool.api.trim_to)(pool.raw, 0) })?;
            pool.bytes(RESERVED)
        })
    }
}
