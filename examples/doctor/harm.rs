//! Does telemetry leave the application's captures and contexts alone?

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::{CudaContext, result, sys};
use example_support::Result;
use tracing::info_span;

use crate::bench::{Bench, Finding};
use crate::recording::{attribute, gpu_seconds};

pub fn capture(bench: &Bench) -> Result<Finding> {
    let Bench { stream, gpu, spin, recording, .. } = bench;
    let launch = |milliseconds| spin.launch(stream, Duration::from_millis(milliseconds));
    info_span!("before", gpu.stream = gpu.id()).in_scope(|| launch(100))?;

    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let launched = info_span!("inside", gpu.stream = gpu.id()).in_scope(|| launch(5));
    let reclaimed = recording.telemetry.reclaim();
    // Long enough for the poller and every sampler to make their calls.
    std::thread::sleep(Duration::from_millis(1500));
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0))?.ok_or("there is no graph")?;
    launched?;

    let mut nodes = 0;
    // SAFETY: the graph is alive, and a null array asks only for the count.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), null_mut(), &mut nodes) }.result()?;
    info_span!("replay", gpu.stream = gpu.id()).in_scope(|| graph.launch())?;

    let spans = recording.take_spans()?;
    let (before, replay) =
        (gpu_seconds(spans.first("before")?)?, gpu_seconds(spans.first("replay")?)?);
    let inside =
        attribute(spans.first("inside")?, "gpu.untimed").map_or("timed".into(), |v| v.as_str());
    Finding::of(
        nodes == 1
            && inside == "capturing"
            && reclaimed.is_none()
            && before > 0.099
            && replay > 0.0049,
        format!(
            "1 kernel gave {nodes} node; the span inside: {inside}; its 5 ms replay: {:.2} ms",
            replay * 1e3
        ),
    )
}

pub fn contexts(bench: &Bench) -> Result<Finding> {
    let on_a_thread_without_context = || {
        drop(info_span!("elsewhere", gpu.stream = bench.gpu.id()).entered());
        bench.recording.telemetry.reclaim();
        result::ctx::get_current().map(|current| current.is_none())
    };
    let joined = std::thread::scope(|scope| scope.spawn(on_a_thread_without_context).join());
    let unchanged = joined.map_err(|_| "the thread panicked")??;
    gpu_seconds(bench.recording.take_spans()?.first("elsewhere")?)?;

    let (devices, mut active) = (CudaContext::device_count()?, Vec::new());
    for ordinal in 0..devices {
        let (device, mut flags, mut is_active) = (result::device::get(ordinal)?, 0, 0);
        // SAFETY: both pointers are to live locals.
        unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active) }.result()?;
        active.extend((is_active != 0).then_some(ordinal as usize));
    }
    Finding::of(
        unchanged && active == [bench.context.ordinal()],
        format!(
            "active on {active:?} of {devices} devices; a thread without one still has none: {unchanged}"
        ),
    )
}
