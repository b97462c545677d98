#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each module imports only those above it. The hidden ones are reached only through `internal`.
#[doc(hidden)]
mod process;

#[doc(hidden)]
mod untimed;

#[doc(hidden)]
mod fault;

#[doc(hidden)]
mod cuda;

#[doc(hidden)]
mod label;
#[doc(hidden)]
mod measurement;

#[doc(hidden)]
mod command;

#[doc(hidden)]
mod poller;

mod clock;
mod cuda_stream;

#[doc(hidden)]
mod device_stream;

#[doc(hidden)]
mod registry;

mod fork;

#[doc(hidden)]
mod polling;
#[doc(hidden)]
mod pool_hold;
mod stream;

pub use clock::device_clock::{ClockError, ClockReading, DeviceClock, RelaxedCapture};
pub use stream::{Stream, StreamSource};

/// What `tracing-gpu` times streams with. It may change in any release, so that crate depends on
/// exactly one release of this one.
#[doc(hidden)]
pub mod internal {
    pub use crate::clock::read_pacing::hurry_reads;
    pub use crate::command::{Answer, Command, LaneKey, Mark, StreamProgress, Timeout, WindowId};
    pub use crate::cuda::confidential::distrust_event_times;
    pub use crate::cuda::context::Context;
    pub use crate::cuda::device::Device;
    pub use crate::cuda::driver::{drop_device_resources, relax_capture_mode};
    pub use crate::cuda::pool::Trim;
    pub use crate::device_stream::{DeviceStream, Probe};
    pub use crate::fault::Fault;
    pub use crate::fork::hold_across_forks;
    pub use crate::label::StreamLabel;
    pub use crate::measurement::{Distances, Measurement, Moment};
    pub use crate::poller::pollers::{
        contexts_in_use, has_had_several_devices, hurry_pollers, on_new_context,
        one_context_per_device,
    };
    pub use crate::polling::Polling;
    pub use crate::pool_hold::PoolHold;
    pub use crate::process::*;
    pub use crate::registry::{
        HOST_STREAM_ID, any_stream, find_stream, has_had_a_stream, only_stream_on, stream_number,
    };
    pub use crate::untimed::Untimed;
}
