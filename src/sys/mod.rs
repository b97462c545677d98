//! Calls into the operating system, NVML, NVTX and MPI, beneath a safe surface.
//!
//! The calls into CUDA are in `tracing-gpu-device`.

mod allocator;
mod ending;
mod fork;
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

pub use allocator::{resident_bytes, trim_host_allocator};
pub use ending::{Deliver, stop_watching, watch_for_ending};
pub use fork::guard_global_locks;
