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
        assert_eq!((forward.host.unwrap().count, on_gpu.count, summary.pending()), (3, 3, 0));
        assert_true_duration(on_gpu.total, ms(90));
        assert_true_duration(on_gpu.mean, ms(30));
        assert!(load.host.unwrap().total >= 0.002 && load.gpu.is_none());
        let table = summary.to_string();
        assert!(
            ["90.0ms", "30.0ms", "Simulated GPU A"].iter().all(|part| table.contains(part)),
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

#[test]
fn the_table_fits_100_columns_whatever_the_names() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let names = [
            "x".repeat(250),
            "注意力".repeat(9),
            "model.layers.0.self_attention.query".into(),
            "a".into(),
        ];
        for n in 1..=4 {
            let _step = telemetry.step(n);
            names.iter().for_each(|name| gpu.timed(name, ms(1)));
            names.iter().for_each(|name| telemetry.add_bytes(name, u64::MAX, u64::MAX));
        }
        gpu.span("a").in_scope(|| (sleep(ms(20)), sim::set("leap_ns", 1 << 52)));
        let table = telemetry.shutdown(AMPLE).summary.to_string();
        let width =
            |line: &str| line.chars().map(|c| if c > '\u{3000}' { 2 } else { 1 }).sum::<usize>();
        assert!(table.lines().all(|line| width(line) <= 100), "{table}");
        assert!(names.iter().all(|name| table.replace('\n', "").contains(name)), "{table}");
        let rows = table
            .lines()
            .filter(|line| line.contains(" host ") && line.contains('%') && line.ends_with('s'));
        assert!(rows.map(width).eq([width(table.lines().next().unwrap()); 6]), "{table}");
    });
}

#[test]
fn ids_stay_on_spans_and_made_up_names_are_bounded() {
    let outcome = Program::new().run(|| {
        let telemetry = tracing_gpu::builder().reclaim_every(0).init().unwrap();
        for n in 1..=5000 {
            let _step = telemetry.step(n);
            drop(info_span!("request", request.id = n).entered());
            drop(info_span!("made_up", otel.name = format!("user {n}")).entered());
        }
        let summary = telemetry.shutdown(AMPLE).summary;
        assert_eq!(summary.timers.len(), 501);
        assert_eq!(summary.timers.iter().map(|t| t.host.unwrap().count).sum::<u64>(), 15_000);
    });
    assert!(outcome.named("request").iter().map(|span| span.int("request.id")).eq(1..=5000));
    assert_eq!(outcome.span("user 5000").int("step.number"), 5000);
    for (name, count) in [("request", 5000), ("(other)", 4502)] {
        let series = outcome.histogram(name, "host").unwrap();
        assert_eq!((series.count, series.attributes.len()), (count, 2));
    }
    outcome.assert_one_warning("more than 500 timer names");
}

#[test]
fn the_summary_has_temperature_peaks_and_host_without_any_export() {
    Program::new().without_export().sim("devices=2,temperature.1=50,other_bytes.1=1048576").run(
        || {
            let (telemetry, gpu) = (init(), Gpu::on_device(1));
            gpu.cache_in_pool(100 << 20);
            await_gauge(&telemetry, "cuda1/gpu.memory.used", Some(629.0 * MIB));
            sim::set("temperature.1", 70);
            telemetry.reclaim();
            let summary = telemetry.shutdown(AMPLE).summary;
            let [device] = &summary.devices[..] else { panic!("{summary}") };
            assert_eq!(
                (&device.id, device.ordinal, &*device.name),
                (&sim::uuid(1), 1, "Simulated GPU B")
            );
            let heat = device.temperature.unwrap();
            assert!((heat.min, heat.max) == (50.0, 70.0) && heat.mean > 50.0 && heat.mean < 70.0);
            let peaks = [device.peak_allocated, device.peak_reserved, device.peak_used];
            assert_eq!(peaks, [100, 128, 629].map(|mebibytes| Some(mebibytes << 20)));
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
            assert!(
                summary.host_name == host.trim() && summary.peak_host_memory.unwrap() > 1 << 20
            );
        },
    );
}
