//! Returns the C allocator's spare memory to the operating system. Only glibc's can.

/// Returns the process's resident bytes before and after, if this platform can.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn trim_host_allocator() -> Option<(u64, u64)> {
    let resident = || super::process::memory_sizes().map(|[_, resident]| resident);
    let before = resident();
    // SAFETY: `malloc_trim` is thread-safe and touches only free memory.
    unsafe { libc::malloc_trim(0) };
    before.zip(resident())
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn trim_host_allocator() -> Option<(u64, u64)> {
    None
}
