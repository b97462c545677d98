//! A receiver that is away, slow or choosy costs only spans, and each of them is counted.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::support::*;

fn spans(count: usize) {
    (0..count).for_each(|_| drop(info_span!("work").entered()));
}

/// At 1,000 a second.
fn spans_for(seconds: u64) {
    let began = Instant::now();
    for tick in 1..=seconds * 100 {
        spans(10);
        sleep(ms(tick * 10).saturating_sub(began.elapsed()));
    }
}

fn print_lost(telemetry: tracing_gpu::Telemetry) {
    println!("lost {}.", telemetry.shutdown(AMPLE).spans_lost);
}

fn lost(outcome: &Outcome) -> usize {
    outcome.stdout.split("lost ").nth(1).unwrap().split('.').next().unwrap().parse().unwrap()
}

fn on_both(test: impl Fn(&'static str) + Sync) {
    side_by_side(&PROTOCOLS, test);
}

#[test]
#[ignore = "waits in real time; .ci/run runs it"]
fn thirty_seconds_with_no_receiver_from_the_start_lose_nothing() {
    on_both(|protocol| {
        let program = Program::new()
            .protocol(protocol)
            .receiver(Receiver::opening_in(Duration::from_secs(30)));
        let outcome = program.run(|| {
            let telemetry = init();
            spans_for(31);
            print_lost(telemetry);
        });
        assert_eq!((outcome.spans.len(), lost(&outcome)), (31_000, 0));
        assert_eq!(
            outcome.warnings().iter().filter(|w| w.contains("cannot send traces")).count(),
            1
        );
    });
}

#[test]
fn a_burst_at_a_slow_receiver_that_rejects_a_batch_adds_up() {
    on_both(|protocol| {
        let policy =
            |request: &Seen| if request.is("traces", 0) { Answer::Reject } else { Answer::Slowly };
        let program = Program::new().protocol(protocol).receiver(Receiver::judging(policy));
        let outcome = program.env("OTEL_BSP_MAX_QUEUE_SIZE", "5000").run(|| {
            let telemetry = init();
            spans(50_000);
            print_lost(telemetry);
        });
        assert!(outcome.spans.len() + lost(&outcome) == 50_000 && lost(&outcome) >= 512);
        assert!(outcome.warnings().iter().any(|warning| warning.contains("rejected traces")));
    });
}

#[test]
fn a_retry_hint_is_waited_out_also_at_shutdown() {
    on_both(|protocol| {
        for answer in [
            Answer::ComeBack { status: 429, seconds: 2 },
            Answer::ComeBack { status: 503, seconds: 2 },
        ] {
            let first = Mutex::new(None);
            let policy = move |request: &Seen| match request.signal {
                "traces"
                    if first.lock().unwrap().get_or_insert_with(Instant::now).elapsed()
                        < ms(2000) =>
                {
                    answer
                }
                _ => Answer::Accept,
            };
            let outcome =
                Program::new().protocol(protocol).receiver(Receiver::judging(policy)).run(|| {
                    let telemetry = init();
                    spans(3);
                    print_lost(telemetry);
                });
            let attempts =
                outcome.requests.iter().filter(|(path, _)| path.contains("trace")).count();
            assert_eq!((outcome.spans.len(), lost(&outcome), attempts), (3, 0, 2));
        }
    });
}

#[test]
fn a_hint_beyond_the_deadline_does_not_delay_shutdown() {
    on_both(|protocol| {
        let receiver = Receiver::answering(|_, _| Answer::ComeBack { status: 503, seconds: 3600 });
        Program::new().protocol(protocol).receiver(receiver).run(|| {
            let (telemetry, began) = (init(), Instant::now());
            spans(3);
            assert!(telemetry.shutdown(AMPLE).spans_lost == 3 && began.elapsed() < AMPLE / 3);
        });
    });
}

#[test]
fn a_partial_success_is_counted_and_not_sent_again() {
    on_both(|protocol| {
        let receiver = Receiver::answering(|signal, _| {
            if signal == "traces" { Answer::AllBut(2) } else { Answer::Accept }
        });
        let program = Program::new().protocol(protocol).receiver(receiver);
        let outcome =
            program.env("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer hunter2").run(|| {
                let telemetry = init();
                spans(10);
                print_lost(telemetry);
            });
        assert_eq!((outcome.spans.len(), lost(&outcome)), (8, 2));
        outcome.assert_one_warning("2 of a batch: \"too old, for …\"");
    });
}

#[test]
fn a_batch_above_the_size_limit_is_split_and_only_a_giant_is_lost() {
    on_both(|protocol| {
        for limit in [4 << 20, 100_000] {
            let policy = move |request: &Seen| {
                if request.bytes > limit { Answer::TooLarge } else { Answer::Accept }
            };
            let outcome =
                Program::new().protocol(protocol).receiver(Receiver::judging(policy)).run(|| {
                    let telemetry = init();
                    for n in 0..513 {
                        drop(info_span!(
                            "work",
                            text = "x".repeat(if n == 100 { 5_000_000 } else { 20_000 })
                        ));
                    }
                    print_lost(telemetry);
                });
            assert_eq!((outcome.spans.len(), lost(&outcome)), (512, 1));
            outcome.assert_one_warning("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT");
        }
    });
}

#[test]
fn requests_grow_again_once_a_size_limit_is_gone() {
    let policy = |request: &Seen| match (request.signal, request.earlier) {
        ("traces", ..8) => Answer::TooLarge,
        _ => Answer::Accept,
    };
    let outcome = Program::new().receiver(Receiver::judging(policy)).run(|| {
        let _telemetry = init();
        spans(10_000);
    });
    assert!(outcome.spans.len() > 9990 && outcome.requests.len() < 500);
}

#[test]
fn the_acknowledged_part_of_a_split_batch_is_not_counted_as_lost() {
    let policy = |request: &Seen| match (request.signal, request.earlier) {
        ("traces", 0) => Answer::TooLarge,
        ("traces", 2..) => Answer::Never,
        _ => Answer::Accept,
    };
    let outcome = Program::new().receiver(Receiver::judging(policy)).run(|| {
        let telemetry = init();
        spans(100);
        println!("lost {}.", telemetry.shutdown(ms(4000)).spans_lost);
    });
    assert!(!outcome.spans.is_empty() && lost(&outcome) > 0);
    assert_eq!(outcome.spans.len() + lost(&outcome), 100);
}

#[test]
fn a_silent_receiver_is_given_up_on_and_tried_again() {
    on_both(|protocol| {
        let policy =
            |request: &Seen| if request.is("traces", 0) { Answer::Never } else { Answer::Accept };
        let program = Program::new().protocol(protocol).receiver(Receiver::judging(policy));
        let outcome = program.env("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "1000").run(|| {
            let telemetry = init();
            spans(3);
            assert!(telemetry.flush(AMPLE));
        });
        assert_eq!(outcome.spans.len(), 3);
    });
}

#[test]
fn spans_are_given_up_after_the_export_timeout() {
    let program = Program::new().receiver(Receiver::answering(|s, _| {
        if s == "traces" { Answer::Busy } else { Answer::Accept }
    }));
    let outcome = program.env("OTEL_BSP_EXPORT_TIMEOUT", "300").run(|| {
        let (telemetry, began) = (init(), Instant::now());
        spans(3);
        assert!(!telemetry.flush(AMPLE) && began.elapsed() < AMPLE / 3);
    });
    assert_eq!(
        outcome.value("tracing_gpu.spans_lost", &[("error.type", "unreachable")]),
        Some(3.0)
    );
}

#[test]
fn a_long_outage_holds_at_most_128_mebibytes_whatever_the_spans_size() {
    let body = |case: &str| {
        let (size, count): (usize, usize) =
            if case == "small" { (10, 200_000) } else { (20_000, 20_000) };
        let (before, telemetry, text) = (status("VmHWM"), init(), "x".repeat(size));
        for n in 0..count {
            let _work = info_span!("work", text).entered();
            if n % 20 == 0 {
                tracing::info!(text);
                sleep(ms(u64::from(size > 10)));
            }
        }
        let report = telemetry.shutdown(ms(1000));
        assert_eq!((report.spans_lost, report.logs_lost), (count as u64, count as u64 / 20));
        println!("{} KiB", status("VmHWM") - before);
        assert!(status("VmHWM") - before < 128 << 10);
    };
    for case in ["small", "large"] {
        let program = Program::new().receiver(Receiver::answering(|_, _| Answer::Never));
        program.env("RUST_LOG", "warn").run_case(case, body);
    }
}

#[test]
#[ignore = "kills and restarts the real Collector; .ci/run runs it"]
fn every_span_after_the_real_collector_is_killed_arrives_once_it_is_back() {
    let body = || {
        let (telemetry, ready) = (init(), std::env::var("READY").unwrap());
        drop(info_span!("before"));
        assert!(telemetry.flush(AMPLE));
        std::fs::write(&ready, "").unwrap();
        eventually("the kill", || (!std::fs::exists(&ready).unwrap()).then_some(()));
        info_span!("during").in_scope(|| spans_for(5));
        assert!(telemetry.flush(AMPLE));
        print_lost(telemetry);
    };
    if is_the_program() {
        Program::new().run(body);
    }
    let backends = Backends::start();
    for (protocol, port) in PROTOCOLS.into_iter().zip(["OTLP_HTTP_PORT", "OTLP_GRPC_PORT"]) {
        let ready = scratch().join("ready");
        let program = Program::new()
            .protocol(protocol)
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url(port));
        let outcome = std::thread::scope(|threads| {
            threads.spawn(|| {
                eventually("the first span", || ready.exists().then_some(()));
                backends.kill_collector();
                std::fs::remove_file(&ready).unwrap();
                sleep(ms(3000));
                assert!(backends.script("restart"));
            });
            program.env("OTEL_SERVICE_NAME", port).env("READY", &ready).run(body)
        });
        assert!(lost(&outcome) == 0 && outcome.stderr.contains("cannot send traces"));
        eventually("all 5,001 spans", || {
            let found = backends.get(
                "JAEGER_PORT",
                "/api/traces",
                &[("service", port), ("operation", "during")],
            )?;
            (found["data"][0]["spans"].as_array()?.len() == 5001).then_some(())
        });
    }
}

#[test]
fn at_any_log_level_exporting_makes_nothing_more_to_export() {
    on_both(|protocol| {
        let policy =
            |request: &Seen| if request.is("traces", 0) { Answer::Busy } else { Answer::Accept };
        let program = Program::new().protocol(protocol).receiver(Receiver::judging(policy));
        let program =
            program.env("TRACING_GPU_FILTER", "trace").env("OTEL_METRIC_EXPORT_INTERVAL", "50");
        let outcome = program.env("RUST_LOG", "trace").run(|| {
            let telemetry = tracing_gpu::builder().adopt("h2").adopt("hyper_util").init().unwrap();
            drop(tracing::trace_span!(target: "h2", "work").entered());
            drop(tracing::trace_span!(target: "hyper_util", "work").entered());
            tracing::trace!("hello");
            (0..5).for_each(|_| assert!(telemetry.flush(AMPLE)));
            assert_eq!(telemetry.shutdown(AMPLE).summary.timers.len(), 1);
        });
        outcome.assert_one_warning("cannot send traces");
        assert_eq!((outcome.spans.len(), outcome.logs.len()), (2, 1));
    });
}
