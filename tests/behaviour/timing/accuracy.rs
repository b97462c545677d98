//! Durations and placement, against the simulator's own record of the truth.

use std::time::Duration;

use crate::support::*;

/// Runs a kernel in a span, and leaves the truth about it in the span's fields.
fn measure(gpu: &Gpu, length: Duration, queued_for: Duration) {
    use tracing::field::Empty;
    let nanoseconds = length.as_nanos() as u64;
    let span = info_span!("kernel", gpu.stream = gpu.id(), nanoseconds, start = Empty, end = Empty);
    gpu.hold();
    span.in_scope(|| gpu.launch(length));
    sleep(queued_for);
    sim::release();
    span.record("start", sim::get("kernel_start")).record("end", sim::get("kernel_end"));
}

fn assert_matches_truth(outcome: &Outcome, count: usize) {
    assert_eq!(outcome.named("kernel").len(), count);
    for span in outcome.named("kernel") {
        let length = Duration::from_nanos(span.int("nanoseconds") as u64);
        assert_true_duration(span.double("gpu.duration"), length);
        let child = outcome.device_child(span);
        let error = |placed: u64, truth| (placed as i64 - span.int(truth)) as f64 / 1e9;
        assert_near(error(child.start_time_unix_nano, "start"), 0.0, 400e-6);
        assert_near(error(child.end_time_unix_nano, "end"), 0.0, 400e-6);
    }
}

#[test]
fn durations_and_places_are_true_while_the_clocks_drift() {
    for drift in ["drift_ppm=100", "drift_ppm=-100"] {
        let outcome = Program::new().sim(drift).run(|| {
            let (_telemetry, gpu) = (init(), Gpu::new());
            let mut random = fastrand::Rng::with_seed(7);
            // 5 s in all, by when one anchor alone would be 500 µs out.
            for _ in 0..50 {
                let length = Duration::from_secs_f64(10f64.powf(random.f64() * 5.0 - 6.0));
                measure(&gpu, length, ms(100));
            }
        });
        assert_matches_truth(&outcome, 50);
    }
}

#[test]
fn both_ends_of_a_long_kernel_behind_a_long_queue_are_placed() {
    let outcome = Program::new().sim("drift_ppm=100").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.launch(ms(4500));
        measure(&gpu, ms(5000), ms(0));
        telemetry.shutdown(AMPLE);
    });
    assert_matches_truth(&outcome, 1);
}

#[test]
fn a_day_of_uptime_costs_no_accuracy() {
    let outcome = Program::new().sim("drift_ppm=100").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        measure(&gpu, ms(1), ms(0));
        assert!(telemetry.flush(AMPLE));
        sim::set("leap_ns", 86_400 * 1_000_100_000);
        for microseconds in [3, 170, 12_345] {
            measure(&gpu, Duration::from_micros(microseconds), ms(5));
        }
    });
    assert_matches_truth(&outcome, 4);
}

#[test]
fn queue_delay_is_the_wait_for_the_stream() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        measure(&gpu, ms(1), ms(300));
    });
    let span = outcome.span("kernel");
    let waited = (span.int("start") - span.start_time_unix_nano as i64) as f64 / 1e9;
    assert!(waited >= 0.3);
    // The span starts a little before it is entered.
    assert_near(span.double("gpu.queue_delay"), waited, span.seconds() + 400e-6);
}

#[test]
fn without_a_narrow_anchor_a_span_has_its_duration_and_a_place_with_its_error() {
    let outcome = Program::new().sim("latency_ns=250000").run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        measure(&gpu, ms(10), ms(5));
    });
    let span = outcome.span("kernel");
    assert_true_duration(span.double("gpu.duration"), ms(10));
    let (child, error) = (outcome.device_child(span), span.double("gpu.placement_error"));
    let later = (span.int("start") - child.start_time_unix_nano as i64) as f64 / 1e9;
    assert!((-50e-6..=error).contains(&later), "{later} is not within {error}");
    assert!(span.has("gpu.queue_delay") && outcome.warnings().is_empty());
}
