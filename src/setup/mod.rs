//! The front door: builder, guard, handle, layer and parts, and what they start.

mod builder;
mod console;
mod gpu_layer;
mod handle;
mod idle_calls;
mod job;
mod options;
mod parts;
mod reading;
mod running;
mod set_up_check;
mod telemetry;
mod timing;

pub use builder::{Builder, builder, init};
pub use console::Console;
pub use gpu_layer::GpuLayer;
pub use handle::Handle;
#[cfg(feature = "mpi")]
pub use job::gather::MpiGather;
pub use parts::Parts;
pub use telemetry::{Report, Telemetry};
