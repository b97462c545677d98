//! Streams that a [`DeviceClock`](crate::DeviceClock) times, in the place of CUDA events.

mod cpu;
pub mod device_clock;
#[doc(hidden)]
pub mod read_pacing;
pub mod stream;
mod window_places;
mod windows;
