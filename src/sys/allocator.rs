//! Returns the C allocator's spare memory to the operating system. Only glibc's can.

pub use platform::{resident_bytes, trim_host_allocator};

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod platform {
    pub fn resident_bytes() -> Option<u64> {
        let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
        let pages: u64 = statm.split(' ').nth(1)?.parse().ok()?;
        // SAFETY: `sysconf` has no preconditions.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        pages.checked_mul(page_size.try_into().ok()?)
    }

    /// Returns whether this platform can.
    pub fn trim_host_allocator() -> bool {
        // SAFETY: `malloc_trim` is thread-safe and touches only free memory.
        unsafe { libc::malloc_trim(0) };
        true
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod platform {
    pub fn resident_bytes() -> Option<u64> {
        None
    }

    pub fn trim_host_allocator() -> bool {
        false
    }
}
