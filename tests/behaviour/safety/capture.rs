//! Graph capture survives telemetry.

use cudarc::driver::{result, sys};
use example_support::open_device;

use crate::support::*;

#[test]
fn a_global_capture_survives_the_poller_and_the_samplers() {
    let outcome = Program::new().env("OTEL_METRIC_EXPORT_INTERVAL", "50").run(|| {
        let (telemetry, gpu, other) = (init(), Gpu::new(), Gpu::new());
        gpu.hold();
        gpu.timed("old", ms(10));
        gpu.begin_capture();
        let pool_reads = sim::get("cuMemPoolGetAttribute");
        gpu.launch(ms(1));
        // These create events on the capturing thread itself.
        (0..3).for_each(|_| other.timed("beside", ms(1)));
        sleep(ms(200));
        sim::release();
        assert!(telemetry.flush(AMPLE));
        eventually("a sample", || (sim::get("cuMemPoolGetAttribute") > pool_reads).then_some(()));
        gpu.end_capture().unwrap();
    });
    assert_true_duration(outcome.span("old").double("gpu.duration"), ms(10));
    assert_eq!(outcome.named("beside [gpu]").len(), 3);
}

#[test]
fn spans_on_a_capturing_stream_leave_the_graph_alone_and_a_replay_is_timed() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let into = gpu.span("into").entered();
        gpu.begin_capture();
        drop(into);
        gpu.timed("inside", ms(5));
        let out_of = gpu.span("out of").entered();
        assert_eq!(telemetry.reclaim(), None);
        drop(telemetry.step(150));
        let graph = gpu.end_capture().unwrap();
        drop(out_of);
        assert_eq!((sim::get("events_captured"), sim::get("cuMemPoolTrimTo")), (0, 0));

        gpu.hold();
        gpu.span("replay").in_scope(|| graph.launch().unwrap());
        sim::release();
    });
    for name in ["into", "inside", "out of"] {
        assert_eq!(outcome.span(name).untimed(), "capturing");
    }
    assert_true_duration(outcome.span("replay").double("gpu.duration"), ms(5));
    assert_eq!(outcome.span("garbage_collection").text("reclaim.reason"), "shutdown");
    assert_eq!(outcome.warnings(), [""; 0]);
}

#[test]
fn the_legacy_stream_is_left_alone_while_a_blocking_stream_captures() {
    let outcome = Program::new().run(|| {
        let (_telemetry, context) = (init(), open_device(0).unwrap());
        let (legacy, blocking) =
            (Gpu::on(context.default_stream()), Gpu::on(context.per_thread_stream()));
        blocking.begin_capture();
        legacy.span("legacy").in_scope(|| blocking.launch(ms(1)));
        blocking.end_capture().unwrap();
    });
    assert_eq!(outcome.span("legacy").untimed(), "capturing");
}

#[test]
fn wrapping_and_dropping_streams_during_a_capture_is_harmless() {
    let outcome = Program::new().run(|| {
        let (telemetry, context) = (init(), open_device(0).unwrap());
        let (cuda, doomed) =
            (context.new_stream().unwrap(), Stream::new(&context.new_stream().unwrap()));
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        cuda.begin_capture(mode).unwrap();
        let wrapped = Stream::new(&cuda);
        drop(doomed);
        eventually("its release", || (sim::get("streams_live") == 1).then_some(()));
        // SAFETY: the stream is alive.
        unsafe { result::stream::end_capture(cuda.cu_stream()) }.unwrap();
        drop(info_span!("after", gpu.stream = wrapped.id()).entered());
        drop(telemetry);
    });
    assert!(outcome.span("after").has("gpu.duration"));
}

fn current_pool_attribute(gpu: &Gpu) -> u64 {
    let (mut pool, mut bytes) = (std::ptr::null_mut(), 0_u64);
    let reserved = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
    // SAFETY: the pointers are to live locals, and the attribute is 64 bits wide.
    unsafe {
        _ = sys::cuDeviceGetMemPool(&mut pool, gpu.cuda.context().cu_device());
        _ = sys::cuMemPoolGetAttribute(pool, reserved, (&raw mut bytes).cast());
    }
    bytes
}

#[test]
fn an_allocators_callback_may_call_cuda_during_a_global_capture() {
    Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let (own, (called, calls)) = (gpu.clone(), std::sync::mpsc::channel());
        gpu.begin_capture();
        telemetry.add_allocator("mine", 0, move |memory| {
            memory.reserved = Some(current_pool_attribute(&own));
            _ = called.send(());
        });
        calls.recv_timeout(AMPLE).expect("a sampler should call it");
        telemetry.memory(0);
        gpu.launch(ms(1));
        gpu.end_capture().unwrap();
    });
}

#[test]
fn a_timed_reclaims_hook_breaks_no_capture_on_a_per_thread_or_an_unwrapped_stream() {
    for case in ["per-thread", "unwrapped"] {
        Program::new().run_case(case, |case| {
            let telemetry = tracing_gpu::builder().reclaim_interval(ms(20)).init().unwrap();
            let context = open_device(0).unwrap();
            let wrapped = Gpu::on(context.per_thread_stream());
            wrapped.timed("before", ms(1));
            let stream = if case == "unwrapped" {
                context.new_stream().unwrap()
            } else {
                wrapped.cuda.clone()
            };
            let (own, (called, calls)) = (context.clone(), std::sync::mpsc::channel());
            stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
            telemetry.on_reclaim("free", move || {
                own.bind_to_thread().unwrap();
                // SAFETY: the memory is freed once, and never used.
                let freed =
                    unsafe { result::malloc_sync(1 << 20).and_then(|at| result::free_sync(at)) };
                _ = called.send(freed);
                None
            });
            sleep(ms(300));
            stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap();
            calls.recv_timeout(AMPLE).expect("the hook should run").unwrap();
        });
    }
}
