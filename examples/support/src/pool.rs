//! Gives a trim something to return.

use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};

use crate::Result;

/// Leaves `bytes` spare in the stream's pool, as an application that has raised the release
/// threshold does. By default the pool would shed them by itself, at the synchronise.
pub fn cache_in_pool(stream: &Arc<CudaStream>, bytes: usize) -> Result {
    let (mut pool, mut keep_all) = (std::ptr::null_mut(), u64::MAX);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the pointers are to live locals, and the threshold is 64 bits wide.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()).result()?;
        sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep_all).cast()).result()?;
    }
    // SAFETY: the memory is never read.
    drop(unsafe { stream.alloc::<u8>(bytes) }?);
    Ok(stream.synchronize()?)
}

/// Fills `bytes` of the C allocator's heap with blocks, and frees every other one. The rest, which
/// are returned, keep it from joining the holes, so that each trim has to visit them all.
pub fn fragment_heap(bytes: usize) -> Vec<Vec<u8>> {
    const BLOCK: usize = 16 << 10;
    let blocks = Vec::from_iter((0..bytes / BLOCK).map(|_| vec![1; BLOCK]));
    blocks.into_iter().step_by(2).collect()
}
