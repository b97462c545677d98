//! What the driver sees us do, and not do.

use cudarc::driver::{result, sys};
use example_support::open_device;

use crate::set_up::released::Synchronous;
use crate::support::*;

#[test]
fn a_thousand_spans_over_queued_work_never_synchronise() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        for n in 1..=1000 {
            let _step = telemetry.step(n);
            gpu.timed("work", ms(1));
        }
        assert_eq!(telemetry.summary().pending(), 1000, "the loop ended before any work began");
        sim::release();
        assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
        assert_eq!(sim::get("synchronisations"), 0);
    });
    assert_eq!(outcome.named("work [gpu]").len(), 1000);
    outcome
        .named("work")
        .iter()
        .for_each(|span| assert_true_duration(span.double("gpu.duration"), ms(1)));
}

#[test]
fn gauges_alone_neither_initialise_cuda_nor_create_a_context() {
    let outcome = Program::new().sim("devices=4").run(|| {
        let telemetry = init();
        drop(telemetry.step(150));
        telemetry.shutdown(AMPLE);
        assert_eq!((sim::get("cuInit"), sim::get("contexts_created")), (0, 0));
    });
    assert!((0..4).all(|card| outcome.temperature(&sim::uuid(card)).is_some()));
}

#[test]
fn a_program_on_device_3_gets_no_other_context_and_keeps_its_own() {
    let outcome = Program::new().sim("devices=4").run(|| {
        let telemetry = tracing_gpu::builder().reclaim_every(1).init().unwrap();
        let gpu = Gpu::on_device(3);
        let (inits, current) = (sim::get("cuInit"), result::ctx::get_current().unwrap());
        let use_telemetry = || {
            let _step = telemetry.step(150);
            drop(gpu.span("work").entered());
        };
        use_telemetry();
        let on_a_thread_with_none =
            || (use_telemetry(), result::ctx::get_current().unwrap().is_none());
        assert!(std::thread::scope(|threads| threads
            .spawn(on_a_thread_with_none)
            .join()
            .unwrap()
            .1));
        telemetry.shutdown(AMPLE);

        assert_eq!(result::ctx::get_current().unwrap(), current);
        assert_eq!((sim::get("cuInit"), sim::get("cuDevicePrimaryCtxRetain")), (inits, 1));
        // A trim after each step, and one at shutdown.
        assert_eq!((sim::get("contexts_created"), sim::get("cuMemPoolTrimTo")), (1, 3));
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the pointer is to a live local.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().unwrap();
        assert_eq!(mode, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
    });
    assert!(outcome.named("work").iter().map(|span| span.int("gpu.device")).eq([3, 3]));
    assert_eq!(outcome.points("gpu.memory.pool.reserved").len(), 1);
}

#[test]
fn a_span_on_another_device_leaves_the_current_context_current() {
    let outcome = Program::new().sim("devices=2").run(|| {
        let _telemetry = init();
        let (first, second) =
            (Gpu::on(open_device(0).unwrap().default_stream()), Gpu::on_device(1));
        let current = || result::ctx::get_current().unwrap().unwrap();
        first.span("work").in_scope(|| assert_eq!(current(), second.cuda.context().cu_ctx()));
        assert_eq!(current(), second.cuda.context().cu_ctx());
    });
    assert!(outcome.span("work").has("gpu.duration"));
    assert_eq!(outcome.span("work").int("gpu.device"), 0);
}

#[test]
fn a_context_dropped_with_work_pending_outlives_our_events_and_is_then_released() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        gpu.timed("work", ms(5));
        drop(gpu);
        sleep(ms(50));
        assert_eq!(sim::get("cuDevicePrimaryCtxRelease"), 0);
        sim::release();
        eventually("the release", || (sim::get("cuDevicePrimaryCtxRelease") == 1).then_some(()));
        assert_eq!((sim::get("events_orphaned"), sim::get("calls_in_dead_context")), (0, 0));
    });
    assert_true_duration(outcome.span("work").double("gpu.duration"), ms(5));
}

#[test]
fn before_telemetry_starts_a_stream_makes_no_driver_call_and_starts_no_thread() {
    let outcome = Program::new().run(|| {
        let context = cudarc::driver::CudaContext::new(0).unwrap();
        let [first, second] = [(); 2].map(|()| context.new_stream().unwrap());
        let before = (sim::get("thread_calls"), status("Threads"));
        // SAFETY: the stream outlives the telemetry below.
        let raw = unsafe { Stream::from_raw(second.cu_stream().cast()) };
        let streams = [Stream::new(&first), raw, Stream::from_clock(Synchronous, 1, "NPU")];
        let work = || {
            streams.iter().for_each(|own| drop(info_span!("work", gpu.stream = own.id()).entered()))
        };
        work();
        drop(Stream::new(&context.default_stream()));
        assert_eq!((sim::get("thread_calls"), status("Threads")), before);

        let telemetry = init();
        assert!(
            telemetry.memory(0).total.is_some(),
            "the earlier streams' device is known at once"
        );
        work();
        drop((streams, telemetry));
    });
    assert_eq!(outcome.named("work [gpu]").len(), 3);
}
