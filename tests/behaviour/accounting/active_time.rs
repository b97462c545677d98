//! Active time against the kernels' true lengths, under every NVML that the header allows.

use std::fs;

use serde_json::Value;
use tracing_gpu::ActiveTime;

use super::total;
use crate::support::*;

const NVMLS: [&str; 4] = [
    "sample_period_ns=1000000000",
    "sample_period_ns=166666667",
    "sample_period_ns=1000000000,sample_lag_ns=300000000",
    "sample_period_ns=166666667,stamp_lag_ns=200000000",
];

/// Spans that tokenize for 45 ms and then launch a kernel, for which they may wait.
fn mostly_on_the_host(kernel: &str) {
    let (telemetry, gpu, kernel) = (init(), Gpu::new(), kernel.parse().unwrap());
    for _ in 0..80 {
        let _span = gpu.span("encode").entered();
        sleep(ms(45));
        gpu.launch(ms(kernel));
        if kernel > 5 {
            gpu.cuda.synchronize().unwrap();
        }
    }
    // The last samples may be late.
    sleep(ms(1500));
    let summary = telemetry.shutdown(AMPLE).summary;
    let times = [summary.timer("encode").unwrap().gpu_active, summary.devices[0].active];
    println!("{summary}\ntimes {}", serde_json::to_string(&times).unwrap());
}

/// The timer's held, active and unknown time, on which the metrics and the summary must agree.
fn figures(outcome: &Outcome) -> [f64; 3] {
    let labels = [("timer.name", "encode")];
    let metrics = ["gpu.time", "gpu.active_time", "gpu.active_time.unknown"];
    let counted = metrics.map(|metric| total(outcome, metric, &labels));
    for time in outcome.printed::<[ActiveTime; 2]>("times ") {
        let in_summary = [time.held, time.active, time.unknown];
        (0..3).for_each(|at| assert_near(in_summary[at], counted[at], counted[0] / 100.0));
    }
    counted
}

fn check_kernels_of(kernel: &'static str) {
    side_by_side(&NVMLS, |nvml| {
        let outcome = Program::new().sim(nvml).run_case(kernel, mostly_on_the_host);
        let ([held, active, unknown], truth) =
            (figures(&outcome), kernel.parse::<f64>().unwrap() * 0.08);
        assert!(held > 3.6 && unknown < held / 10.0, "{nvml}: {unknown} of {held}");
        assert_near(active, truth, held / 10.0);
    });
}

#[test]
fn a_short_kernel_after_long_host_work_is_a_small_part_of_its_span() {
    check_kernels_of("5");
}

#[test]
fn so_is_one_for_which_the_span_waits_and_that_events_cannot_see() {
    check_kernels_of("20");
}

#[test]
fn time_that_utilisation_cannot_settle_is_unknown_and_never_idle() {
    let cases =
        ["mig=1", "other_percent.0=30", "nvmlDeviceGetSamples=3,nvmlDeviceGetUtilizationRates=3"];
    side_by_side(&cases, |nvml| {
        let outcome = Program::new().sim(nvml).run_case("20", mostly_on_the_host);
        let [held, active, unknown] = figures(&outcome);
        assert!(active < 0.1 && unknown > held - 0.1, "{nvml}: {active} and {unknown} of {held}");
        let row =
            outcome.stdout.lines().find(|line| line.trim_start().starts_with("gpu ")).unwrap();
        assert!(row.split_whitespace().nth(5).unwrap().starts_with("0-"), "{row}");
    });
}

#[test]
fn queued_work_is_active_with_no_nvml_at_all_and_each_span_has_its_bound() {
    let outcome = Program::new().env("TRACING_GPU_NVML", "off").run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        gpu.span("waiting").in_scope(|| (gpu.launch(ms(50)), gpu.cuda.synchronize().unwrap()));
        gpu.hold();
        gpu.timed("queued", ms(200));
        sleep(ms(5));
        sim::release();
    });
    let queued = |name| outcome.span(name).double("gpu.duration.queued");
    assert_true_duration(queued("queued"), ms(200));
    assert!(queued("waiting") < 1e-3);
    let of = |metric, name| total(&outcome, metric, &[("timer.name", name)]);
    assert_true_duration(of("gpu.active_time", "queued"), ms(200));
    assert_near(of("gpu.active_time.unknown", "waiting"), of("gpu.time", "waiting"), 1e-3);
}

#[test]
#[ignore = "takes 35 s; .ci/run runs it"]
fn lone_bursts_ten_seconds_apart_add_up() {
    side_by_side(&NVMLS, |nvml| {
        let outcome = Program::new().sim(nvml).run(|| {
            let (_telemetry, gpu) = (init(), Gpu::new());
            for pause in [2300, 10_000, 10_000, 10_000] {
                sleep(ms(pause));
                let _span = gpu.span("burst").entered();
                sleep(ms(100));
                gpu.launch(ms(50));
                gpu.cuda.synchronize().unwrap();
            }
            sleep(ms(2500));
        });
        let active = total(&outcome, "gpu.active_time", &[]);
        println!("{nvml}: {active} s of 0.2 s");
        assert_near(active, 0.2, 0.05);
        assert!(total(&outcome, "gpu.active_time.unknown", &[]) < 0.05);
    });
}

#[test]
fn the_timeline_has_each_cards_active_fraction_and_each_slices_queued_time() {
    let path = scratch().join("timeline.json");
    let program = Program::new().sim(NVMLS[1]).env("TRACING_GPU_TIMELINE", &path);
    let [held, ..] = figures(&program.run_case("20", mostly_on_the_host));
    let events: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let counter = events.iter().filter(|event| event["ph"] == "C" && event["name"] == "active");
    let number = |value: &Value| value.as_f64().unwrap();
    let points =
        Vec::from_iter(counter.map(|e| (number(&e["ts"]) / 1e6, number(&e["args"]["value"]))));
    let area = points.windows(2).map(|pair| (pair[1].0 - pair[0].0) * pair[0].1).sum();
    assert_near(area, 1.6, held / 10.0);
    assert_eq!(events.iter().filter(|e| e["args"]["gpu.duration.queued"].is_number()).count(), 80);
}

#[test]
fn a_long_span_keeps_its_work_beside_another_streams_short_ones() {
    Program::new().sim(NVMLS[1]).run(|| {
        let (telemetry, long, short) = (init(), Gpu::new(), Gpu::new());
        long.span("long").in_scope(|| {
            long.launch(ms(8000));
            on_thread("other", || {
                (0..40).for_each(|_| {
                    _ = (short.span("short").in_scope(|| sleep(ms(20))), sleep(ms(170)))
                })
            });
            long.cuda.synchronize().unwrap();
        });
        sleep(ms(1500));
        let summary = telemetry.shutdown(AMPLE).summary;
        let (own, card) = (
            summary.timer("long").unwrap().gpu_active.unwrap(),
            summary.devices[0].active.unwrap(),
        );
        assert_near(card.held, own.held, 0.01);
        assert!((card.active - 8.0).abs() < 0.4 && own.active > 6.0, "{card:?}, {own:?}");
    });
}
