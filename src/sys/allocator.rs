//! Returns the C allocator's spare memory to the operating system.

/// Trims the allocator and returns the fall in resident bytes, where that is supported.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn trim_host_allocator() -> Option<u64> {
    fn resident_bytes() -> Option<u64> {
        let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
        let pages: u64 = statm.split(' ').nth(1)?.parse().ok()?;
        // SAFETY: `sysconf` has no preconditions.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        pages.checked_mul(page_size.try_into().ok()?)
    }

    let before = resident_bytes();
    // SAFETY: `malloc_trim` is thread-safe and touches only free memory.
    unsafe { libc::malloc_trim(0) };
    // Other threads may have allocated meanwhile.
    Some(before?.saturating_sub(resident_bytes()?))
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn trim_host_allocator() -> Option<u64> {
    None
}
