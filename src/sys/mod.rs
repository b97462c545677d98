//! Calls into the operating system, NVML, NVTX and MPI, beneath a safe surface.
//!
//! The calls into CUDA are in `tracing-gpu-device`.

mod allocator;
mod ending;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "nvml")]
pub mod nvml;
#[cfg(feature = "nvtx")]
pub mod nvtx;
#[cfg(any(target_os = "linux", target_os = "android"))]
#[cfg_attr(not(feature = "host"), allow(dead_code))]
pub mod process;
#[cfg(target_os = "linux")]
mod signals;

pub use allocator::trim_host_allocator;
pub use ending::{Deliver, stop_watching, watch_for_ending};

/// The manual promises that delivering at an exit or a signal takes no longer than this.
const LONGEST_ENDING: std::time::Duration = std::time::Duration::from_secs(3);

/// Holds this folder's global locks across a `fork`, so that the child does not inherit them locked.
pub fn guard_global_locks() {
    crate::device::hold_across_forks(|| {
        let release_in_child = ending::lock_for_fork();
        #[cfg(feature = "nvtx")]
        let domains = nvtx::lock_for_fork();
        Box::new(move || {
            release_in_child();
            #[cfg(feature = "nvtx")]
            drop(domains);
        })
    });
}
