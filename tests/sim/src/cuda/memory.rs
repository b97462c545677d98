//! Device allocations and copies. Data moves at submission; only its timing is queued.

use crate::abi::*;
use crate::world::{World, call, synchronise};

const FIRST_ADDRESS: u64 = 0x7000_0000_0000;
/// Left after each allocation, so that an overrun hits nothing.
const GAP: u64 = 1 << 20;
const BYTES_PER_NANOSECOND: u64 = 20;

pub struct Allocation {
    context: usize,
    size: u64,
    is_pooled: bool,
    /// Made at the first access, so that a test may allocate more than the host has.
    contents: Option<Vec<u8>>,
}

impl World {
    /// `None` unless the whole range lies in one allocation.
    pub fn bytes(&mut self, address: u64, length: usize) -> Option<&mut [u8]> {
        let (start, allocation) = self.allocations.range_mut(..=address).next_back()?;
        // Fresh memory reads as NaN, not as zero.
        let contents =
            allocation.contents.get_or_insert_with(|| vec![0xff; allocation.size as usize]);
        contents.get_mut((address - start) as usize..)?.get_mut(..length)
    }

    fn allocate(&mut self, context: usize, size: u64, is_pooled: bool) -> Outcome<u64> {
        let gpu = &mut self.gpus[context];
        if size > gpu.free_memory() {
            return Err(OUT_OF_MEMORY);
        }
        if is_pooled {
            gpu.pool.allocate(size);
        } else {
            gpu.unpooled_bytes += size;
        }
        let last = self.allocations.last_key_value();
        let address =
            last.map_or(FIRST_ADDRESS, |(at, a)| (at + a.size + GAP).next_multiple_of(256));
        self.allocations.insert(address, Allocation { context, size, is_pooled, contents: None });
        Ok(address)
    }

    fn free(&mut self, address: u64, stream: Handle) -> Outcome {
        let stream = self.stream(stream)?;
        let when = self.enqueue(stream, 0, None)?;
        let allocation = self.allocations.remove(&address).ok_or(INVALID_VALUE)?;
        let gpu = &mut self.gpus[allocation.context];
        if allocation.is_pooled {
            gpu.pool.free(allocation.size, when);
        } else {
            gpu.unpooled_bytes -= allocation.size;
        }
        Ok(())
    }

    fn transfer(&mut self, address: u64, length: usize, stream: Handle) -> Outcome<&mut [u8]> {
        let stream = self.stream(stream)?;
        self.enqueue(stream, 1_000 + length as u64 / BYTES_PER_NANOSECOND, None)?;
        self.bytes(address, length).ok_or(INVALID_VALUE)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Code {
    call("cuMemGetInfo", |world| {
        let context = world.current_context()?;
        world.unsafe_call()?;
        give(free, world.gpus[context].free_memory())
            .and(give(total, world.gpus[context].total_memory()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, size: u64) -> Code {
    call("cuMemAlloc", |world| {
        let context = world.current_context()?;
        world.unsafe_call()?;
        give(address, world.allocate(context, size, false)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    call("cuMemFree", |world| world.unsafe_call().and_then(|()| world.free(address, 0)))
}

#[cfg(feature = "pools")]
#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, size: u64, stream: Handle) -> Code {
    call("cuMemAllocAsync", |world| {
        let stream = world.stream(stream)?;
        world.enqueue(stream, 0, None)?;
        let context = world.streams.get(stream).context;
        give(address, world.allocate(context, size, true)?)
    })
}

#[cfg(feature = "pools")]
#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Code {
    call("cuMemFreeAsync", |world| world.free(address, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, byte: u8, length: usize, stream: Handle) -> Code {
    call("cuMemsetD8Async", |world| world.transfer(address, length, stream).map(|to| to.fill(byte)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const u8,
    length: usize,
    stream: Handle,
) -> Code {
    call("cuMemcpyHtoDAsync", |world| {
        let to = world.transfer(to, length, stream)?;
        // SAFETY: CUDA's contract gives `from` that many bytes, and `to` is ours.
        unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), length) };
        Ok(())
    })
}

/// A copy to pageable memory returns only once it is complete.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: u64,
    length: usize,
    stream: Handle,
) -> Code {
    synchronise("cuMemcpyDtoHAsync", |world| {
        let from = world.transfer(from, length, stream)?;
        // SAFETY: CUDA's contract gives `to` room for that many bytes, and `from` is ours.
        unsafe { to.copy_from_nonoverlapping(from.as_ptr(), length) };
        let stream = world.stream(stream)?;
        Ok(vec![world.streams.get(stream).tail.clone()])
    })
}
