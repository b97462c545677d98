//! What do our events cost the device's own work?

use std::time::{Duration, Instant};

use example_support::Result;
use tracing::{Span, info_span};

use crate::bench::{Bench, Finding, has_one_connection};
use crate::recording::gpu_seconds;

/// Whatever else the machine does can only make a round slower.
fn fastest(mut round: impl FnMut() -> Result<f64>) -> Result<f64> {
    (0..5).try_fold(f64::INFINITY, |best, _| Ok(best.min(round()?)))
}

pub fn overlap(bench: &Bench) -> Result<Finding> {
    const KERNELS: u32 = 10;
    const LENGTH: Duration = Duration::from_millis(8);
    let streams = [bench.another_stream()?, bench.another_stream()?];
    let round = |is_timed: bool| {
        let began = Instant::now();
        for (stream, gpu) in streams.iter().cycle().take(2 * KERNELS as usize) {
            let span =
                if is_timed { info_span!("side", gpu.stream = gpu.id()) } else { Span::none() };
            span.in_scope(|| bench.spin.launch(stream, LENGTH))?;
        }
        streams.iter().try_for_each(|(stream, _)| stream.synchronize())?;
        Ok(began.elapsed().as_secs_f64() * 1e3)
    };
    let (plain, timed) = (fastest(|| round(false))?, fastest(|| round(true))?);
    let figures =
        format!("two streams take {plain:.0} ms, and {timed:.0} ms with a span on each kernel");
    Ok(if plain > (LENGTH * KERNELS).as_secs_f64() * 1e3 * 1.75 {
        Finding::Skipped(format!("they do not overlap here even untimed: {figures}"))
    } else if timed <= plain * 1.25 {
        Finding::Passed(figures)
    } else if has_one_connection() {
        Finding::Measured(format!("{figures}\nso with one connection, use TRACING_GPU_TIME_ONE_IN"))
    } else {
        Finding::Failed(figures)
    })
}

pub fn short_kernels(bench: &Bench) -> Result<Finding> {
    // With their events, so many fit into the launch queue.
    const KERNELS: u32 = 250;
    let launch = |length| bench.spin.launch(&bench.stream, length);
    let round = |is_timed: bool| {
        // They wait behind this, so that the host's speed is no part of the figure.
        launch(Duration::from_millis(100))?;
        info_span!("run", gpu.stream = bench.gpu.id()).in_scope(|| {
            (0..KERNELS).try_for_each(|_| {
                let span = if is_timed { info_span!("short") } else { Span::none() };
                span.in_scope(|| launch(Duration::from_micros(10)))
            })
        })?;
        Ok(gpu_seconds(bench.recording.take_spans()?.first("run")?)? * 1e6 / f64::from(KERNELS))
    };
    let (plain, timed) = (fastest(|| round(false))?, fastest(|| round(true))?);
    Finding::of(
        timed - plain <= 50.0,
        format!(
            "kernels of 10 µs follow each other every {plain:.1} µs, and with a span on each \
             every {timed:.1} (50 more allowed)"
        ),
    )
}
