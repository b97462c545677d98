//! The summary and the `timer.duration` histogram.

use std::time::Duration;

use crate::support::*;

#[test]
fn the_summary_never_waits_and_shows_what_is_pending() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        [10, 20, 60].into_iter().for_each(|length| gpu.timed("forward", ms(length)));
        info_span!("load").in_scope(|| sleep(ms(2)));

        let early = telemetry.summary();
        assert_eq!((early.pending(), early.timer("forward").unwrap().gpu), (3, None));
        assert!(early.to_string().contains("still waiting for GPU time: 3 × forward"), "{early}");
        assert!(!telemetry.flush(ms(50)));

        sim::release();
        assert!(telemetry.flush(AMPLE));
        let summary = telemetry.summary();
        let (forward, load) = (summary.timer("forward").unwrap(), summary.timer("load").unwrap());
        let on_gpu = forward.gpu.unwrap();
        assert_eq!((forward.host.count, on_gpu.count, summary.pending()), (3, 3, 0));
        assert_true_duration(on_gpu.total, ms(90));
        assert_true_duration(on_gpu.mean, ms(30));
        assert!(load.host.total >= 0.002 && load.gpu.is_none());
        let table = summary.to_string();
        assert!(
            ["90.00 ms", "30.00 ms", "Simulated GPU A"].iter().all(|part| table.contains(part)),
            "{table}"
        );
    });
}

#[test]
fn spans_that_the_sampler_dropped_are_still_counted() {
    let outcome = Program::new().env("OTEL_TRACES_SAMPLER", "always_off").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        (0..10).for_each(|_| gpu.timed("forward", ms(1)));
        sim::release();
        let report = telemetry.shutdown(AMPLE);
        assert_eq!(
            (report.summary.timer("forward").unwrap().gpu.unwrap().count, report.spans_lost),
            (10, 0)
        );
    });
    assert!(outcome.spans.is_empty());
    assert_eq!(outcome.histogram("forward", "host").unwrap().count, 10);
    assert_true_duration(outcome.histogram("forward", "gpu").unwrap().sum.unwrap(), ms(10));
}

#[test]
fn microseconds_and_minutes_fall_in_different_finite_buckets() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        [20, 2_000, 200_000]
            .into_iter()
            .for_each(|length| gpu.timed("work", Duration::from_micros(length)));
        sim::release();
        assert!(telemetry.flush(AMPLE));
        gpu.span("work").in_scope(|| (sleep(ms(1)), sim::set("leap_ns", 120_000_000_000)));
    });
    assert_eq!(outcome.metric("timer.duration").unwrap().unit, "s");
    let histogram = outcome.histogram("work", "gpu").unwrap();
    assert_eq!(histogram.bucket_counts.iter().filter(|&&count| count == 1).count(), 4);
    assert_eq!(histogram.bucket_counts.last(), Some(&0));
    assert_eq!(histogram.explicit_bounds[..4], [1e-6, 2e-6, 5e-6, 1e-5]);
    assert_eq!(histogram.explicit_bounds.last(), Some(&500.0));
    assert!(histogram.max.unwrap() > 120.0);
}

#[test]
fn a_name_stays_text_in_the_table() {
    Program::new().without_export().run(|| {
        let telemetry = init();
        drop(info_span!("request", otel.name = "a\nb\x1b[2J").entered());
        let table = telemetry.summary().to_string();
        assert!(table.contains(r"a\nb\u{1b}[2J") && !table.contains('\x1b'), "{table}");
    });
}
