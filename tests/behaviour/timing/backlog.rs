//! Work that waits long for the device keeps its time, and waiting costs little.

use std::collections::HashSet;
use std::process::Command;
use std::time::Duration;

use example_support::open_device;

use crate::support::*;

#[test]
fn large_spans_wait_in_bounded_memory_and_each_arrives_or_is_counted_with_its_child() {
    for bulk in ["field", "events"] {
        let outcome = Program::new().env("RUST_LOG", "warn").env("OTEL_LOGS_EXPORTER", "none");
        let outcome = outcome.run_case(bulk, |bulk| {
            let (telemetry, gpu) = (init(), Gpu::new());
            let (prompt, events) = if bulk == "field" { (20_000, 0) } else { (0, 100) };
            let prompt = "x".repeat(prompt);
            gpu.hold();
            for _ in 0..if bulk == "field" { 20_000 } else { 5000 } {
                let _span = info_span!("work", gpu.stream = gpu.id(), prompt).entered();
                (0..events).for_each(|n| tracing::info!(n));
            }
            // The device is still busy when the spans that could not wait have been sent.
            assert!(!telemetry.flush(ms(5000)));
            sim::release();
            let report = telemetry.shutdown(AMPLE);
            let work = report.summary.timer("work").unwrap();
            assert_eq!(work.gpu.unwrap().count, work.host.unwrap().count);
            assert!(status("VmHWM") < 200 << 10, "{} KiB", status("VmHWM"));
            println!("counts {:?}", [work.host.unwrap().count, report.spans_lost]);
        });
        let counts = outcome.stdout.split("counts ").nth(1).unwrap().lines().next().unwrap();
        let [made, lost]: [usize; 2] = serde_json::from_str(counts).unwrap();
        let (timed, untimed): (Vec<_>, Vec<_>) =
            outcome.named("work").into_iter().partition(|span| span.has("gpu.duration"));
        assert!(timed.len() > 100 && untimed.iter().all(|span| span.untimed() == "overflow"));
        let children = outcome.named("work [gpu]");
        assert_eq!(
            HashSet::<_>::from_iter(children.iter().map(|child| &child.parent_span_id)),
            HashSet::from_iter(timed.iter().map(|span| &span.span_id))
        );
        // Each span that had its GPU time is two.
        let overflowed = outcome.value("tracing_gpu.untimed", &[("error.type", "overflow")]);
        assert_eq!(outcome.spans.len() + lost, 2 * made - overflowed.unwrap() as usize);
        assert!(outcome.warnings().iter().any(|warning| warning.contains("24 MiB")));
    }
}

#[test]
fn no_queue_batch_or_request_parts_a_span_from_its_child() {
    // Odd sizes, and a receiver that refuses some requests and has others split.
    let policy = |request: &Seen| match request.signal {
        "traces" if request.bytes > 2500 => Answer::TooLarge,
        "traces" if request.earlier.is_multiple_of(3) => Answer::Reject,
        _ => Answer::Accept,
    };
    let program = Program::new().receiver(Receiver::judging(policy));
    let program =
        program.env("OTEL_BSP_MAX_QUEUE_SIZE", "301").env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "31");
    let outcome = program.run(|| {
        let (telemetry, gpu, mut random) = (init(), Gpu::new(), fastrand::Rng::with_seed(3));
        gpu.hold();
        for _ in 0..1000 {
            let prompt = "x".repeat(if random.u8(..20) == 0 { 3000 } else { random.usize(..500) });
            drop(info_span!("work", gpu.stream = gpu.id(), prompt).entered());
        }
        sim::release();
        println!("lost {}.", telemetry.shutdown(AMPLE).spans_lost);
    });
    let work = outcome.named("work");
    work.iter().for_each(|span| _ = outcome.device_child(span));
    assert!(work.len() > 20 && outcome.spans.len() == 2 * work.len());
    assert!(outcome.stdout.contains(&format!("lost {}.", 2000 - outcome.spans.len())));
}

#[test]
fn streams_that_are_not_in_use_cost_no_driver_calls() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu, context) = (init(), Gpu::new(), open_device(0).unwrap());
        let _idle = Vec::from_iter((0..1000).map(|_| Stream::new(&context.new_stream().unwrap())));
        let others = || sim::get("cuda_calls") - sim::get("thread_calls");
        let (before, began) = (others(), std::time::Instant::now());
        for _ in 0..100 {
            gpu.timed("work", ms(10));
            sleep(ms(10));
        }
        let rate = (others() - before) as f64 / began.elapsed().as_secs_f64();
        assert!(rate < 10_000.0, "{rate} calls a second");
        assert_eq!(
            telemetry.shutdown(AMPLE).summary.timer("work").unwrap().gpu.unwrap().count,
            100
        );
    });
}

#[test]
fn work_that_finishes_while_the_process_is_stopped_keeps_its_duration() {
    let outcome = Program::new().run(|| {
        let telemetry = tracing_gpu::builder().pending_timeout(ms(4000)).init().unwrap();
        let (gpu, request) = (Gpu::new(), info_span!("request"));
        gpu.hold();
        (0..2000).for_each(|_| gpu.timed("work", ms(1)));
        let batch = gpu.span("batch");
        tracing_gpu::share_batch(&batch, [(&request, 1)]);
        batch.in_scope(|| gpu.launch(ms(1)));
        drop((batch, request));
        sim::release();
        let stop = "kill -STOP $PPID; sleep 6; kill -CONT $PPID";
        assert!(Command::new("sh").args(["-c", stop]).status().unwrap().success());
        telemetry.shutdown(AMPLE);
    });
    assert_eq!(outcome.named("work").len(), 2000);
    for span in outcome.named("work") {
        assert_true_duration(span.double("gpu.duration"), ms(1));
    }
    assert_true_duration(outcome.span("request").double("gpu.duration.estimated_share"), ms(1));
}

#[test]
#[ignore = "takes 80 s; .ci/run runs it"]
fn a_span_is_placed_however_long_after_its_start_it_ends() {
    let outcome = Program::new().run(|| {
        let builder = tracing_gpu::builder().pending_timeout(Duration::from_secs(120));
        let (telemetry, open, running) = (builder.init().unwrap(), Gpu::new(), Gpu::new());
        [&open, &running].into_iter().for_each(|gpu| gpu.launch(ms(5000)));
        running.timed("running", ms(70_000));
        open.span("open").in_scope(|| sleep(ms(75_000)));
        telemetry.shutdown(AMPLE);
    });
    for span in ["open", "running"].map(|name| outcome.span(name)) {
        assert_near(span.double("gpu.queue_delay"), 5.0, 0.5);
        assert_near(outcome.device_child(span).seconds(), span.double("gpu.duration"), 0.003);
    }
}

#[test]
fn the_histogram_has_a_spans_host_time_while_its_stream_is_stalled() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        gpu.span("work").in_scope(|| gpu.launch(ms(1)));
        assert!(!telemetry.flush(ms(4000)));
        end_abruptly();
    });
    assert_eq!(outcome.histogram("work", "host").map(|point| point.count), Some(1));
    assert!(outcome.histogram("work", "gpu").is_none());
}
