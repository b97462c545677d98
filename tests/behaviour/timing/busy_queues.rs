//! A saturated GPU whose streams share one queue, so that no anchor can be had.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tracing::field::Empty;
use tracing_gpu::{Bound, Handle};

use crate::support::*;

/// A kernel in a span whose fields say when it truly ended.
fn witnessed(gpu: &Gpu, name: &str, length: Duration) {
    let span = info_span!("named", otel.name = name, gpu.stream = gpu.id(), end = Empty);
    span.in_scope(|| gpu.launch(length));
    span.record("end", sim::get("kernel_end"));
}

#[test]
fn a_saturated_gpu_has_children_delays_a_track_and_a_verdict_with_the_error_stated() {
    let path = scratch().join("timeline.json");
    let program = Program::new().sim("connections=1,noise_ns=20000,drift_ppm=-80");
    let outcome = program.env("TRACING_GPU_TIMELINE", &path).run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let (mut random, mut ahead) = (fastrand::Rng::with_seed(1), VecDeque::new());
        // No anchor is taken before there is a backlog.
        gpu.launch(ms(500));
        drop(gpu.cuda.record_event(None).unwrap());
        for n in 1..=300 {
            let _step = telemetry.step(n);
            witnessed(&gpu, "forward", Duration::from_micros(random.u64(2000..4000)));
            witnessed(&gpu, "backward", Duration::from_micros(random.u64(6000..9000)));
            ahead.push_back(gpu.cuda.record_event(None).unwrap());
            if ahead.len() > 60 {
                ahead.pop_front().unwrap().synchronize().unwrap();
            }
        }
        let verdict = telemetry.shutdown(AMPLE).summary.verdict.unwrap();
        assert_eq!((verdict.bound, verdict.span.as_deref()), (Bound::Gpu, Some("backward")));
        assert_eq!((verdict.steps, verdict.left_out), (298, 0.0), "{verdict}");
    });
    let mut stated = Vec::new();
    for span in [outcome.named("forward"), outcome.named("backward")].concat() {
        let child = outcome.device_child(span);
        let later = (span.int("end") - child.end_time_unix_nano as i64) as f64 / 1e9;
        assert!(span.double("gpu.queue_delay") > 0.05);
        if span.has("gpu.placement_error") {
            stated.push(child.double("gpu.placement_error"));
            assert!((-100e-6..=stated[stated.len() - 1]).contains(&later), "{later}: {span:?}");
        } else {
            assert_near(later, 0.0, 400e-6);
        }
    }
    stated.sort_by(f64::total_cmp);
    println!("{} have an error, typically {} s", stated.len(), stated[stated.len() / 2]);
    // One bracket alone is 10 ms wide.
    assert!(stated.len() > 300 && stated[stated.len() / 2] < 3e-3);
    let timeline = std::fs::read_to_string(path).unwrap();
    assert_eq!(timeline.matches("gpu.queue_delay").count(), 600);
    assert_eq!(timeline.matches("gpu.placement_error").count(), stated.len());
    let backward: f64 = outcome.named("backward").iter().map(|s| s.double("gpu.duration")).sum();
    assert_near(outcome.value("gpu.time", &[("timer.name", "backward")]).unwrap(), backward, 1e-6);
    assert!(outcome.warnings().is_empty());
}

#[test]
fn attempts_at_an_anchor_back_off_and_succeed_again() {
    Program::new().sim("latency_ns=1000000").run(|| {
        let kept = Kept::default();
        let telemetry = tracing_gpu::builder().span_exporter(kept.clone()).init().unwrap();
        let (gpu, began) = (Gpu::new(), Instant::now());
        let mut spans = 0;
        while began.elapsed() < ms(3000) {
            gpu.timed("slow", ms(1));
            spans += 1;
            sleep(ms(5));
        }
        assert!(telemetry.flush(AMPLE));
        let attempts = sim::get("cuEventRecord") - 2 * spans;
        assert!((3..=18).contains(&attempts), "{attempts}");
        // Each span has a child, and both state the error.
        assert_eq!(kept.having("gpu.placement_error") as i64, 2 * spans);

        sim::set("latency_ns", 5000);
        let (mut records, began) = (sim::get("cuEventRecord") + 1, Instant::now());
        let _open = gpu.span("meanwhile").entered();
        // A thread that is descheduled for 200 µs rightly discards its attempt, so it has three.
        let is_anchored = (0..3).any(|attempt| {
            eventually("an attempt", || (sim::get("cuEventRecord") > records).then_some(()));
            assert!(attempt > 0 || began.elapsed() < ms(5000), "{:?}", began.elapsed());
            kept.0.lock().unwrap().clear();
            gpu.timed("quick", ms(1));
            assert!(telemetry.flush(AMPLE) && kept.gpu_durations().len() == 1);
            records = sim::get("cuEventRecord");
            kept.having("gpu.placement_error") == 0
        });
        assert!(is_anchored);
    });
}

fn steps(telemetry: &Handle, gpu: &Gpu, case: &str) {
    for n in 1..=40 {
        let _step = telemetry.step(n);
        info_span!("load").in_scope(|| sleep(ms(if case == "loader" { 30 } else { 1 })));
        gpu.timed("compute", ms(if case == "loader" { 3 } else { 30 + n % 5 }));
        if case == "synchronising" {
            info_span!("read").in_scope(|| gpu.cuda.synchronize().unwrap());
        }
    }
}

/// The poller is kept from the device until all is over, so no bracket says anything.
#[test]
fn durations_alone_decide_the_verdict() {
    side_by_side(&["kernels", "synchronising", "loader"], |case| {
        let outcome = Program::new().sim("latency_ns=250000").run_case(case, |case| {
            let (telemetry, gpu) = (init(), Gpu::new());
            sim::block("cuEventQuery", 0, true);
            steps(&telemetry, &gpu, case);
            gpu.cuda.synchronize().unwrap();
            sleep(ms(500));
            sim::block("cuEventQuery", 0, false);
            let verdict = telemetry.shutdown(AMPLE).summary.verdict.unwrap();
            let cause =
                if case == "loader" { (Bound::Host, "load") } else { (Bound::Gpu, "compute") };
            assert_eq!((verdict.bound, verdict.span.as_deref().unwrap()), cause, "{verdict}");
        });
        assert!(outcome.named("compute").iter().all(|s| s.double("gpu.placement_error") > 0.4));
    });
}

#[test]
fn a_launch_queue_that_stays_full_costs_no_span_its_time() {
    let outcome = Program::new().sim("connections=1,launch_queue=1000").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        // The GPU starts only once the queue is full, however slow the host is.
        std::thread::spawn(|| (sim::await_a_blocked_call(), sim::release()));
        for n in 1..=1500 {
            let _step = telemetry.step(n);
            gpu.timed("work", ms(2));
        }
        assert!(sim::get("calls_blocked") > 0 && sim::get("synchronisations") == 0);
        let verdict = telemetry.shutdown(AMPLE).summary.verdict.unwrap();
        assert_eq!((verdict.bound, verdict.span.as_deref()), (Bound::Gpu, Some("work")));
    });
    assert_eq!(outcome.named("work [gpu]").len(), 1500);
    outcome
        .named("work")
        .iter()
        .for_each(|s| assert_true_duration(s.double("gpu.duration"), ms(2)));
}
