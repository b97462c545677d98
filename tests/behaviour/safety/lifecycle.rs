//! Starting and stopping, in any runtime.

use std::time::Instant;

use tokio::runtime::Builder;

use crate::support::*;

#[test]
fn a_short_program_delivers_everything_however_it_ends() {
    fn main(ending: &str) -> Result<(), String> {
        let (_telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        [10, 15, 25].into_iter().for_each(|length| gpu.timed("work", ms(length)));
        sim::set("temperature.0", 71);
        sim::release();
        match ending {
            "return" => Ok(()),
            "error" => Err("on purpose".into()),
            _ => panic!("on purpose"),
        }
    }
    for ending in ["return", "error", "panic"] {
        let outcome = Program::new().may_fail().run_case(ending, |ending| main(ending).unwrap());
        assert_eq!(outcome.status.success(), ending == "return");
        assert_eq!(outcome.named("work").len(), 3, "{ending}");
        for (span, length) in outcome.named("work").into_iter().zip([10, 15, 25]) {
            assert_true_duration(span.double("gpu.duration"), ms(length));
        }
        assert_eq!(outcome.temperature(&sim::uuid(0)), Some(71.0));
    }
}

#[test]
fn flush_and_shutdown_return_in_any_runtime_on_either_protocol() {
    let work = || {
        let (began, telemetry, gpu) = (Instant::now(), init(), Gpu::new());
        gpu.timed("flushed", ms(1));
        assert!(telemetry.flush(AMPLE));
        gpu.timed("last", ms(1));
        assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
        assert!(began.elapsed() < ms(2000), "{:?}", began.elapsed());
    };
    for protocol in PROTOCOLS {
        for workers in ["none", "0", "1", "4"] {
            let outcome = Program::new().protocol(protocol).run_case(workers, |workers| {
                let runtime = match workers.parse() {
                    Err(_) => return work(),
                    Ok(0) => Builder::new_current_thread().enable_all().build(),
                    Ok(count) => {
                        Builder::new_multi_thread().worker_threads(count).enable_all().build()
                    }
                };
                let runtime = runtime.unwrap();
                runtime.block_on(runtime.spawn(async move { work() })).unwrap();
            });
            assert!(["flushed", "last"].iter().all(|name| outcome.span(name).has("gpu.duration")));
            assert!(outcome.histogram("last", "gpu").is_some());
        }
    }
}

#[test]
fn flush_delivers_without_a_shutdown_even_under_an_open_span() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let _root = info_span!("root").entered();
        gpu.timed("work", ms(30));
        assert!(telemetry.handle().flush(AMPLE));
        end_abruptly();
    });
    assert!(outcome.span("work").has("gpu.duration") && outcome.named("root").is_empty());
}

#[test]
fn shutdown_gives_up_on_the_device_in_time_to_export() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        gpu.timed("stuck", ms(1));
        assert_eq!(telemetry.shutdown(ms(2000)).spans_lost, 0);
    });
    assert_eq!(outcome.span("stuck").untimed(), "timeout");
}

#[test]
fn shutdown_keeps_its_deadline_with_a_silent_receiver_and_a_stuck_device() {
    for protocol in PROTOCOLS {
        let silent = Receiver::answering(|_, _| Answer::Never);
        Program::new().receiver(silent).protocol(protocol).run(|| {
            let (telemetry, gpu) = (init(), Gpu::new());
            drop(info_span!("host").entered());
            gpu.hold();
            gpu.timed("stuck", ms(1));
            let began = Instant::now();
            assert_eq!(telemetry.shutdown(ms(500)).spans_lost, 2);
            assert!(began.elapsed() < ms(1000), "{:?}", began.elapsed());
        });
    }
}

#[test]
fn a_second_init_fails_and_a_handle_is_harmless_after_shutdown() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        assert!(matches!(tracing_gpu::init(), Err(tracing_gpu::Error::SubscriberAlreadySet)));
        gpu.timed("before", ms(1));
        let handle = telemetry.handle();
        drop(telemetry);
        let _step = handle.step(150);
        gpu.timed("after", ms(1));
        handle.flush(ms(100));
        assert_eq!(sim::get("events_live"), 0);
    });
    assert!(outcome.span("before").has("gpu.duration") && outcome.named("after").is_empty());
}
