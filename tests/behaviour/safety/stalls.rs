//! Streams that stop, errors that end a context, and spans that never close.

use std::sync::mpsc;
use std::time::Instant;

use tracing_gpu::{Handle, SpanProgress, Telemetry};

use crate::support::*;

fn quick() -> Program {
    Program::new().env("TRACING_GPU_STALL_AFTER", "0.5").env("OTEL_METRIC_EXPORT_INTERVAL", "100")
}

fn await_stall(telemetry: &Handle) -> tracing_gpu::StreamStatus {
    eventually("a stall", || {
        telemetry.status().streams.into_iter().find(|stream| stream.is_stalled)
    })
}

/// Waits until a stall is older than `seconds`, and has the metrics exported meanwhile.
fn export_stall_older_than(telemetry: &Handle, seconds: f64) {
    eventually("an older stall", || (await_stall(telemetry).quiet_for > seconds).then_some(()));
    assert!(telemetry.flush(AMPLE));
}

/// The timer's `gpu.stall.age` in each collection of metrics.
fn ages(outcome: &Outcome, timer: &str) -> Vec<Option<f64>> {
    outcome.history("gpu.stall.age", &[("hw.id", &sim::uuid(0)), ("timer.name", timer)])
}

#[track_caller]
fn assert_says(warning: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| warning.contains(part)), "{warning}");
}

/// Leaves a thread blocked for good in a synchronise inside `all_reduce`.
fn hang_in_all_reduce(telemetry: Handle, gpu: Gpu) {
    let (entered, is_inside) = mpsc::channel();
    std::thread::spawn(move || {
        let _step = telemetry.step(7);
        let _backward = info_span!("backward", layers = 3).entered();
        let _all_reduce = gpu.span("all_reduce").entered();
        gpu.hold();
        entered.send(()).unwrap();
        gpu.cuda.synchronize().unwrap();
    });
    is_inside.recv().unwrap();
}

#[test]
fn a_host_that_is_blocked_inside_a_span_gets_a_warning_a_gauge_and_its_spans() {
    let outcome = quick().env("RANK", "2").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        hang_in_all_reduce(telemetry.handle(), gpu);
        // The warning must come although nobody asks for the status.
        await_console("no progress on stream ");
        export_stall_older_than(&telemetry, 0.5);
        let status = await_stall(&telemetry);
        assert_eq!(status.progress, SpanProgress::Open);
        export_stall_older_than(&telemetry, status.quiet_for.max(2.0));
        let began = Instant::now();
        assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
        assert!(began.elapsed() < ms(10_000));
    });
    outcome.assert_one_warning("no progress on stream 1 of device 0");
    let place = format!("of device 0 ({}) of rank 2 for ", sim::uuid(0));
    let span = "the device has begun `all_reduce` (inside `step` > `backward`, step 7)";
    assert_says(outcome.warnings()[0], &[&place, span, "is idle is not known"]);
    let ages = Vec::from_iter(ages(&outcome, "all_reduce").into_iter().flatten());
    assert!(ages[0] >= 0.5 && ages.is_sorted() && ages[ages.len() - 1] > ages[0], "{ages:?}");

    let [step, backward, all_reduce] =
        ["step", "backward", "all_reduce"].map(|name| outcome.span(name));
    assert!([step, backward, all_reduce].iter().all(|span| span.flag("timer.unfinished")));
    assert_eq!(
        [&backward.parent_span_id, &all_reduce.parent_span_id],
        [&step.span_id, &backward.span_id]
    );
    assert_eq!((all_reduce.text("gpu.untimed"), all_reduce.int("step.number")), ("timeout", 7));
    assert!(backward.int("layers") == 3 && !backward.has("gpu.untimed"));
    assert!(all_reduce.end_time_unix_nano - all_reduce.start_time_unix_nano > 2_000_000_000);
}

#[test]
fn a_stall_says_whether_the_span_has_begun_outlasts_the_timeout_and_ends() {
    for (case, words) in
        [("before", "has not begun `second`"), ("inside", "has begun `second` and has not")]
    {
        let outcome = quick().run_case(case, |case| {
            let telemetry = tracing_gpu::builder().pending_timeout(ms(200)).init().unwrap();
            let gpu = Gpu::new();
            gpu.timed("first", ms(1));
            (case == "before").then(|| gpu.hold());
            gpu.span("second").in_scope(|| (case == "inside").then(|| gpu.hold()));
            (0..300).for_each(|_| gpu.timed("later", ms(0)));
            assert_eq!(await_stall(&telemetry).span, "second");
            export_stall_older_than(&telemetry, 1.0);
            sim::release();
            eventually("progress", || telemetry.status().streams.is_empty().then_some(()));
            sleep(ms(1000));
        });
        let mut warnings = outcome.warnings();
        warnings.retain(|warning| !warning.contains("(timeout)"));
        let [stalled, resumed] = warnings[..] else { panic!("{warnings:?}") };
        assert_says(stalled, &["no progress on", words]);
        assert_says(resumed, &["progress again on stream", "at `second`"]);
        let is_queued = |metric| format!("{metric:?}").contains("gpu.stall.queued");
        assert_eq!(outcome.collections.iter().any(is_queued), case == "before");
        let ages = ages(&outcome, "second");
        assert!(ages.iter().any(|age| *age > Some(1.0)) && ages.last() == Some(&None), "{ages:?}");
    }
}

#[test]
fn a_long_backlog_that_keeps_moving_is_no_stall_although_its_spans_time_out() {
    let outcome = quick().env("TRACING_GPU_STALL_AFTER", "1").run(|| {
        let telemetry = tracing_gpu::builder().pending_timeout(ms(200)).init().unwrap();
        let gpu = Gpu::new();
        (0..600).for_each(|_| gpu.timed("kernel", ms(6)));
        gpu.cuda.synchronize().unwrap();
        drop(telemetry);
    });
    outcome.assert_one_warning("(timeout)");
    assert!(ages(&outcome, "kernel").iter().all(Option::is_none));
}

#[test]
fn a_run_long_span_on_an_idle_server_raises_no_alert_but_a_request_that_hangs_does() {
    for case in ["idle", "hangs"] {
        let outcome = quick().run_case(case, |case| {
            let (telemetry, gpu) = (init(), Gpu::new());
            let _serve = gpu.span("serve").entered();
            sleep(ms(1200));
            for wait in [1, 1, 1500] {
                gpu.timed("forward", ms(1));
                info_span!("recv").in_scope(|| sleep(ms(wait)));
            }
            assert!(
                telemetry
                    .status()
                    .streams
                    .iter()
                    .map(|s| (&*s.span, s.is_stalled))
                    .eq([("serve", false)])
            );
            if case == "hangs" {
                gpu.span("forward")
                    .in_scope(|| (gpu.hold(), await_stall(&telemetry), sim::release()));
            }
        });
        let has_gauge =
            outcome.collections.iter().flatten().any(|metric| metric.name == "gpu.stall.age");
        if case == "idle" {
            assert!(outcome.warnings().is_empty() && !has_gauge);
            assert!(outcome.stderr.contains("INFO tracing_gpu: nothing new on stream"));
        } else {
            assert_says(outcome.warnings()[0], &["no progress", "`forward` (inside `serve`)"]);
        }
    }
}

fn has_alerted(outcome: &Outcome) -> bool {
    outcome.collections.iter().flatten().any(|metric| metric.name == "gpu.stall.age")
}

#[test]
fn a_checkpoint_that_writes_for_long_on_an_idle_card_gets_the_warning_and_no_alert() {
    let outcome = quick().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        for (n, seconds) in [(1, 1.0), (2, 6.0)] {
            let (_step, _checkpoint) = (telemetry.step(n), gpu.span("checkpoint").entered());
            gpu.launch(ms(30));
            export_stall_older_than(&telemetry, seconds);
            assert!(!await_stall(&telemetry).raises_alert);
        }
    });
    assert_says(outcome.warnings()[0], &["no progress on stream 1 ", "`checkpoint`"]);
    assert!(!has_alerted(&outcome));
}

#[test]
fn an_open_span_on_a_busy_card_raises_the_alert_once_it_has_lasted_twice_its_longest() {
    for case in ["its first call", "a later call", "no NVML"] {
        let nvml = if case == "no NVML" { "off" } else { "on" };
        let outcome = quick().env("TRACING_GPU_NVML", nvml).run_case(case, |case| {
            let (telemetry, gpu) = (init(), Gpu::new());
            let _step = telemetry.step(1);
            let longest = if case == "its first call" { 0 } else { 3000 };
            (longest > 0).then(|| gpu.span("forward").in_scope(|| sleep(ms(longest))));
            let (began, _forward) = (Instant::now(), gpu.span("forward").entered());
            gpu.launch(ms(600_000));
            eventually("the alert", || {
                telemetry.status().streams.into_iter().find(|stream| stream.raises_alert)
            });
            assert!(began.elapsed() > ms(2 * longest), "{:?}", began.elapsed());
            telemetry.shutdown(ms(5000));
            end_abruptly();
        });
        assert!(ages(&outcome, "forward").iter().any(Option::is_some), "{case}");
    }
}

#[test]
fn watching_a_stream_does_not_break_its_capture() {
    quick().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let (_step, _outer) = (telemetry.step(1), gpu.span("warm_up").entered());
        gpu.begin_capture();
        gpu.launch(ms(1));
        await_stall(&telemetry);
        gpu.end_capture().unwrap();
    });
}

#[test]
fn a_driver_that_does_not_answer_is_reported_as_that_and_the_status_still_comes() {
    let outcome = quick().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        ["cuEventQuery", "cuMemGetInfo"].iter().for_each(|call| sim::block(call, 0, true));
        gpu.timed("forward", ms(1));
        assert_eq!(await_stall(&telemetry).progress, SpanProgress::Unknown);
        let (began, status) = (Instant::now(), telemetry.status());
        assert!(began.elapsed() < ms(5000) && status.memory[&0].total.is_none());
        ["cuEventQuery", "cuMemGetInfo"].iter().for_each(|call| sim::block(call, 0, false));
        eventually("progress", || telemetry.status().streams.is_empty().then_some(()));
    });
    assert_says(outcome.warnings()[0], &["the driver does not answer", "`forward`"]);
}

#[test]
fn the_status_has_each_streams_span_and_each_devices_memory() {
    Program::new().without_export().sim("devices=2").run(|| {
        let (telemetry, gpu, other) = (init(), Gpu::new(), Gpu::on_device(1));
        assert!(
            telemetry
                .status()
                .to_string()
                .starts_with("no GPU span is open or unfinished\ndevice 0: ")
        );
        let _weights = other.allocate(512);
        gpu.hold();
        gpu.timed("queued\u{1b}[2J", ms(1));
        let (_step, _decode) = (telemetry.step(3), other.span("decode").entered());
        let status = telemetry.status();
        let seen =
            status.streams.iter().map(|s| (s.device, &*s.span, s.step, s.progress, s.is_stalled));
        assert_eq!(
            Vec::from_iter(seen),
            [
                (0, "queued\u{1b}[2J", None, SpanProgress::Queued, false),
                (1, "decode", Some(3), SpanProgress::Open, false)
            ]
        );
        assert_eq!(
            [0, 1].map(|device| status.memory[&device].allocated),
            [Some(0), Some(512 << 20)]
        );
        let text = status.to_string();
        assert!(
            text.contains("device 1: allocated 0.50 GiB") && !text.contains('\u{1b}'),
            "{text}"
        );
        assert_eq!(serde_json::to_value(&status).unwrap()["streams"][0]["progress"], "queued");
        sim::release();
    });
}

#[test]
fn a_sticky_error_names_the_spans_that_were_on_the_device() {
    for case in ["the poller finds it", "the span's exit finds it"] {
        let outcome = Program::new().run_case(case, |case| {
            let (telemetry, gpu) = (init(), Gpu::new());
            gpu.timed("finished", ms(1));
            assert!(telemetry.flush(AMPLE));
            let step = telemetry.step(9);
            let span = gpu.span("attention").entered();
            gpu.hold();
            let span = (case != "the poller finds it").then_some(span);
            sim::set("sticky", 700);
            drop((span, step));
        });
        outcome.assert_one_warning("CUDA error 700, which ends the context");
        assert_says(outcome.warnings()[0], &["`attention` (inside `step`, step 9) on stream"]);
        assert!(!outcome.warnings()[0].contains("`finished`"));
    }
}

#[test]
fn a_span_that_closes_after_shutdown_is_exported_once_and_only_if_sampled() {
    for (sampler, count) in [("always_on", 1), ("always_off", 0)] {
        let outcome = Program::new().env("OTEL_TRACES_SAMPLER", sampler).run(|| {
            let telemetry = init();
            let (entered, never_entered) =
                (info_span!("entered").entered(), info_span!("never entered"));
            drop(info_span!("closed"));
            drop((telemetry, never_entered, entered));
        });
        for (name, is_unfinished) in [("entered", true), ("never entered", true), ("closed", false)]
        {
            let marks = outcome.named(name).into_iter().map(|span| span.has("timer.unfinished"));
            assert_eq!(Vec::from_iter(marks), vec![is_unfinished; count], "{name}");
        }
    }
}

#[test]
fn shutdown_amid_threads_that_open_and_close_spans_harms_none() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let is_over = std::sync::atomic::AtomicBool::new(false);
        std::thread::scope(|threads| {
            for _ in 0..3 {
                threads.spawn(|| {
                    let _open_throughout = info_span!("worker");
                    while !is_over.load(std::sync::atomic::Ordering::Relaxed) {
                        let batch = Vec::from_iter((0..50).map(|_| info_span!("request")));
                        batch[0].in_scope(|| gpu.span("work").in_scope(|| sleep(ms(1))));
                    }
                });
            }
            eventually("some work", || telemetry.timer("work")?.host.filter(|h| h.count >= 100));
            telemetry.shutdown(AMPLE);
            is_over.store(true, std::sync::atomic::Ordering::Relaxed);
        });
    });
    let ids =
        std::collections::HashSet::<_>::from_iter(outcome.spans.iter().map(|span| &span.span_id));
    assert!(ids.len() == outcome.spans.len() && !outcome.stderr.contains("panicked"));
    assert!(outcome.named("worker").iter().any(|span| span.has("timer.unfinished")));
}

#[test]
fn the_applications_provider_gets_the_open_spans_as_it_shuts_down_and_not_before() {
    Program::new().without_export().run(|| {
        let ((telemetry, parts), kept) =
            (tracing_gpu::builder().build_parts().unwrap(), Kept::default());
        let provider = provider_of(parts.span_processor(kept.batched()));
        install(&parts, &provider);
        hang_in_all_reduce(telemetry.handle(), Gpu::new());
        let in_time = info_span!("closes_in_time").entered();
        drop((telemetry, in_time));
        provider.shutdown().unwrap();
        let spans = kept.0.lock().unwrap().clone();
        let named = |name: &str| spans.iter().find(|span| span.name == name).unwrap();
        assert_eq!((kept.having("timer.unfinished"), kept.having("gpu.untimed")), (3, 1));
        assert_eq!(named("all_reduce").parent_span_id, named("backward").span_context.span_id());
        assert!(
            named("closes_in_time").attributes.iter().all(|a| a.key.as_str() != "timer.unfinished")
        );
    });
}

#[test]
fn the_patience_is_read_as_people_write_it_and_the_builder_wins() {
    let start = |case: &str| -> Result<Telemetry, tracing_gpu::Error> {
        let builder = tracing_gpu::builder();
        if case == "builder" { builder.stall_after(ms(0)) } else { builder }.init()
    };
    let body = |case: &str| {
        let Ok(_telemetry) = start(case).map_err(|error| println!("{error}")) else { return };
        let gpu = Gpu::new();
        gpu.hold();
        gpu.timed("work", ms(1));
        match case {
            "warns" => await_console("no progress"),
            _ => sleep(ms(1500)),
        }
        sim::release();
    };
    for (value, case, warns) in
        [("\"0.2s\"\r", "warns", true), ("0", "", false), ("0.2", "builder", false)]
    {
        let outcome = Program::new().env("TRACING_GPU_STALL_AFTER", value).run_case(case, body);
        assert_eq!(outcome.stderr.contains("no progress"), warns, "{value} {case}");
    }
    for value in ["-1", "500 laps", "NaN"] {
        let outcome = Program::new().env("TRACING_GPU_STALL_AFTER", value).run_case("", body);
        assert!(
            outcome.stdout.contains(&format!("TRACING_GPU_STALL_AFTER={value:?}: write seconds"))
        );
    }
}

#[test]
fn a_hang_in_a_step_is_reported_although_its_span_only_inherits_the_stream() {
    let outcome = quick().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let _train = gpu.span("train").entered();
        for n in 1..=3 {
            let (_step, _forward) = (telemetry.step(n), info_span!("forward").entered());
            (n == 3).then(|| (gpu.hold(), await_stall(&telemetry), sim::release()));
        }
    });
    assert_says(outcome.warnings()[0], &["`forward` (inside `train` > `step`, step 3)"]);
}

#[test]
fn a_sticky_error_names_a_span_that_had_timed_out_before_it() {
    let outcome = Program::new().run(|| {
        let telemetry = tracing_gpu::builder().pending_timeout(ms(100)).init().unwrap();
        let gpu = Gpu::new();
        gpu.span("attention").in_scope(|| gpu.hold());
        assert!(telemetry.flush(AMPLE));
        sim::set("sticky", 702);
        eventually("the end of the watch", || telemetry.status().streams.is_empty().then_some(()));
    });
    assert_says(outcome.warnings()[1], &["CUDA error 702", "`attention` on stream"]);
}
