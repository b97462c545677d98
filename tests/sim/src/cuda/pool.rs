//! Each device's memory pool.

use crate::schedule::Finish;

/// The pool takes memory from the device in blocks of this size.
const BLOCK: u64 = 32 << 20;

#[derive(Default)]
pub struct Pool {
    pub reserved: u64,
    used: u64,
    peak_reserved: u64,
    peak_used: u64,
    release_threshold: u64,
    /// Frees that the host has not seen complete, which a trim must treat as live.
    unobserved: Vec<(Finish, u64)>,
}

impl Pool {
    fn trim_to(&mut self, floor: u64) {
        let live = self.used + self.unobserved.iter().map(|(_, bytes)| bytes).sum::<u64>();
        self.reserved =
            self.reserved.min(live.max(floor).min(self.reserved).next_multiple_of(BLOCK));
    }

    /// Every synchronise makes the pool shed what it holds above its threshold.
    pub fn synchronised(&mut self) {
        self.unobserved.retain(|(free, _)| !free.has_passed());
        self.trim_to(self.release_threshold);
    }

    pub fn allocate(&mut self, bytes: u64) {
        self.used += bytes;
        self.reserved = self.reserved.max(self.used.next_multiple_of(BLOCK));
        self.peak_used = self.peak_used.max(self.used);
        self.peak_reserved = self.peak_reserved.max(self.reserved);
    }

    pub fn free(&mut self, bytes: u64, when: Finish) {
        self.used -= bytes;
        self.unobserved.push((when, bytes));
    }
}

#[cfg(feature = "pools")]
mod exports {
    use super::Pool;
    use crate::abi::*;
    use crate::world::{World, call};

    const FIRST_HANDLE: Handle = 0x0d00_0000;
    const RELEASE_THRESHOLD: u32 = 4;

    fn pool(world: &mut World, handle: Handle) -> Outcome<&mut Pool> {
        world.unsafe_call()?;
        let gpu = handle.checked_sub(FIRST_HANDLE).and_then(|index| world.gpus.get_mut(index));
        Ok(&mut gpu.ok_or(INVALID_VALUE)?.pool)
    }

    #[unsafe(no_mangle)]
    extern "C" fn cuDeviceGetMemPool(handle: Out<Handle>, ordinal: i32) -> Code {
        call("cuDeviceGetMemPool", |world| give(handle, FIRST_HANDLE + world.gpu_index(ordinal)?))
    }

    #[unsafe(no_mangle)]
    extern "C" fn cuMemPoolGetAttribute(handle: Handle, attribute: u32, value: Out<u64>) -> Code {
        call("cuMemPoolGetAttribute", |world| {
            let pool = pool(world, handle)?;
            let bytes = match attribute {
                RELEASE_THRESHOLD => pool.release_threshold,
                5 => pool.reserved,
                6 => pool.peak_reserved,
                7 => pool.used,
                8 => pool.peak_used,
                _ => return Err(NOT_SUPPORTED),
            };
            give(value, bytes)
        })
    }

    #[unsafe(no_mangle)]
    extern "C" fn cuMemPoolSetAttribute(
        handle: Handle,
        attribute: u32,
        value: Option<&u64>,
    ) -> Code {
        call("cuMemPoolSetAttribute", |world| {
            let pool = pool(world, handle)?;
            match (attribute, *value.ok_or(INVALID_VALUE)?) {
                (RELEASE_THRESHOLD, bytes) => pool.release_threshold = bytes,
                (6, 0) => pool.peak_reserved = pool.reserved,
                (8, 0) => pool.peak_used = pool.used,
                _ => return Err(INVALID_VALUE),
            }
            Ok(())
        })
    }

    #[unsafe(no_mangle)]
    extern "C" fn cuMemPoolTrimTo(handle: Handle, floor: u64) -> Code {
        call("cuMemPoolTrimTo", |world| pool(world, handle).map(|pool| pool.trim_to(floor)))
    }
}
