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
//!   [`Stream::cpu`] is for unit tests and for models on the CPU.
//! - [`Handle`] has steps, reclaim, memory figures, saved state, flushing and the [`Summary`],
//!   whose [`Verdict`] says why steps are slow.
//! - [`ActiveTime`] explains how long a span *held* its stream, and for how much of that the GPU worked.
//! - [`Handle::status`] says which span each stream is at, and [`Summary::compare`] what changed
//!   between two runs.
//! - [`Builder::adopt`] times the layers of a model that you did not instrument, and
//!   [`share_batch`] divides a batch's GPU time among its requests.
//! - [`Merger`] compares the ranks of a job, and names its [`Straggler`]s.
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
//! 2. **Unknown is absent**, never 0, NaN or a stale value. A span that could not be timed still
//!    arrives, with the reason in `gpu.untimed`. A verdict or a straggler report that the evidence
//!    does not support says that it is unclear, and why.
//! 3. **Everything is bounded, and every loss is counted.** Acknowledged spans plus `spans_lost`
//!    equal the sampled spans that ended or were open at shutdown, our children of them included.
//! 4. **Shutdown keeps its deadline**, whatever the device, NVML, the receiver, your span processor
//!    or standard error do. Only the release of a [raw stream](Stream::from_raw) can add 250 ms.
//!    A process that [ends without a shutdown](Telemetry#endings) delivers within 3 s.
//! 5. **Our own bad configuration fails at `init`**, as does an endpoint, header or certificate. A
//!    variable that we share with the cluster never stops a program. After `init` a fault costs
//!    only telemetry, and is reported once for each cause.
//! 6. **No GPU and no collector are ordinary.**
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
//! # Faults
//!
//! Each row is a test on the simulated driver; none has been seen on a GPU. A fault gives at most
//! one warning for each cause, and a stall one each time. Warnings about export go only to the
//! console, since exporting them would be more to export.
//!
//! ## The receiver
//!
//! | Fault | Outcome |
//! |---|---|
//! | Down at the start, or killed and restarted | Retried after 0.1 s, doubling to 5 s, with jitter. 30 s at 1,000 spans a second lose nothing |
//! | Away for longer | Spans past the limits are lost and counted. Memory stays within 128 MiB |
//! | Slow | Spans wait, and the program does not |
//! | Silent | The attempt times out and is repeated, on a new connection, so a receiver may get a span twice |
//! | A balancer forgets the connection | The same. With no time limit on attempts, gRPC's keep-alive finds it in 20 s |
//! | An ingress answers 429, 502, 503 or 504 with a web page | Retried, in gRPC too |
//! | A sign-in page, with 200 or a redirect | A warning, and lost as `rejected`. Only 307 and 308 are followed, and only on the same server |
//! | No thread can be started to look its name up | Retried |
//! | Our certificate's files are replaced | New connections use them. While they cannot be read, the earlier ones stay in use |
//! | 429 or 503, or their gRPC forms, with a retry hint | All requests of that signal wait that long, and up to a fifth more. Shutdown gives up at once on a hint beyond its deadline |
//! | Rejects a request for good | Its spans are lost as `rejected`, and not sent again. Each distinct cause gets a warning with the receiver's words, up to four for one status |
//! | Partial success | Those that it rejected are counted; nothing is sent again |
//! | A size limit | Requests are split, and grow again while they are taken. An item that is too large by itself is lost as `rejected` |
//! | Takes only traces | They all arrive, and a warning names the setting that turns the rest off |
//!
//! Acknowledged plus `spans_lost` equals sent, exactly. What a Collector has acknowledged and then
//! loses in a crash, we cannot know.
//!
//! ## The device
//!
//! | Fault | Outcome |
//! |---|---|
//! | A stream never finishes | Its spans get `gpu.untimed = "timeout"`, and a stall is reported; other streams go on |
//! | The driver blocks our threads' calls in one context | Its spans get `timeout`, on time. Other contexts, flushes and shutdown go on |
//! | The launch queue is full | **Entering or leaving a GPU span blocks**, as a launch does, until there is room. The spans keep their times |
//! | Streams share a saturated queue | Spans keep their durations, children and verdict, and get `gpu.placement_error`. Our events can keep the streams from overlapping, and a stalled stream then stops the others |
//! | A negative elapsed time, or Confidential Computing | Spans get `unreliable` |
//! | The process is stopped, as by a debugger or SIGSTOP | Work that finished meanwhile keeps its duration |
//! | A sticky error | The warning names the spans that were on the device. Spans get `device_error`, we stop calling that context, and your next call still gets the error |
//! | The driver is shutting down | The same, with no warning |
//! | A GPU is lost | Its `hw.status` is `failed`; the others keep their labels |
//! | NVML hangs | Its gauges are absent after 5 s. Spans, other gauges and shutdown are on time |
//! | No driver, a stub, or one without the symbols that we need | Spans get `no_driver`. If only the pool's are missing, timing works |
//! | A stream or context is dropped with entries pending | We keep it until they are resolved, and release it on our thread |
//! | `fork` | The child's telemetry does nothing: it exports nothing, has an empty summary, and its shutdown returns at once. Its console works. It cannot `init` again, so fork first |
//!
//! ## The application
//!
//! | Misuse | Outcome |
//! |---|---|
//! | `init` twice, or beside another subscriber | `Error::SubscriberAlreadySet`, and no thread is left running |
//! | Spans after shutdown | They are not exported, and make no CUDA event |
//! | A leaked guard | That span stays open: it is exported at shutdown as unfinished, and keeps one of `max_pending` until its thread ends. Later spans on that thread are inside it |
//! | Exits out of order | Each span gets the stream's time from its own enter to its own exit |
//! | A made-up or wrongly typed `gpu.stream` | `gpu.untimed = "unknown_stream"` |
//! | Your span processor or its exporter is slow, or hangs | Every span is timed. Those that it cannot take are counted in `spans_lost` |
//! | Your span processor panics | That span is lost as `rejected`, and the processor gets the next |
//! | Your `on_resolved` callback hangs or panics | What it misses is counted in `resolved_lost` |
//! | Your `trace_ids` closure panics | That span has no child |
//! | Standard error is locked or a full pipe, or a layer panics at our warning | Only our warnings wait or are lost |
//! | An event in a thread-local's destructor | It reaches the console. If OpenTelemetry's thread-locals may be gone, it is counted in `logs_lost` |
//! | A span in a thread-local's destructor | It is in the summary, but may have no GPU time, or be counted in `spans_lost`. On a thread that has made spans before, making one this late can abort in `tracing-subscriber`, with any layers |
//! | A reclaim hook panics | Its span is an error, and the reclaim goes on |
//! | A field traces while it is formatted | Those spans and events are ordinary ones |
//! | A parent that the filter hides | Its children belong to the next span out. With an explicit `parent:` they start a trace |
//!
//! # Limits
//!
//! These are the limits that a program can meet. Each that loses something gives one warning, under
//! the target `tracing_gpu`, except where this says "silently".
//!
//! A span's *excess* is its text beyond 768 bytes, and its lists of attributes, events and links
//! beyond 2 KiB. An ordinary span has none. All streams share the limits below, so one that
//! stalls with many spans waiting can leave the others no room until those time out.
//!
//! ## Timers
//!
//! | Limit | Default | Past it | To change it |
//! |---|---|---|---|
//! | Entries open or waiting for the device | 65,536 | New spans get `gpu.untimed = "overflow"` | `Builder::max_pending` |
//! | Those of one stream with another clock, or of one `Stream::cpu()` | Half of that; a sixteenth while one reading has taken over 250 ms | The same | The same |
//! | Wait for the device after a span's exit | 30 s in which its stream makes no progress | The span is exported with `gpu.untimed = "timeout"` | `Builder::pending_timeout` |
//! | Requests waiting for their cost | The same two | They are exported without it; after the wait, silently | The same two |
//! | Requests in all unfinished batches | 1,048,576 | Further ones get no share | |
//! | A request's children for its waits and batches | Its 8 longest waits, and between them a run for each of 4 names of batch | Shorter waits lie inside a run, and further names have none, silently. `request.wait` counts all | |
//! | Spans that are remembered as having held a GPU | 16,384 | Those that are shortest for their age go, silently. A wait behind them names no timer | |
//! | Ended spans that wait for the device or a batch | `max_pending` + 65,536, with 24 MiB of excess | New ones are exported at once, with `gpu.untimed = "overflow"` or no share. The summary still gets their GPU time | Shorten fields, or sample |
//! | Spans waiting for your own span processor | 131,072, with 24 MiB of excess | New ones are lost, as `queue_full` | A faster exporter, or sample |
//! | Timer names | 500 | The rest are counted as `(other)` | Put ids in fields |
//! | Values of a label | 1,000, of 256 bytes each | The rest are counted as `(other)`, as are stream names past 1,000 | `on_resolved` has every value |
//! | Series of `gpu.time` | 10,000 | Further ones have `(other)` for the timer's name, and from 15,000 on for each label instead. A provider of your own pools from its own limit on | Fewer labels or timers |
//! | Spans waiting for `on_resolved` | 131,072 | It misses new ones, which `resolved_lost` counts | A faster callback |
//! | Spans in one step, for the verdict | 131,072 | Their time is left out, and the verdict says how much | Shorter steps |
//! | Spans around a stalled one, in its report | 8 | The outermost go unnamed, silently | |
//! | Steps kept for `take_steps` | 1,024 | The oldest go, silently | Take them more often |
//! | NVTX domains, and categories in each | 256 | Further ones get the default, silently | |
//!
//! ## Export
//!
//! | Limit | Spans | Logs | Past it | To change it |
//! |---|---|---|---|---|
//! | Items waiting or being sent | 131,072 | 16,384 | New ones are lost, as `queue_full` | `OTEL_{BSP,BLRP}_MAX_QUEUE_SIZE` |
//! | Bytes waiting or being sent | 56 MiB, and 28 MiB of excess that is not yet encoded | 8 MiB, and 4 MiB | The same | Shorten fields, or sample |
//! | Items in a batch | 512 | 512 | Another batch | `OTEL_{BSP,BLRP}_MAX_EXPORT_BATCH_SIZE` |
//! | Size of a request | 3 MiB | 3 MiB | It is split. The limit follows the receiver's, if that is lower | |
//! | Requests at once | 6 | 1 | They wait their turn | |
//! | One attempt | 10 s | 10 s | It is tried again | `OTEL_EXPORTER_OTLP_TIMEOUT` |
//! | Retrying one request | 60 s | 60 s | It is lost, as `unreachable` | `OTEL_{BSP,BLRP}_EXPORT_TIMEOUT` |
//! | A receiver's retry hint | 5 min | 5 min | We try again then | |
//! | Attributes; events and links of a span | 128 | 128 | Dropped silently, and counted on the item. Ours are added on top. A field that is recorded again counts once; any other attribute that is set again counts each time | `OTEL_*_COUNT_LIMIT` |
//! | Characters of an attribute | None | None | Cut short, silently | `OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT` |
//!
//! A span and its `[gpu]` child are queued, sent and lost together. A request's other children are
//! queued with it, and count as spans too.
//!
//! Metrics keep 8 collections, in 4 MiB. Later ones are dropped, and counted, until the receiver is
//! back. That loses no totals unless you have asked for deltas. Any other instrument than
//! `gpu.time` and the two of active time has 2,000 series.
//!
//! ## Everything else
//!
//! | Limit | Default | Past it | To change it |
//! |---|---|---|---|
//! | Dropping the guard | 5 s | What is left is given up | `shutdown(deadline)` |
//! | Delivery at `exit` or a signal | 3 s | The same, silently | `shutdown(deadline)` before it |
//! | Age of a gauge's reading | 5 s | The gauge is absent, silently | |
//! | Timeline file | 256 MiB | It ends | `TRACING_GPU_TIMELINE_LIMIT` |
//! | Slices waiting for the disk | 262,144, with 64 MiB of fields | The timeline has gaps | A faster disk |
//! | State file | 64 MiB; in it, 2,048 items in a list or an object, 100,000 keys and 1 MiB in a text | An error | |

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
    ActiveTime, Bound, Change, Comparison, DeviceSummary, Distribution, Gap, GateOutcome, Job,
    JobTimer, LayerSummary, MemoryGrowth, Merger, RankSummary, Reason, Share, Shift, Slowdown,
    Spread, Straggler, Summary, Throughput, TimerChange, TimerSummary, Verdict, Waiting,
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
    #[doc = include_str!("../docs/services.md")]
    struct Services;
    #[doc = include_str!("../docs/training.md")]
    struct Training;
    #[doc = include_str!("../docs/migrating.md")]
    struct Migrating;
    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
}
