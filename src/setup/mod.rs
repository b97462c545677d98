//! The front door: builder, guard, handle, layer and parts.

mod builder;
mod console;
#[cfg(feature = "mpi")]
mod gather;
mod gpu_layer;
mod handle;
mod launcher;
mod option_setters;
mod options;
mod parts;
mod reading;
mod role;
mod running;
mod service_options;
mod spelling;
mod subscriber;
mod telemetry;

pub use builder::{Builder, builder, init};
pub use console::Console;
#[cfg(feature = "mpi")]
pub use gather::MpiGather;
pub use gpu_layer::GpuLayer;
pub use handle::Handle;
pub use parts::Parts;
pub use telemetry::{Report, Telemetry};
