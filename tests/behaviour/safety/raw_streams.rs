//! The safety contract of `Stream::from_raw`. The simulator aborts if we use a stream or an event
//! that is gone, and counts our calls in a context that is.

use std::ffi::c_void;

use std::time::{Duration, Instant};

use example_support::open_device;
use tracing_gpu::tracing_subscriber::prelude::*;
use tracing_gpu::tracing_subscriber::registry;

use crate::support::*;

type Cuda = std::sync::Arc<cudarc::driver::CudaStream>;

/// Dropping the first of the two destroys the stream and its context.
fn raw_stream(device: usize) -> (Cuda, Stream) {
    let cuda = open_device(device).unwrap().new_stream().unwrap();
    // SAFETY: each test keeps the contract, and that is what it is about.
    let stream = unsafe { Stream::from_raw(cuda.cu_stream().cast()) };
    (cuda, stream)
}

fn time(stream: &Stream, count: usize) {
    (0..count).for_each(|_| drop(info_span!("raw", gpu.stream = stream.id()).entered()));
}

fn destroy(cuda: Cuda) {
    let before = sim::get("cuDevicePrimaryCtxRelease");
    drop(cuda);
    assert_eq!(sim::get("cuDevicePrimaryCtxRelease"), before + 1);
}

#[test]
fn a_context_may_be_destroyed_after_a_shutdown_with_no_time() {
    Program::new().run(|| {
        let mut random = fastrand::Rng::with_seed(5);
        for round in 0..40 {
            // The timer and the samplers use the stream and its context too.
            let builder = tracing_gpu::builder().reclaim_interval(ms(1)).hold_memory(true);
            let (telemetry, parts) = builder.build_parts().unwrap();
            let _subscriber = tracing::subscriber::set_default(registry().with(parts.layer()));
            let (cuda, stream) = raw_stream(0);
            time(&stream, random.usize(..2000));
            sleep(Duration::from_micros(random.u64(..6000)));
            drop(stream);
            assert!(telemetry.shutdown(Duration::ZERO).streams_released);
            destroy(cuda);
            sleep(ms(20));
            assert_eq!(sim::get("calls_in_dead_context"), 0, "round {round}");
        }
    });
}

#[test]
fn a_flush_waits_for_its_streams_whichever_telemetry_releases_them() {
    Program::new().run(|| {
        let _other = tracing_gpu::builder().build_parts().unwrap();
        let telemetry = init();
        for round in 0..50 {
            let (cuda, stream) = raw_stream(0);
            time(&stream, 200);
            drop(stream);
            assert!(telemetry.flush(AMPLE));
            assert_eq!(sim::get("events_live"), 0, "round {round}");
            destroy(cuda);
        }
        assert_eq!((sim::get("calls_in_dead_context"), sim::get("events_orphaned")), (0, 0));
    });
}

#[test]
fn a_sampler_that_hangs_in_one_context_holds_up_only_the_release_of_that_one() {
    Program::new().sim("devices=2").run(|| {
        let telemetry = init();
        let ((hung_cuda, hung), (cuda, healthy)) = (raw_stream(0), raw_stream(1));
        sim::block("cuMemPoolGetAttribute", 0, true);
        sim::await_a_blocked_call();
        [&hung, &healthy].into_iter().for_each(|stream| time(stream, 10));
        drop(healthy);
        assert!(telemetry.flush(AMPLE));
        assert_eq!(telemetry.timer("raw").unwrap().gpu.unwrap().count, 20);
        destroy(cuda);

        drop(hung);
        assert!(!telemetry.flush(ms(300)));
        sim::block("cuMemPoolGetAttribute", 0, false);
        assert!(telemetry.flush(AMPLE));
        destroy(hung_cuda);
        sleep(ms(1200));
        assert_eq!(sim::get("calls_in_dead_context"), 0);
    });
}

#[test]
fn a_flush_waits_for_a_reclaim_that_is_using_a_dropped_stream() {
    Program::new().run(|| {
        let builder = tracing_gpu::builder().reclaim_interval(ms(10));
        let (telemetry, (cuda, stream)) = (builder.init().unwrap(), raw_stream(0));
        sim::block("cuStreamIsCapturing", 0, true);
        sim::await_a_blocked_call();
        drop(stream);
        assert!(!telemetry.flush(ms(300)));
        sim::block("cuStreamIsCapturing", 0, false);
        assert!(telemetry.flush(AMPLE));
        destroy(cuda);
        sleep(ms(100));
        assert_eq!(sim::get("calls_in_dead_context"), 0);
    });
}

#[test]
fn shutdown_tells_of_a_call_that_the_driver_is_blocking_and_begins_no_other() {
    for is_blocked in ["false", "true"] {
        Program::new().without_export().run_case(is_blocked, |is_blocked| {
            let (telemetry, (_cuda, stream)) = (init(), raw_stream(0));
            let is_blocked = is_blocked == "true";
            sim::block("cuEventQuery", 0, is_blocked);
            time(&stream, 100);
            if is_blocked {
                sim::await_a_blocked_call();
            }
            drop(stream);
            let began = Instant::now();
            let report = telemetry.shutdown(ms(500));
            assert_eq!(report.streams_released, !is_blocked);
            assert!(began.elapsed() < ms(2500), "{:?}", began.elapsed());

            let event_calls = || {
                ["cuEventQuery", "cuEventRecord", "cuEventElapsedTime", "cuEventDestroy"]
                    .map(sim::get)
            };
            let before = event_calls();
            sim::block("cuEventQuery", 0, false);
            sleep(ms(300));
            assert_eq!(event_calls(), before);
        });
    }
}

#[test]
fn a_green_contexts_stream_is_unsupported_and_that_context_is_never_made_current() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let (mut green, mut raw) = (std::ptr::null_mut::<c_void>(), std::ptr::null_mut());
        type Create<A> = extern "C" fn(&mut *mut c_void, *mut c_void, A, i32) -> i32;
        // SAFETY: these are their signatures, and the stream is never destroyed.
        let stream = unsafe {
            let driver = libloading::Library::new("libcuda.so.1").unwrap();
            let create = driver.get::<Create<i32>>("cuGreenCtxCreate").unwrap();
            assert_eq!(create(&mut green, std::ptr::null_mut(), 0, 1), 0);
            let create = driver.get::<Create<u32>>("cuGreenCtxStreamCreate").unwrap();
            assert_eq!(create(&mut raw, green, 1, 0), 0);
            Stream::from_raw(raw)
        };
        (0..3).for_each(|_| drop(info_span!("green", gpu.stream = stream.id()).entered()));
        gpu.timed("plain", ms(1));
        telemetry.reclaim().unwrap();
        drop(telemetry);
        assert_eq!(sim::get("green_made_current"), 0);
    });
    let reasons = Vec::from_iter(outcome.named("green").iter().map(|span| span.untimed()));
    assert_eq!(reasons, ["unsupported"; 3]);
    assert!(outcome.span("plain").has("gpu.duration"));
    outcome.assert_one_warning("green context");
}
