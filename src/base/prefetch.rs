//! Fetches a queue's coming slots into this processor's cache before they are written.
//!
//! Another thread has read a queue's buffer since this one last wrote there, and without this the
//! wait for those cache lines is a tenth of what an exported span costs.

/// Call this after each push. It is only a hint, and does nothing but on x86-64.
#[inline]
pub fn prefetch_ahead<T>(items: &[T]) {
    const CACHE_LINE: usize = 64;
    // A span pushes several items in less time than one takes to arrive.
    const BYTES_AHEAD: usize = 512;
    let slot = items.as_ptr_range().end.addr() + BYTES_AHEAD;
    for line in (0..size_of::<T>().div_ceil(CACHE_LINE)).map(|line| slot + line * CACHE_LINE) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the instruction changes no memory or flag, and does not fault at any address.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nomem, nostack, preserves_flags));
        }
        _ = line;
    }
}
