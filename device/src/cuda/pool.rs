//! The pool behind `cuMemAllocAsync`.

use std::ffi::{c_int, c_uint};

use super::driver::{Pools, Raw, check};
use crate::fault::Fault;

const RELEASE_THRESHOLD: c_uint = 4;
const RESERVED: c_uint = 5;
const PEAK_RESERVED: c_uint = 6;
const ALLOCATED: c_uint = 7;
const PEAK_ALLOCATED: c_uint = 8;
/// With this release threshold, a pool sheds nothing at a synchronise.
const KEEP_ALL: u64 = u64::MAX;

/// This process's pool, in bytes.
pub struct PoolMemory {
    pub allocated: u64,
    pub reserved: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
}

/// How much of a pool's spare memory a trim returns.
#[derive(Clone, Copy)]
pub enum Trim {
    All,
    /// A program that raised the release threshold keeps that much on purpose.
    AboveThreshold,
}

/// The release threshold that a pool had before we raised it.
pub struct SavedThreshold {
    pool: Raw,
    threshold: u64,
}

/// A device's current pool. Use it only in relaxed capture mode: even reading an attribute breaks a
/// graph capture.
pub struct Pool<'a> {
    api: &'a Pools,
    raw: Raw,
}

impl<'a> Pool<'a> {
    /// The pool is looked up for each use, since the application may replace it.
    pub fn of(api: &'a Pools, ordinal: c_int) -> Result<Self, Fault> {
        let mut raw = Raw::NULL;
        // SAFETY: the pointer is to a live local.
        check("cuDeviceGetMemPool", unsafe { (api.device_pool)(&mut raw, ordinal) })?;
        Ok(Self { api, raw })
    }

    fn bytes(&self, attribute: c_uint) -> Result<u64, Fault> {
        let mut bytes = 0;
        // SAFETY: the pool is the device's current one, and these attributes are 64 bits wide.
        check("cuMemPoolGetAttribute", unsafe {
            (self.api.attribute)(self.raw, attribute, &mut bytes)
        })?;
        Ok(bytes)
    }

    fn set_release_threshold(&self, bytes: u64) -> Result<(), Fault> {
        // SAFETY: the pool is the device's current one, and this attribute is 64 bits wide.
        check("cuMemPoolSetAttribute", unsafe {
            (self.api.set_attribute)(self.raw, RELEASE_THRESHOLD, &bytes)
        })
    }

    pub fn allocated(&self) -> Result<u64, Fault> {
        self.bytes(ALLOCATED)
    }

    pub fn memory(&self) -> Result<PoolMemory, Fault> {
        Ok(PoolMemory {
            allocated: self.bytes(ALLOCATED)?,
            reserved: self.bytes(RESERVED)?,
            peak_allocated: self.bytes(PEAK_ALLOCATED)?,
            peak_reserved: self.bytes(PEAK_RESERVED)?,
        })
    }

    /// Returns how much the pool still holds.
    pub fn trim(&self, extent: Trim) -> Result<u64, Fault> {
        let kept = match extent {
            Trim::All => 0,
            Trim::AboveThreshold => self.bytes(RELEASE_THRESHOLD)?.try_into().unwrap_or(usize::MAX),
        };
        // SAFETY: the pool is the device's current one. Trimming spares live allocations.
        check("cuMemPoolTrimTo", unsafe { (self.api.trim_to)(self.raw, kept) })?;
        self.bytes(RESERVED)
    }

    /// Makes the pool keep what is freed into it. Returns `None` if it already does.
    pub fn hold(&self) -> Result<Option<SavedThreshold>, Fault> {
        let threshold = self.bytes(RELEASE_THRESHOLD)?;
        if threshold == KEEP_ALL {
            return Ok(None);
        }
        self.set_release_threshold(KEEP_ALL)?;
        Ok(Some(SavedThreshold { pool: self.raw, threshold }))
    }

    /// If the application has since chosen another pool or threshold, its choice stands.
    pub fn restore(&self, held: SavedThreshold) -> Result<(), Fault> {
        let is_ours = self.raw == held.pool && self.bytes(RELEASE_THRESHOLD)? == KEEP_ALL;
        if is_ours { self.set_release_threshold(held.threshold) } else { Ok(()) }
    }
}
