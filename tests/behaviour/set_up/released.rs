//! Every released item, used as a program would use it. If this file has to change for the crate to
//! compile, somebody's program has to as well.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing_gpu::opentelemetry::KeyValue;
use tracing_gpu::opentelemetry::trace::TracerProvider;
use tracing_gpu::opentelemetry_sdk::metrics::SdkMeterProvider;
use tracing_gpu::tracing_subscriber::layer::Identity;
use tracing_gpu::tracing_subscriber::prelude::*;
use tracing_gpu::{
    Bound, Builder, Change, ClockError, ClockReading, Comparison, Console, DeviceClock,
    DeviceSummary, Distribution, Error, Gap, GpuLayer, Handle, Job, JobTimer, Memory, MemoryUnit,
    Merger, Parts, Rank, RankSummary, Ranks, Reclaimed, RelaxedCapture, Report, ResolvedSpan,
    Resources, Share, SpanProgress, Spread, Status, Step, StepTotals, Straggler, StreamSource,
    StreamStatus, Summary, Telemetry, Throughput, TimerChange, TimerSummary, Verdict, Waiting,
};

use crate::support::*;

/// Compiles only if each type has all the traits.
macro_rules! implement {
    ([$($bound:tt)*] $($type:ty),*) => {
        const _: () = {
            const fn check<T: $($bound)*>() {}
            $(check::<$type>();)*
        };
    };
}

/// Compiles only if the type has these fields.
macro_rules! has_fields {
    ($type:ty { $($field:ident: $of:ty),* $(,)? }) => {
        const _: fn($type) = |value| { $(let _: $of = value.$field;)* };
    };
}

implement!([Debug + Send + Sync + 'static] Telemetry, Handle, Builder, Parts, Stream, Merger, Error);
implement!([Debug] Step);
implement!([Clone] Handle, Stream);
implement!([std::error::Error] Error);
implement!([std::ops::Deref<Target = Handle>] Telemetry);
implement!([Default] Memory, Merger, Resources, Summary);
implement!([Display] Gap, Job, Memory, Straggler, Summary, Verdict);
implement!([Copy] Bound, Distribution, Memory, MemoryUnit, Rank, Reclaimed, Throughput);
implement!([Eq] Bound, Memory, MemoryUnit, Rank, Ranks, Reclaimed);
implement!([PartialEq] Gap, Spread, Straggler);
implement!(
    [Clone + Debug + Send + Sync + UnwindSafe + RefUnwindSafe]
    Gap, Job, JobTimer, RankSummary, Ranks, Report, Spread, Straggler, Summary
);
implement!(
    [Clone + Debug + PartialEq + Serialize + DeserializeOwned]
    Bound, DeviceSummary, Distribution, Memory, Rank, Resources, StepTotals, Summary, Throughput,
    TimerSummary, Verdict
);
implement!([StreamSource] std::sync::Arc<cudarc::driver::CudaStream>);
implement!([Debug + Send + Sync + 'static] GpuLayer, ClockError, ClockReading, ResolvedSpan);
implement!([tracing_gpu::tracing_subscriber::Layer<tracing_gpu::tracing_subscriber::Registry>] GpuLayer);
implement!([Debug] RelaxedCapture);
implement!([std::error::Error + Clone] ClockError);
implement!([Copy] Change, ClockReading, Console, SpanProgress);
implement!([Clone] ResolvedSpan, Share, Waiting);
implement!([Default + Eq] Console);
implement!([Display] Comparison, Status, StreamStatus);
implement!([Clone + Debug + PartialEq + Serialize] Change, Comparison, TimerChange);
implement!([Clone + Debug + PartialEq + Serialize + DeserializeOwned] SpanProgress, Status, StreamStatus);

type Bytes = Option<u64>;
type Figure = Option<f64>;

has_fields!(Report { summary: Summary, spans_lost: u64, logs_lost: u64, slices_lost: u64 });
has_fields!(Rank { rank: u32, local_rank: Option<u32>, world_size: Option<u32> });
has_fields!(Reclaimed { gpu_freed: Bytes, host_freed: Bytes, hooks_freed: Bytes });
has_fields!(Resources { step: Option<u64>, values: BTreeMap<String, f64> });
has_fields!(StepTotals { number: u64, host: BTreeMap<String, f64>, gpu: BTreeMap<String, f64> });
has_fields!(RankSummary { rank: u32, summary: Summary });
has_fields!(Memory {
    allocated: Bytes,
    reserved: Bytes,
    peak_allocated: Bytes,
    peak_reserved: Bytes,
    used: Bytes,
    total: Bytes,
});
has_fields!(Summary {
    host_name: String, run_time: f64, timers: Vec<TimerSummary>, devices: Vec<DeviceSummary>,
    peak_host_memory: Bytes, throughput: Option<Throughput>, verdict: Option<Verdict>,
});
has_fields!(TimerSummary {
    name: String, host: Option<Distribution>, gpu: Option<Distribution>, host_share: Figure,
    gpu_share: Figure, running: Figure, pending: u64, untimed: u64, bytes_sent: u64,
    bytes_received: u64, bandwidth: Figure, sampled_one_in: Option<u64>,
});
has_fields!(DeviceSummary {
    id: String, name: String, ordinal: usize, temperature: Option<Distribution>, peak_used: Bytes,
    peak_allocated: Bytes, peak_reserved: Bytes, throttled: Option<BTreeMap<String, f64>>,
});
has_fields!(Distribution {
    count: u64,
    total: f64,
    mean: f64,
    std_dev: Figure,
    min: f64,
    median: f64,
    p95: f64,
    p99: f64,
    max: f64,
});
has_fields!(Throughput {
    steps: u64, items: u64, epoch: Option<u64>, steps_per_second: Figure, items_per_second: Figure,
    recent_items_per_second: Figure,
});
has_fields!(Verdict {
    bound: Bound, span: Option<String>, steps: u64, gpu_busy: Figure, gpu_idle: Figure,
    gpu_utilization: Figure, queue_delay: Figure, waits_in: Option<String>, throttled: Figure,
    throttle_reasons: Vec<String>,
});
has_fields!(Job {
    ranks: Vec<RankSummary>, timers: Vec<JobTimer>, items_per_second: Figure,
    stragglers: Vec<Straggler>, gaps: Vec<Gap>,
});
has_fields!(JobTimer {
    name: String, host: Option<Spread>, gpu: Option<Spread>, host_spans: Option<Distribution>,
    gpu_spans: Option<Distribution>,
});
has_fields!(Spread {
    ranks: usize,
    sum: f64,
    mean: f64,
    std_dev: Figure,
    min: f64,
    min_rank: u32,
    max: f64,
    max_rank: u32,
});
has_fields!(Straggler {
    rank: u32, phase: String, is_gpu_time: bool, seconds: f64, typical: f64, score: f64,
    host_name: String, devices: Vec<DeviceSummary>,
});

has_fields!(Report { resolved_lost: u64, streams_released: bool });
has_fields!(Summary { step_time: Option<Distribution> });
has_fields!(TimerSummary { skipped: u64 });
has_fields!(Verdict { seconds: f64, shares: Vec<Share> });
has_fields!(Share { span: Option<String>, gpu: f64, host: f64, either: f64 });
has_fields!(Job { waiting: Option<Waiting> });
has_fields!(Waiting {
    phases: Vec<String>, seconds: f64, unexplained: f64, step: f64, last_rank: Option<u32>,
});
has_fields!(ResolvedSpan {
    name: String, labels: Vec<(String, String)>, host: f64, gpu: Figure, own_gpu: Figure,
    queue_delay: Figure, share: Figure, request_gpu_time: Figure,
});
has_fields!(Change { old: f64, new: f64 });
has_fields!(TimerChange { name: String, is_gpu_time: bool, seconds: Change, share: f64 });
has_fields!(Comparison {
    step: Option<Change>, is_step_beyond_noise: bool, lacks_a_rate: bool, is_per_step: bool,
    timers: Vec<TimerChange>, timers_in_common: usize, items_per_second: Option<Change>,
    peak_host_memory: Option<Change>, peak_allocated: Option<Change>, peak_reserved: Option<Change>,
    peak_used: Option<Change>, old_verdict: Option<Verdict>, new_verdict: Option<Verdict>,
});
has_fields!(Status {
    rank: Option<Rank>, streams: Vec<StreamStatus>, memory: BTreeMap<usize, Memory>,
});
has_fields!(StreamStatus {
    stream: i64, stream_name: Option<String>, device: usize, device_id: String, span: String,
    enclosing: Vec<String>, step: Option<i64>, progress: SpanProgress, quiet_for: f64,
    is_stalled: bool,
});

const _: [Console; 3] = [Console::Text, Console::Json, Console::Off];
const _: [SpanProgress; 4] =
    [SpanProgress::Queued, SpanProgress::Running, SpanProgress::Open, SpanProgress::Unknown];
const _: fn(String) -> [ClockError; 4] = |why| {
    use ClockError::*;
    [Empty, Capturing, Unsupported(why.clone()), Failed(why)]
};
const _: [Bound; 3] = [Bound::Gpu, Bound::Host, Bound::Unclear];

const _: fn(Gap) = |gap| match gap {
    Gap::Unreadable { source, cause, .. } => drop::<[String; 2]>([source, cause]),
    Gap::NoRank { source, rank, .. } | Gap::DuplicateRank { source, rank, .. } => {
        drop::<(String, u32)>((source, rank))
    }
    Gap::WorldSizes(sizes) => drop::<Vec<u32>>(sizes),
    Gap::MissingRanks(ranks) | Gap::PartialTimer { name: _, ranks, .. } => {
        drop::<Vec<RangeInclusive<u32>>>(ranks)
    }
    Gap::Ambiguous(phases) => drop::<Vec<String>>(phases),
    _ => {}
};

const _: fn(Error) = |error| match error {
    Error::Setting { name, value, remedy, .. } => drop::<[String; 3]>([name, value, remedy]),
    Error::Thread(cause) => drop::<std::io::Error>(cause),
    Error::State { path, cause, .. } => drop::<(PathBuf, std::io::Error)>((path, cause)),
    Error::SubscriberAlreadySet => {}
    _ => {}
};

/// `cluster` runs it, under a launcher.
#[cfg(feature = "mpi")]
const _: fn(tracing_gpu::mpi::topology::SimpleCommunicator, Handle) -> Option<Job> =
    |world, own| tracing_gpu::MpiGather::new(&world).merge(&own, Merger::new(), AMPLE);

fn with_every_option() -> Builder {
    tracing_gpu::builder()
        .max_pending(1000)
        .pending_timeout(AMPLE)
        .synchronize_spans(false)
        .warm_up(1)
        .log_every(0)
        .adopt("model")
        .adopt_one_in(1)
        .rank(0, 0, 2)
        .span_ranks(Ranks::All)
        .log_ranks(Ranks::Zero)
        .log_ranks(Ranks::OnePerNode)
        .log_ranks(Ranks::List(vec![0]))
        .shared_steps(true)
        .run_id("run")
        .timeline(scratch().join("timeline.json"))
        .timeline_limit(1 << 20)
        .reclaim_every(0)
        .reclaim_interval(AMPLE)
        .reclaim_at_shutdown(false)
        .trim_pools(true)
        .trim_host(true)
        .synchronize_before_trim(false)
        .hold_memory(false)
        .cpu_gauges(true)
        .ram_gauges(true)
        .process_gauges(true)
        .system_gauges(true)
        .all_gpus(true)
        .hot_from(90.0)
        .nvml(true)
        .stall_after(AMPLE)
        .time_one_in(1)
        .filter("info")
        .flush_on_signal(true)
        .log_records(true)
}

fn train(handle: &Handle, gpu: &Gpu) {
    let layer = tracing_gpu::tracing::trace_span!(target: "model", "layer");
    let work = || {
        let batch = gpu.span("batch");
        tracing_gpu::share_batch(&batch, [(&info_span!("request"), 1)]);
        batch.in_scope(|| layer.in_scope(|| gpu.launch(ms(1))));
        handle.add_items(8);
    };
    handle.set_epoch(4);
    let step: Step = handle.step(1);
    work();
    drop(step);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(handle.in_step(2, async { work() }));
    assert!(handle.flush(AMPLE));
}

fn read_memory(handle: &Handle) {
    handle.add_allocator("arena", 0, |memory: &mut Memory| memory.allocated = Some(2048));
    handle.on_reclaim("cache", || Some(7));
    assert_eq!(handle.reclaim().unwrap().hooks_freed, Some(7));
    use MemoryUnit::*;
    for (unit, name) in [KiB, MiB, GiB, KB, MB, GB].map(|unit| (unit, format!("{unit:?}"))) {
        let line = handle.memory(0).in_unit(unit).to_string();
        assert!(line.to_lowercase().contains(&name.to_lowercase()), "{line}");
    }
    assert_eq!(handle.resources("node").step, Some(2));
}

fn read_statistics(handle: &Handle) {
    handle.pause();
    handle.add_bytes("batch", 100, 100);
    handle.resume();
    handle.add_bytes("batch", 1, 2);
    assert_eq!(handle.timer("batch").unwrap().bytes_received, 2);
    assert_eq!(handle.take_timer("batch").unwrap().gpu.unwrap().count, 2);
    handle.log_timers(&["layer"], 2);
    assert_eq!((handle.take_steps().len(), handle.rank().unwrap().world_size), (2, Some(2)));
    let summary = handle.summary();
    assert!(summary.pending() == 0 && summary.line(&["layer"], 1).contains("gpu"));
}

fn save_and_merge(handle: &Handle) -> Result<(), Error> {
    let path = scratch().join("state.json");
    handle.save_state(&path)?;
    let mut merger = Merger::new().waiting_phase("request");
    merger.add_files([&path]);
    merger.add_bytes(&handle.state_bytes());
    let job = merger.finish();
    assert_eq!((job.ranks.len(), job.timer("batch").unwrap().gpu_spans.unwrap().count), (1, 2));
    let spread = job.across(|summary| Some(summary.run_time)).unwrap();
    assert_eq!((spread.quantile(0.5), spread.tail_share(10.0)), (spread.max, 0.0));
    handle.reset();
    assert!(handle.summary().timer("batch").is_none());
    handle.load_state(&path)
}

#[test]
fn a_program_that_uses_every_call_of_init_works() {
    let outcome = Program::new().run(|| {
        let telemetry = with_every_option().layer(Identity::new()).init().unwrap();
        let (handle, gpu) = (telemetry.handle(), Gpu::new());
        // SAFETY: the stream outlives the shutdown below.
        let raw = unsafe { Stream::from_raw(gpu.cuda.cu_stream().cast()) }.named("compute");
        assert!(raw.id() == Stream::new(&&gpu.cuda).id() && raw.id() != Stream::host().id());
        drop(raw);
        train(&handle, &gpu);
        read_memory(&handle);
        read_statistics(&handle);
        save_and_merge(&handle).unwrap();
        assert!(tracing_gpu::init().is_err());
        let report = telemetry.shutdown(AMPLE);
        assert_eq!(report.summary.throughput.unwrap().items, 16);
        assert_eq!([report.spans_lost, report.logs_lost, report.slices_lost], [0; 3]);
    });
    for name in ["job step", "step", "batch", "batch [gpu]", "layer", "layer [gpu]", "request"] {
        assert_eq!(outcome.named(name).len(), 2, "{name}");
    }
    assert_eq!(outcome.named("layer")[0].text("gpu.stream.name"), "compute");
}

#[test]
fn a_program_that_uses_every_part_works_with_the_layers_in_either_order() {
    for order in ["ours first", "ours last"] {
        Program::new().run_case(order, |order| {
            let (telemetry, parts) = with_every_option().build_parts().unwrap();
            let kept = Kept::default();
            let provider = provider_of(parts.span_processor(kept.batched()));
            parts.register_metrics(&SdkMeterProvider::default());
            assert!(parts.resource_attributes().contains(&KeyValue::new("dl.world_size", 2)));
            let theirs =
                tracing_gpu::tracing_opentelemetry::layer().with_tracer(provider.tracer(""));
            let mut layers =
                vec![parts.layer().boxed(), theirs.with_filter(parts.filter()).boxed()];
            layers.rotate_left(usize::from(order == "ours last"));
            tracing_gpu::tracing_subscriber::registry().with(layers).init();

            train(&telemetry, &Gpu::new());
            drop(telemetry);
            provider.shutdown().unwrap();
            let keys = ["gpu.duration", "gpu.duration.estimated_share", "batch.requests"];
            assert_eq!(keys.map(|key| kept.having(key)), [4, 2, 2]);
            assert_eq!(kept.having("step.epoch"), 14, "every span of both steps");
        });
    }
}

/// A device whose every window lasts for as long as the host was inside it.
pub struct Synchronous;

impl DeviceClock for Synchronous {
    type Begun = Instant;
    type Ended = ClockReading;

    const IS_PER_THREAD: bool = true;

    fn read_spins(&self) -> bool {
        false
    }

    fn begin(&self) -> Result<Instant, ClockError> {
        let _relaxed = RelaxedCapture::enter();
        Ok(Instant::now())
    }

    fn end(&self, begun: Instant) -> Result<ClockReading, ClockError> {
        let reading = ClockReading::lasting(begun.elapsed()).starting_at(Duration::ZERO);
        Ok(reading.finished_by(Instant::now()))
    }

    fn read(&self, ended: ClockReading) -> Result<ClockReading, ClockError> {
        Ok(ended)
    }
}

#[test]
fn a_program_that_uses_every_call_of_build_layer_works() {
    let outcome = Program::new().run(|| {
        let (sender, resolved) = std::sync::mpsc::channel();
        let (telemetry, layer): (Telemetry, GpuLayer) = with_every_option()
            .endpoint(&std::env::var("OTEL_EXPORTER_OTLP_ENDPOINT").unwrap())
            .protocol("http/protobuf")
            .header("x-team", "vision")
            .service_name("released")
            .resource_attribute("deployment.environment.name", "test")
            .sampler(tracing_gpu::opentelemetry_sdk::trace::Sampler::AlwaysOn)
            .sample_named("never", 0.0)
            .console(Console::Off)
            .label("tenant")
            .on_resolved(move |span: &ResolvedSpan| _ = sender.send(span.clone()))
            .build_layer()
            .unwrap();
        let idle = Identity::new().with_filter(telemetry.span_filter());
        tracing_gpu::tracing_subscriber::registry().with(idle).with(layer).init();

        telemetry.set_time_one_in(1);
        let npu = Stream::from_clock(Synchronous, 0, "NPU");
        info_span!("infer", gpu.stream = npu.id(), tenant = "a").in_scope(|| ());
        train(&telemetry, &Gpu::new());
        let infer = resolved.try_iter().find(|span| span.name == "infer").unwrap();
        assert_eq!((infer.label("tenant"), infer.gpu.is_some()), (Some("a"), true));
        assert!(telemetry.status().to_string().contains("no GPU span is open"));

        let path = scratch().join("state.json");
        telemetry.save_state(&path).unwrap();
        let saved = Summary::read(&path).unwrap();
        let comparison: Comparison = saved.compare(&saved);
        assert_eq!(comparison.slowdown(), Some(0.0));
        assert_eq!(comparison.peak_host_memory.and_then(Change::growth), Some(0.0));
        let report = telemetry.shutdown(AMPLE);
        assert_eq!((report.resolved_lost, report.streams_released), (0, true));
    });
    for (name, count) in [("infer [gpu]", 1), ("batch [gpu]", 2), ("layer [gpu]", 2)] {
        assert_eq!(outcome.named(name).len(), count, "{name}");
    }
}

/// `one_layer` and `own_exporter` run these.
const _: fn(Builder, Kept) -> Builder = |builder, exporter| {
    let no_ids = |_: &tracing_gpu::tracing::Span| None::<([u8; 16], [u8; 8])>;
    builder.trace_ids(no_ids).span_exporter(exporter)
};

#[test]
fn a_span_says_where_in_the_program_it_was_made() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        let work = move || {
            let device = info_span!(target: "place", "device", gpu.stream = gpu.id());
            let spans = [device, info_span!(target: "place", "host")];
            spans.iter().for_each(|span| span.in_scope(|| tracing::info!("inside")));
            spans
        };
        // They close on this thread.
        drop(std::thread::Builder::new().name("loader".into()).spawn(work).unwrap().join());
        drop(info_span!(target: "place", "main"));
    });
    for span in ["device", "host"].map(|name| outcome.span(name)) {
        assert!(span.has_all(&[
            ("thread.name", "loader"),
            ("target", "place"),
            ("code.file.path", file!()),
            ("code.module.name", module_path!()),
        ]));
        assert!(span.int("code.line.number") > 0);
        assert_ne!(span.int("thread.id"), outcome.span("main").int("thread.id"));
        assert!(span.events[0].attributes.iter().any(|pair| pair.key == "code.line.number"));
    }
}
