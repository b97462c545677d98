//! Returns the C allocator's spare memory to the operating system. Only glibc's can.

pub use platform::{resident_bytes, trim_host_allocator};

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod platform {
    pub fn resident_bytes() -> Option<u64> {
        crate::sys::process::memory_sizes().map(|[_, resident]| resident)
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
