//! The front door: builder, guard, handle and parts.

mod builder;
mod console;
mod handle;
mod options;
mod parts;
mod reading;
mod running;
mod telemetry;

pub use builder::{Builder, builder, init};
pub use handle::Handle;
pub use parts::Parts;
pub use telemetry::{Report, Telemetry};
