//! Fetches memory into this processor's cache before it is needed.
//!
//! Another thread has used a queue's buffer since this one last did, and without this the wait for
//! those cache lines is a tenth of what an exported span costs.

const CACHE_LINE: usize = 64;

/// Call this after each push.
#[inline]
pub fn prefetch_for_pushes<T>(items: &[T]) {
    // A span pushes several items in less time than one takes to arrive.
    const BYTES_AHEAD: usize = 512;
    let slot = items.as_ptr_range().end.addr() + BYTES_AHEAD;
    (0..size_of::<T>().div_ceil(CACHE_LINE)).for_each(|line| prefetch(slot + line * CACHE_LINE));
}

/// This is only a hint, and does nothing but on x86-64.
#[inline]
fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction changes no memory or flag, and does not fault at any address.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    _ = address;
}
