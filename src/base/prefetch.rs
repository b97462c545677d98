//! Fetches the next slot of a queue into this processor's cache before it is written.
//!
//! Another thread has read a queue's buffer since this one last wrote there, and without this the
//! wait for those cache lines is a tenth of what an exported span costs.

/// This is only a hint, and does nothing but on x86-64.
#[inline]
pub fn prefetch_next_slot<T>(items: &[T]) {
    const CACHE_LINE: usize = 64;
    let next = items.as_ptr_range().end.addr();
    for line in (next..next + size_of::<T>() + CACHE_LINE).step_by(CACHE_LINE) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the instruction changes no memory or flag, and does not fault at any address.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nomem, nostack, preserves_flags));
        }
        _ = line;
    }
}
