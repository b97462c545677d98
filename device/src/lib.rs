#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
// Most items are public only for `internal`. The two modules of the real interface turn this on again.
#![allow(missing_docs)]

// Each module imports only those above it.
mod process;
mod untimed;

mod fault;

mod cuda;

mod label;
mod measurement;

mod command;

mod poller;

mod clock;
mod cuda_stream;

mod device_stream;

mod registry;

mod fork;

mod polling;
#[warn(missing_docs)]
mod stream;

pub use clock::device_clock::{ClockError, ClockReading, DeviceClock, RelaxedCapture};
pub use stream::{Stream, StreamSource};

/// What `tracing-gpu` times streams with. It may change in any release, so that crate depends on
/// exactly one release of this one.
#[doc(hidden)]
pub mod internal {
    pub use crate::clock::read_pacing::hurry_reads;
    pub use crate::command::{Answer, Command, LaneKey, Mark, StreamProgress, Timeout, WindowId};
    pub use crate::cuda::context::Context;
    pub use crate::cuda::device::Device;
    pub use crate::cuda::driver::{drop_device_resources, relax_capture_mode};
    pub use crate::cuda::events::distrust_event_times;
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
    pub use crate::polling::{Polling, PoolHold};
    pub use crate::process::*;
    pub use crate::registry::{
        HOST_STREAM_ID, any_stream, find_stream, has_had_a_stream, only_stream_on, stream_number,
    };
    pub use crate::untimed::Untimed;
}
