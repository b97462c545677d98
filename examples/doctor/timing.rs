//! Are the durations and their places true, and what does a span cost?

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use cudarc::driver::CudaStream;
use example_support::Result;
use tracing::info_span;
use tracing_gpu::Stream;

use crate::bench::{Bench, Finding, median};
use crate::recording::gpu_seconds;
use crate::witness::{Watched, narrowest_bracket, seconds_between, watch_stream_catch_up};

const REPEATS: usize = 9;
const LONGEST_LEAD: Duration = Duration::from_millis(200);

/// The GPU time of a span around a kernel of this length.
///
/// Each span is queued behind other work, so that the stream does not sit idle inside it. If the host
/// was held up for longer than that work, the span's true time is not known, so it is made again.
fn typical_seconds(bench: &Bench, stream: &Arc<CudaStream>, length: Duration) -> Result<f64> {
    let (gpu, mut lead, mut seconds) = (Stream::new(stream), Duration::from_millis(3), Vec::new());
    while seconds.len() < REPEATS {
        let began = Instant::now();
        bench.spin.launch(stream, lead)?;
        info_span!("spin", gpu.stream = gpu.id()).in_scope(|| bench.spin.launch(stream, length))?;
        let was_queued = began.elapsed() < lead;
        let measured = gpu_seconds(bench.recording.take_spans()?.first("spin")?)?;
        if was_queued {
            seconds.push(measured);
        } else if lead < LONGEST_LEAD {
            lead *= 2;
        } else {
            return Err("the host could not queue a span ahead of the device: it is too busy, or \
                        launches block"
                .into());
        }
    }
    median(seconds)
}

pub fn known_lengths(bench: &Bench) -> Result<Finding> {
    let cases = [
        ("created", bench.stream.clone(), 100),
        ("created", bench.stream.clone(), 50_000),
        ("legacy", bench.context.default_stream(), 1_000),
        ("per-thread", bench.context.per_thread_stream(), 1_000),
    ];
    let (mut passed, mut lines) = (true, Vec::new());
    for (kind, stream, microseconds) in cases {
        let measured = typical_seconds(bench, &stream, Duration::from_micros(microseconds))? * 1e6;
        // A real device takes some microseconds to start and to retire a kernel.
        let allowed = 25.0 + microseconds as f64 * 1e-3;
        passed &= (measured - microseconds as f64).abs() <= allowed;
        lines.push(format!(
            "{microseconds} µs on a {kind} stream: {measured:.1} µs (±{allowed:.0} allowed)"
        ));
    }
    Finding::of(passed, lines.join("\n"))
}

/// `None` if the host was held up, and so did not see the kernel end.
fn placement_error(bench: &Bench) -> Result<Option<f64>> {
    let (began, length) = (Instant::now(), Duration::from_millis(1));
    info_span!("spin", gpu.stream = bench.gpu.id())
        .in_scope(|| bench.spin.launch(&bench.stream, length))?;
    let Watched { recorded, doubt, .. } = watch_stream_catch_up(bench)?;
    let seen = SystemTime::now();
    let placed = bench.recording.take_spans()?.first("spin [gpu]")?.end_time;
    let error = seen.duration_since(placed).unwrap_or_else(|early| early.duration());
    let was_watching = recorded < began + length && doubt < Duration::from_micros(100);
    Ok(was_watching.then_some(error.as_secs_f64()))
}

pub fn placement(bench: &Bench) -> Result<Finding> {
    let mut errors = Vec::new();
    for _ in 0..10 * REPEATS {
        errors.extend(placement_error(bench)?);
        if errors.len() == REPEATS {
            break;
        }
        // Spreads the samples over several anchors.
        std::thread::sleep(Duration::from_millis(250));
    }
    let error = median(errors).map_err(|_| "the host was too busy to see a kernel end")? * 1e6;
    let figures =
        format!("the [gpu] child ends {error:.0} µs from when the host saw it end (400 allowed)");
    Finding::of(error <= 400.0, figures)
}

pub fn drift(bench: &Bench) -> Result<Finding> {
    let (first_width, first_before, first) = narrowest_bracket(bench)?;
    std::thread::sleep(Duration::from_secs(2));
    let (second_width, second_before, second) = narrowest_bracket(bench)?;

    let host = (second_before + second_width / 2 - (first_before + first_width / 2)).as_secs_f64();
    let ppm = (seconds_between(&first, &second)? / host - 1.0) * 1e6;
    let doubt = ((first_width + second_width) / 2).as_secs_f64() / host * 1e6;
    let figures = format!("{ppm:+.0} ± {doubt:.0} ppm against the host's clock (100 allowed)");
    Finding::of(ppm.abs() <= 100.0 + doubt, figures)
}

pub fn span_cost(bench: &Bench) -> Result<Finding> {
    const SPANS: u32 = 500;
    let cost = |stream: &Stream| -> Result<f64> {
        let round = |_| {
            let began = Instant::now();
            (0..SPANS).for_each(|_| drop(info_span!("empty", gpu.stream = stream.id()).entered()));
            let each = began.elapsed() / SPANS;
            bench.recording.take_spans().map(|_| each.as_secs_f64() * 1e6)
        };
        median((0..REPEATS).map(round).collect::<Result<_>>()?)
    };
    let (timed, host) = (cost(&bench.gpu)?, cost(&Stream::host())?);
    let build = if cfg!(debug_assertions) { ", in a debug build" } else { "" };
    Ok(Finding::Measured(format!(
        "{timed:.1} µs of the caller's time; host-only, {host:.1} µs{build}"
    )))
}
