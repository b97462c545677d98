//! Streams that a [`DeviceClock`](crate::DeviceClock) times, in the place of CUDA events.

mod cpu;
#[warn(missing_docs)]
pub mod device_clock;
pub mod read_pacing;
pub mod stream;
mod window_places;
mod windows;
