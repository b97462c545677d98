//! Are spans still timed and placed when the GPU is saturated, its queue is full, or a stream stalls?

use std::time::{Duration, Instant, SystemTime};

use example_support::Result;
use opentelemetry::Value;
use tracing::info_span;
use tracing_gpu::SpanProgress;

use crate::bench::{Bench, Finding, has_one_connection, median};
use crate::recording::{attribute, gpu_seconds};
use crate::witness::{TIMED, narrowest_bracket, seconds_between};

/// An anchor from before the load serves for 2.5 s.
const LOAD_LASTS: Duration = Duration::from_secs(4);
const ROUNDS_AHEAD: usize = 8;

pub fn one_stream(bench: &Bench) -> Result<Finding> {
    placement_under_load(bench, 1)
}

/// This is twice the hardware queues that CUDA uses by default.
pub fn many_streams(bench: &Bench) -> Result<Finding> {
    placement_under_load(bench, 16)
}

fn placement_under_load(bench: &Bench, count: usize) -> Result<Finding> {
    let streams = (0..count).map(|_| bench.another_stream()).collect::<Result<Vec<_>>>()?;
    let (began, mut witnesses) = (Instant::now(), Vec::new());
    while began.elapsed() < LOAD_LASTS {
        for (stream, gpu) in &streams {
            let number = witnesses.len() as i64;
            info_span!("busy", gpu.stream = gpu.id(), step.number = number)
                .in_scope(|| bench.spin.launch(stream, Duration::from_millis(7)))?;
            // With a backlog, the stream reaches this straight after the span's end.
            witnesses.push(stream.record_event(TIMED)?);
        }
        if let Some(earlier) = witnesses.len().checked_sub(ROUNDS_AHEAD * count) {
            witnesses[earlier].synchronize()?;
        }
    }
    let spans = bench.recording.take_spans()?;
    let (width, before, reference) = narrowest_bracket(bench)?;
    let reference_time = SystemTime::now() - before.elapsed() + width / 2;

    let (mut errors, mut stated_errors, mut misplaced) = (Vec::new(), Vec::new(), 0);
    for child in spans.named("busy [gpu]") {
        let Some(&Value::I64(number)) = attribute(child, "step.number") else { continue };
        let distance = seconds_between(&witnesses[number as usize], &reference)?;
        let truth = reference_time - Duration::try_from_secs_f64(distance)?;
        let error = truth.duration_since(child.end_time).unwrap_or_else(|early| early.duration());
        let stated = attribute(child, "gpu.placement_error").and_then(|value| match value {
            Value::F64(seconds) => Some(*seconds),
            _ => None,
        });
        // The witness has the clocks' drift, and its reference's bracket, as errors of its own.
        let allowed = stated.unwrap_or(0.0) + 400e-6 + distance * 100e-6 + width.as_secs_f64();
        misplaced += usize::from(error.as_secs_f64() > allowed);
        errors.push(error.as_secs_f64());
        stated_errors.extend(stated);
    }
    let (placed, unanchored, all) = (errors.len(), stated_errors.len(), witnesses.len());
    let stated = median(stated_errors).map(|error| format!(", and state {:.0} µs", error * 1e6));
    Finding::of(
        // A host that is held up can record a witness late.
        placed == all && misplaced * 20 <= all,
        format!(
            "{placed} of {all} spans placed, typically {:.0} µs off; {misplaced} beyond their error\n\
             {unanchored} had no anchor{}",
            median(errors)? * 1e6,
            stated.unwrap_or_default()
        ),
    )
}

/// A launch queue holds about 1,000 entries, and each span here has three.
pub fn full_launch_queue(bench: &Bench) -> Result<Finding> {
    const SPANS: usize = 1000;
    let launch =
        |milliseconds| bench.spin.launch(&bench.stream, Duration::from_millis(milliseconds));
    launch(400)?;
    let mut longest = Duration::ZERO;
    for _ in 0..SPANS {
        let began = Instant::now();
        info_span!("queued", gpu.stream = bench.gpu.id()).in_scope(|| launch(1))?;
        longest = longest.max(began.elapsed());
    }
    let spans = bench.recording.take_spans()?;
    let times = Vec::from_iter(spans.named("queued").filter_map(|span| gpu_seconds(span).ok()));
    let (timed, placed) = (times.len(), spans.named("queued [gpu]").count());
    let typical = median(times)? * 1e6;
    Finding::of(
        timed == SPANS && placed == SPANS && (typical - 1000.0).abs() <= 50.0,
        format!(
            "{timed} of {SPANS} spans of 1000 µs timed, at {typical:.0} µs (±50 allowed), and \
             {placed} placed\nthe driver held one up for {:.1} ms",
            longest.as_secs_f64() * 1e3
        ),
    )
}

pub fn stalled_stream(bench: &Bench) -> Result<Finding> {
    // A display's watchdog may end a kernel after 2 s.
    const STALL: Duration = Duration::from_millis(1800);
    let (telemetry, (other, other_gpu)) = (&bench.recording.telemetry, bench.another_stream()?);
    let began = Instant::now();
    info_span!("stuck", gpu.stream = bench.gpu.id())
        .in_scope(|| bench.spin.launch(&bench.stream, STALL))?;
    info_span!("beside", gpu.stream = other_gpu.id())
        .in_scope(|| bench.spin.launch(&other, Duration::from_millis(1)))?;

    let has_given_up = !telemetry.flush(STALL / 3);
    let is_stuck = |own: &tracing_gpu::StreamStatus| {
        own.span == "stuck" && own.progress != SpanProgress::Queued
    };
    let is_named = telemetry.status().streams.iter().any(is_stuck);
    let others_go_on = telemetry.timer("beside").is_some_and(|timer| timer.gpu.is_some());
    let is_on_time = has_given_up && began.elapsed() < STALL;
    let seconds = gpu_seconds(bench.recording.take_spans()?.first("stuck")?)?;
    Finding::of(
        is_on_time
            && is_named
            && (others_go_on || has_one_connection())
            && seconds >= STALL.as_secs_f64() * 0.999,
        format!(
            "flush and status did not wait: {is_on_time}; its span is named: {is_named}\n\
             another stream was timed meanwhile: {others_go_on}"
        ),
    )
}
