//! Does the verdict find a cause that we put there?

use std::time::Duration;

use example_support::Result;
use tracing::info_span;
use tracing_gpu::{Bound, Verdict};

use crate::bench::{Bench, Finding};

const LONG: Duration = Duration::from_millis(10);
const SHORT: Duration = Duration::from_micros(100);

fn judge(bench: &Bench, load: Duration, kernel: Duration) -> Result<Verdict> {
    let telemetry = &bench.recording.telemetry;
    telemetry.reset();
    for n in 1..=30 {
        let _step = telemetry.step(n);
        info_span!("load").in_scope(|| std::thread::sleep(load));
        info_span!("kernel", gpu.stream = bench.gpu.id())
            .in_scope(|| bench.spin.launch(&bench.stream, kernel))?;
    }
    bench.recording.take_spans()?;
    Ok(telemetry.summary().verdict.ok_or("there is no verdict")?)
}

pub fn known_causes(bench: &Bench) -> Result<Finding> {
    let (kernels, loader) = (judge(bench, SHORT, LONG)?, judge(bench, LONG, SHORT)?);
    let names = |verdict: &Verdict, bound, span| {
        verdict.bound == bound && verdict.span.as_deref() == Some(span)
    };
    let brief =
        |verdict: &Verdict| verdict.to_string().split(". ").next().unwrap_or_default().to_owned();
    Finding::of(
        names(&kernels, Bound::Gpu, "kernel") && names(&loader, Bound::Host, "load"),
        format!("slow kernels: {}\nslow loader: {}", brief(&kernels), brief(&loader)),
    )
}
