//! A slow, stalled or failed device costs GPU times, and nothing else.

use cudarc::driver::sys::CUresult;

use crate::support::*;

#[test]
fn an_event_that_answers_not_ready_is_asked_again() {
    let outcome = Program::new().sim("not_ready=5").run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        gpu.timed("work", ms(3));
        sim::release();
    });
    assert_true_duration(outcome.span("work").double("gpu.duration"), ms(3));
}

#[test]
fn after_a_sticky_error_spans_say_so_and_the_application_still_gets_the_error() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        gpu.timed("pending", ms(1));
        sim::set("sticky", 700);
        assert!(telemetry.flush(AMPLE));
        let calls = sim::get("calls_in_dead_context");
        (0..100).for_each(|_| drop(gpu.span("later").entered()));
        drop(telemetry.step(150));
        assert_eq!(telemetry.shutdown(AMPLE).summary.timer("later").unwrap().untimed, 100);
        // A sampler may have been in the middle of a reading.
        assert!(sim::get("calls_in_dead_context") <= calls + 1, "we kept calling");
        assert_eq!(gpu.cuda.synchronize().unwrap_err().0, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    });
    assert_eq!(outcome.span("pending").untimed(), "device_error");
    assert!(outcome.named("later").iter().map(|span| span.untimed()).eq(["device_error"; 100]));
    assert_eq!(
        outcome.value("tracing_gpu.untimed", &[("error.type", "device_error")]),
        Some(101.0)
    );
    outcome.assert_one_warning("CUDA error 700");
}

#[test]
fn events_stay_under_the_cap_when_nobody_reads_and_when_the_stream_stalls() {
    const CAP: u64 = 65_536;
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let id = gpu.id();
        (0..1_000_000).for_each(|_| drop(info_span!("unread", gpu.stream = id).entered()));
        assert!(telemetry.flush(AMPLE));
        gpu.hold();
        (0..CAP + 1000).for_each(|_| drop(info_span!("stalled", gpu.stream = id).entered()));

        let summary = telemetry.shutdown(ms(4000)).summary;
        let (unread, stalled) =
            (summary.timer("unread").unwrap(), summary.timer("stalled").unwrap());
        assert_eq!(unread.gpu.unwrap().count + unread.untimed, 1_000_000);
        assert_eq!((stalled.host.unwrap().count, stalled.untimed), (CAP + 1000, CAP + 1000));
        // Two for each entry, and the anchors.
        let peak = sim::get("events_peak") as u64;
        assert!((2 * CAP..2 * CAP + 100).contains(&peak), "{peak}");
        assert_eq!(sim::get("cuEventCreate"), sim::get("cuEventDestroy"));
        assert_eq!(sim::get("streams_live"), 1);
    });
}

#[test]
fn at_the_cap_the_oldest_entries_are_kept_and_timing_resumes() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (tracing_gpu::builder().max_pending(10).init().unwrap(), Gpu::new());
        gpu.hold();
        (0..15).for_each(|_| gpu.timed("burst", ms(1)));
        sim::release();
        assert!(telemetry.flush(AMPLE));
        gpu.timed("after", ms(1));
    });
    let burst = outcome.named("burst");
    assert!(burst[..10].iter().all(|span| span.has("gpu.duration")));
    assert!(burst[10..].iter().map(|span| span.untimed()).eq(["overflow"; 5]));
    assert!(outcome.span("after").has("gpu.duration"));
    assert_eq!(outcome.value("tracing_gpu.untimed", &[("error.type", "overflow")]), Some(5.0));
    outcome.assert_one_warning("Builder::max_pending");
}

#[test]
fn a_stalled_stream_times_out_and_holds_up_no_other() {
    let outcome = Program::new().run(|| {
        let telemetry = tracing_gpu::builder().pending_timeout(ms(1500)).init().unwrap();
        let (stalled, healthy) = (Gpu::new(), Gpu::new());
        stalled.hold();
        stalled.timed("stalled", ms(1));
        healthy.timed("healthy", ms(1));
        eventually("the healthy span", || telemetry.summary().timer("healthy")?.gpu);
        assert!(telemetry.flush(AMPLE));
    });
    assert_eq!(outcome.span("stalled").untimed(), "timeout");
    assert!(outcome.span("healthy").has("gpu.duration"));
    assert_eq!(outcome.value("tracing_gpu.pending", &[]), Some(0.0));
    outcome.assert_one_warning("Builder::pending_timeout");
}

#[test]
fn a_driver_that_is_shutting_down_is_left_alone_without_a_warning() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        gpu.timed("pending", ms(1));
        sim::set("sticky", 4);
        drop(gpu.span("later").entered());
        assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
    });
    assert_eq!(["pending", "later"].map(|name| outcome.span(name).untimed()), ["device_error"; 2]);
    assert!(outcome.warnings().is_empty());
}
