//! True GPU time on [`tracing`] spans, without ever waiting for the GPU.
//!
//! GPU work is asynchronous, so a span around it measures the launch. Give the span a `gpu.stream`
//! field, and it also gets the time that the stream spent on that work, from a pair of CUDA events
//! that a background thread reads once they have happened.
//!
//! ```
//! use std::time::Duration;
//! use tracing_gpu::{Stream, tracing::info_span};
//!
//! let telemetry = tracing_gpu::init()?;
//! let gpu = Stream::host(); // with a GPU: Stream::new(&cudarc_stream)
//!
//! for n in 1..=3 {
//!     let _step = telemetry.step(n);
//!     let _forward = info_span!("forward", gpu.stream = gpu.id()).entered();
//!     // launch kernels
//! }
//!
//! let report = telemetry.shutdown(Duration::from_secs(5));
//! println!("{}", report.summary);
//! # assert_eq!(report.summary.timer("forward").unwrap().host.unwrap().count, 3);
//! # Ok::<(), tracing_gpu::Error>(())
//! ```
//!
//! With `OTEL_EXPORTER_OTLP_ENDPOINT` set, spans, logs and GPU and host gauges go there over OTLP.
//!
//! - [`init`] and [`builder`] start everything, and return the [`Telemetry`] guard.
//! - [`Stream`] names the CUDA stream that a span runs on, and [`DeviceClock`] times any other device.
//! - [`Handle`] has steps, reclaim, memory figures, saved state, flushing and the [`Summary`],
//!   whose [`Verdict`] says why steps are slow.
//! - [`Handle::status`] says which span each stream is at, and [`Summary::compare`] what changed
//!   between two runs.
//! - [`Builder::adopt`] times the layers of a model that you did not instrument, and
//!   [`share_batch`] divides a batch's GPU time among its requests.
//! - [`Merger`] compares the ranks of a job, and names its [`Straggler`]s.
//! - [`Builder::build_layer`] gives one layer for a subscriber of your own, beside any release of
//!   OpenTelemetry, and [`Builder::label`] divides GPU time by tenant.
//! - [`Parts`] is for an application that also wants to use its own providers.
//!
//! # Features
//!
//! All but `zstd`, `nvtx` and `mpi` are on by default, and none needs CUDA to build.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cudarc` | [`Stream::new`] for cudarc 0.19's streams |
//! | `nvml` | Device gauges and throttle reasons, from NVML |
//! | `host` | CPU and memory gauges of the process, its cgroup and the machine |
//! | `http`, `grpc` | Export over OTLP/HTTP and OTLP/gRPC |
//! | `tls` | `https` endpoints, through rustls and ring |
//! | `zstd` | That compression, for OTLP. It needs a C compiler to build |
//! | `nvtx` | An NVTX range for each entry of a timer. It needs libclang to build |
//! | `mpi` | `MpiGather`, which merges the ranks through MPI. It needs an MPI and libclang to build |

#![deny(unsafe_code)]
// On docs.rs, each item that needs a feature gets a badge that names it.
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each module imports only those above it.
mod base;

#[expect(unsafe_code)]
mod sys;

mod summary;

mod gauges;

mod timing;

mod reclaim;

mod step;

mod export;

mod setup;

pub use base::{Error, Rank, Ranks};
pub use gauges::{Memory, MemoryUnit, Resources};
pub use reclaim::Reclaimed;
#[cfg(feature = "mpi")]
pub use setup::MpiGather;
pub use setup::{Builder, Console, GpuLayer, Handle, Parts, Report, Telemetry, builder, init};
pub use step::Step;
pub use summary::{
    Bound, Change, Comparison, DeviceSummary, Distribution, Gap, Job, JobTimer, Merger,
    RankSummary, Share, Spread, StepTotals, Straggler, Summary, Throughput, TimerChange,
    TimerSummary, Verdict, Waiting,
};
pub use sys::{ClockError, ClockReading, DeviceClock, Stream, StreamSource};
pub use timing::{ResolvedSpan, SpanProgress, Status, StreamStatus, share_batch};

// The releases we were built with: types from any other would not fit ours.
#[cfg(feature = "mpi")]
pub use mpi;
pub use {opentelemetry, opentelemetry_sdk, tracing, tracing_opentelemetry, tracing_subscriber};

/// Compiles and runs the code in the README and the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/timers.md")]
    struct Timers;
    #[doc = include_str!("../docs/integrating.md")]
    struct Integrating;
    #[doc = include_str!("../docs/summary.md")]
    struct Summary;
    #[doc = include_str!("../docs/stalls.md")]
    struct Stalls;
    #[doc = include_str!("../docs/memory.md")]
    struct Memory;
    #[doc = include_str!("../docs/migrating.md")]
    struct Migrating;
    #[doc = include_str!("../docs/services.md")]
    struct Services;
    #[doc = include_str!("../docs/ranks.md")]
    struct Ranks;
}
