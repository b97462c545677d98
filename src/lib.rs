//! GPU time on [`tracing`] spans, without ever waiting for the GPU.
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
//! **This crate has not run on a real GPU.** It is tested on a simulated driver that follows NVIDIA's
//! documented contract. The guides are in the repository's `docs` folder, and these are the main items:
//!
//! - [`init`] and [`builder`] start everything, and return the [`Telemetry`] guard.
//! - [`Stream`] names the CUDA stream that a span runs on, and [`DeviceClock`] times any other device.
//!   [`Stream::cpu`] is for unit tests and for models on the CPU.
//! - [`Handle`] has steps, reclaim, memory figures, saved state, flushing and the [`Summary`],
//!   whose [`Verdict`] says why steps are slow.
//! - [`ActiveTime`] explains how long a span *held* its stream, and for how much of that the GPU worked.
//! - [`Handle::status`] says which span each stream is at, and [`Summary::compare`] whether one run
//!   is slower than another.
//! - [`Builder::adopt`] times the layers of a model that you did not instrument, and
//!   [`share_batch`] divides a batch's GPU time among its requests.
//! - [`Merger`] compares the ranks of a job, and names its [`Straggler`]s or its slow pipeline stage.
//! - [`Builder::build_layer`] gives one layer for a subscriber of your own, beside any release of
//!   OpenTelemetry, and [`Builder::label`] divides GPU time by tenant.
//! - [`Parts`] is for an application that also wants to use its own providers.
//! - A library needs only [`tracing_gpu_device`], which has [`Stream`] and no telemetry.
//!
//! # Features
//!
//! All but `prometheus`, `zstd`, `nvtx` and `mpi` are on by default, and none needs CUDA to build.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cudarc` | [`Stream::new`] for cudarc 0.19's streams |
//! | `nvml` | Device gauges and throttle reasons, from NVML |
//! | `host` | CPU and memory gauges of the process, its cgroup and the machine |
//! | `http`, `grpc` | Export over OTLP/HTTP and OTLP/gRPC |
//! | `tls` | `https` endpoints, through rustls. [`Builder::endpoint`] says with which provider |
//! | `prometheus` | `Handle::prometheus_text`, for a `/metrics` route of your own |
//! | `zstd` | That compression, for OTLP. It needs a C compiler to build |
//! | `nvtx` | An NVTX range for each entry of a timer. It needs libclang to build, and has not been seen in Nsight itself |
//! | `mpi` | `MpiGather`, which merges the ranks through MPI. It needs an MPI and libclang to build |
//!
//! Each feature builds alone. With none, there are still timers, raw streams, the summary, the
//! timeline and [`Parts`]. An `nvtx.color` is a CSS colour or a number `0xRRGGBB`, and the default
//! `nvtx.domain` is `tracing-gpu`.
//!
//! # Promises
//!
//! 1. **We never wait for the GPU.** We do not synchronise, call `cuInit`, create a context, change
//!    the current one, take your CUDA errors, break a graph capture or panic. A span waits for no
//!    thread of ours. Its events have a cost, though, and the driver can block any call. With burn,
//!    a span also waits for burn's own threads.
//! 2. **What is unknown is left out**, and is never 0, NaN or a stale value. A span that could not be timed still
//!    arrives, with the reason in `gpu.untimed`. A verdict or a straggler report that the evidence
//!    does not support says that it is unclear, and why.
//! 3. **Everything is bounded, and every loss is counted.** Each sampled span that ended or was open
//!    at shutdown, and each child that we add, is either acknowledged by the receiver or in `spans_lost`.
//! 4. **Shutdown keeps its deadline**, whatever the device, NVML, the receiver, your span processor
//!    or standard error do. Only the release of a [raw stream](Stream::from_raw) can add 250 ms.
//!    A process that [ends without a shutdown](Telemetry#endings) delivers within 3 s.
//! 5. **A bad setting fails at `init`**, if it is an option, a `TRACING_GPU_*` variable, or an endpoint,
//!    header or certificate. Any other variable may be set for a whole cluster, so it gets only a
//!    warning. After `init` a fault costs only telemetry, and is reported once for each cause.
//! 6. **The same program runs without a GPU or a collector.** Neither is an error.
//!
//! The manual's page on performance says what CUDA events, NVML and reclaim cost. These things can
//! also touch your program:
//!
//! - Two options, both off by default, wait for streams: `synchronize_spans` and
//!   `synchronize_before_trim`. A third, `hold_memory`, changes the pools' release threshold.
//! - Before each event we check that its stream is not capturing. If another thread begins a
//!   capture between that check and the record (on the same stream, or on a blocking stream while
//!   ours is the legacy one), the capture can fail. CUDA has no way to close that gap.
//! - We keep a cudarc stream and its context alive until its spans are resolved, and release them
//!   on our own thread. Nothing protects against `cuDevicePrimaryCtxReset` or `cudaDeviceReset`.
//! - Around each `fork` we hold our few global locks, so that the child does not inherit them
//!   locked.
//! - Once telemetry has started, each context with a `Stream` gets one thread. When it is timed it
//!   also gets one private non-blocking stream, and two events for each pending entry.
//! - `shutdown` and dropping the guard may wait up to 1.5 s for NVML's last sample of utilisation.
//! - A span processor that you wrap is flushed after every 1,024 spans that we give it late.
//! - `init` sets the `log` crate's logger and OpenTelemetry's globals, except those that you have set.
//! - When anything is exported, we add an exit handler, and take SIGTERM, SIGINT and SIGHUP if they
//!   are [still free](Builder::flush_on_signal) after a second.
//! - Our threads block the signals that end or notify a process, so that those reach yours. A program
//!   that one of your callbacks starts on such a thread inherits that mask.
//! - With `trace_ids`, `share_batch` enters and leaves each sampled request's span.
//!
#![doc = include_str!("../docs/limits.md")]
#![deny(unsafe_code)]
// On docs.rs, each item that needs a feature gets a badge that names it.
#![cfg_attr(docsrs, feature(doc_cfg))]

// A span's path: `layer` records two CUDA events, `aggregator` hands them to `device/src/poller` and
// waits, `export/spans` adds the time to the span, `export/pipeline` queues it and `export/otlp` sends
// it. `setup/timing.rs` and `setup/gpu_layer.rs` wire them together.
//
// Each module imports only those above it.
use tracing_gpu_device::internal as device;

mod base;

#[expect(unsafe_code)]
mod sys;

mod compat;

mod analysis;

mod stats;

mod gauges;
mod usage;

mod records;

mod consumers;
mod export;

mod aggregator;

mod layer;
mod reclaim;

mod step;

mod setup;

pub use aggregator::{SpanProgress, Status, StreamStatus};
pub use analysis::{
    ActiveTime, BlindSpot, Bound, Change, Comparison, DeviceSummary, Distribution, Gap,
    GateOutcome, Imbalance, Job, JobTimer, LayerSummary, MemoryGrowth, Merger, RankSummary, Reason,
    Share, Shift, Slowdown, Spread, Straggler, Summary, Throughput, TimerChange, TimerSummary,
    Verdict, Waiting,
};
pub use base::{Error, Rank, Ranks};
pub use consumers::ResolvedSpan;
pub use gauges::{Memory, MemoryUnit, Resources};
pub use layer::share_batch;
pub use reclaim::Reclaimed;
#[cfg(feature = "mpi")]
pub use setup::MpiGather;
pub use setup::{Builder, Console, GpuLayer, Handle, Parts, Report, Telemetry, builder, init};
pub use stats::StepTotals;
pub use step::Step;
#[doc(inline)]
pub use tracing_gpu_device::{
    ClockError, ClockReading, DeviceClock, RelaxedCapture, Stream, StreamSource,
};

// The releases we were built with: types from any other would not fit ours.
#[cfg(feature = "mpi")]
pub use mpi;
pub use opentelemetry;
pub use opentelemetry_sdk;
pub use tracing;
pub use tracing_opentelemetry;
pub use tracing_subscriber;

/// Compiles and runs the code in the README and the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/setup.md")]
    struct Setup;
    #[doc = include_str!("../docs/timers.md")]
    struct Timers;
    #[doc = include_str!("../docs/layers.md")]
    struct Layers;
    #[doc = include_str!("../docs/memory.md")]
    struct Memory;
    #[doc = include_str!("../docs/frameworks.md")]
    struct Frameworks;
    #[doc = include_str!("../docs/services.md")]
    struct Services;
    #[doc = include_str!("../docs/training.md")]
    struct Training;
    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
}
