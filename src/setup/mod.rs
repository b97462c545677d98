//! The front door: builder, guard, handle and parts.

mod builder;
mod console;
#[cfg(feature = "mpi")]
mod gather;
mod handle;
mod launcher;
mod options;
mod parts;
mod reading;
mod role;
mod running;
mod spelling;
mod subscriber;
mod telemetry;

pub use builder::{Builder, builder, init};
#[cfg(feature = "mpi")]
pub use gather::MpiGather;
pub use handle::Handle;
pub use parts::Parts;
pub use telemetry::{Report, Telemetry};
