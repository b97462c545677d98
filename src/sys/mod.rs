//! Every call into CUDA, other clocks, NVTX, MPI and the C allocator, beneath a safe surface.
//!
//! One rule keeps the CUDA calls sound: a context is called only by someone who holds one of its
//! [`DeviceStream`]s, or who has passed its gate. The gate is closed, and empty, before we let go of
//! whatever keeps the context alive.
//!
//! Each file imports only those above it here.

// The process, and its end.
#[cfg(any(target_os = "linux", target_os = "android"))]
#[cfg_attr(not(feature = "host"), allow(dead_code))]
pub mod process;

mod gate;
#[cfg(target_os = "linux")]
mod signals;
mod teardown;

mod ending;

// The driver.
mod fault;

mod confidential;
mod driver;

mod origin;

// One context.
mod device;

mod events;

mod brackets;
mod clock;

mod pool;

mod context;

// Reading its events, on a thread of its own.
mod overdue;
mod reader;

mod pending;

mod poller;

mod pollers;

// The application's streams.
mod label;

mod cuda_stream;

mod device_clock;

mod read_pacing;
mod window_places;
mod windows;

mod clock_stream;

mod device_stream;

mod registry;

#[cfg(feature = "nvtx")]
pub mod nvtx;

mod fork;

mod stream;

// The rest.
mod allocator;
mod hold;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "nvml")]
pub mod nvml;
mod polling;
mod thread_end;

#[cfg(feature = "_otlp")]
mod otel_layer;
#[cfg(feature = "_otlp")]
mod rival_layer;

pub use allocator::{resident_bytes, trim_host_allocator};
pub use clock::Moment;
#[cfg(feature = "nvml")]
pub use confidential::distrust_event_times;
pub use context::Context;
pub use device::Device;
pub use device_clock::{ClockError, ClockReading, DeviceClock, RelaxedCapture};
pub use device_stream::{DeviceStream, Probe};
pub use driver::{drop_device_resources, relax_capture_mode};
#[cfg(feature = "nvml")]
pub use ending::register_exit_handler;
pub use ending::{Deliver, stop_watching, watch_for_ending};
pub use events::Mark;
pub use fault::Fault;
pub use hold::PoolHold;
pub use label::StreamLabel;
pub use origin::Origin;
pub use pending::{Answer, LaneKey, Request, Sign};
pub use pollers::{contexts_in_use, hurry_pollers, on_new_context, one_context_per_device};
pub use polling::Polling;
pub use pool::Trim;
pub use read_pacing::hurry_reads;
pub use reader::Measurement;
pub use registry::{HOST_STREAM_ID, any_stream, find_stream, has_had_a_stream};
pub use stream::{Stream, StreamSource};
pub use teardown::unless_exiting;
pub use thread_end::unless_thread_is_ending;

#[cfg(feature = "_otlp")]
pub use {
    otel_layer::{SkipHidden, UntilThreadEnds},
    rival_layer::UnlessRivalled,
};
