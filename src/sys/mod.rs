//! Every call into CUDA, NVTX, MPI and the C allocator, beneath a safe surface.
//!
//! One rule keeps the CUDA calls sound: a `Context` is reached only through a [`DeviceStream`],
//! which keeps the application's stream and context alive for as long as it lives itself.

mod allocator;
mod clock;
mod context;
mod device;
mod driver;
mod events;
mod fault;
mod fork;
mod hold;
mod label;
mod memory;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "nvml")]
pub mod nvml;
#[cfg(feature = "nvtx")]
pub mod nvtx;
mod pair;
mod registry;
mod retired;
mod stream;

pub use allocator::{resident_bytes, trim_host_allocator};
pub use clock::Moment;
pub use device::Device;
pub use fault::Fault;
pub use fork::Origin;
pub use hold::PoolHold;
pub use label::StreamLabel;
pub use pair::{EventPair, Measurement, StartedPair};
pub use registry::{DeviceStream, HOST_STREAM_ID, find_stream, on_new_context, with_live_streams};
pub use retired::Releaser;
pub use stream::{Stream, StreamSource};
