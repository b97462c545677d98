//! What real drivers say that is wrong is absent.

use crate::support::*;

#[test]
fn a_negative_elapsed_time_leaves_its_span_untimed_with_a_reason() {
    let outcome = Program::new().sim("negative_one_in=4").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        (0..200).for_each(|_| gpu.timed("work", ms(1)));
        sim::release();
        let summary = telemetry.shutdown(AMPLE).summary;
        assert_true_duration(summary.timer("work").unwrap().gpu.unwrap().min, ms(1));
    });
    let (timed, untimed): (Vec<_>, Vec<_>) =
        outcome.named("work").into_iter().partition(|span| span.has("gpu.duration"));
    assert!(timed.len() > 100 && untimed.len() > 20);
    assert!(untimed.iter().all(|span| span.untimed() == "unreliable"));
    let counted = outcome.value("tracing_gpu.untimed", &[("error.type", "unreliable")]);
    assert_eq!(counted, Some(untimed.len() as f64));
    assert_near(outcome.value("gpu.time", &[]).unwrap(), timed.len() as f64 / 1e3, 1e-3);
    outcome.assert_one_warning("negative time");
}

#[test]
fn under_confidential_computing_no_span_has_a_gpu_time() {
    let outcome = Program::new().sim("confidential=1,hang=1").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        gpu.timed("before NVML has said", ms(1));
        sim::set("hang", 0);
        await_gauge(&telemetry, "cuda0/hw.power", Some(123.5));
        sim::release();
        let before = sim::get("thread_calls");
        drop(gpu.span("after").entered());
        assert_eq!(sim::get("thread_calls"), before);
    });
    assert_eq!(
        ["before NVML has said", "after"].map(|n| outcome.span(n).untimed()),
        ["unreliable"; 2]
    );
    outcome.assert_one_warning("Confidential Computing");
}

#[test]
fn a_uuid_with_no_prefix_gives_one_id() {
    let outcome = Program::new().sim("bare_uuids=1,throttle.0=4").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.timed("early", ms(1));
        await_gauge(&telemetry, "cuda0/hw.power", Some(123.5));
        gpu.timed("late", ms(1));
        assert!(telemetry.shutdown(AMPLE).summary.devices[0].temperature.is_some());
    });
    let of_spans = ["early", "late"].map(|name| outcome.span(name).text("hw.id"));
    let points =
        ["hw.power", "gpu.memory.total", "gpu.memory.pool.reserved"].map(|n| outcome.points(n));
    assert!(points.iter().all(|points| points.len() == 1));
    assert!(points.iter().map(|p| p[0].text("hw.id")).chain(of_spans).all(|id| id == sim::uuid(0)));
}

#[test]
fn drivers_that_overrun_the_process_list_are_not_asked_for_it() {
    for (minor, is_listed) in [(43, false), (86, false), (104, true)] {
        let outcome = Program::new().sim(&format!("driver_535={minor}")).run(one_span);
        assert_eq!(outcome.metric("gpu.memory.process").is_some(), is_listed, "535.{minor}");
        assert!(outcome.metric("hw.energy").is_some());
    }
}

#[test]
fn a_count_of_pcie_bytes_is_absent_if_it_may_wrap_or_has() {
    const WIDE: i64 = 1 << 40;
    for (first, last, expected) in
        [(5, 9, None), (WIDE, 2 * WIDE, Some(2 * WIDE)), (2 * WIDE, WIDE, None)]
    {
        let program = Program::new().sim(&format!("pcie_bytes.0={first}"));
        let outcome = program.run_case(&last.to_string(), |last| {
            let telemetry = init();
            await_gauge(&telemetry, &format!("{}/hw.power", sim::uuid(0)), Some(123.5));
            sim::set("pcie_bytes.0", last.parse().unwrap());
        });
        let labels = [("gpu.link", "pcie"), ("network.io.direction", "receive")];
        assert_eq!(outcome.value("hw.gpu.io", &labels), expected.map(|bytes| bytes as f64));
    }
}

#[test]
fn a_slowdown_bit_counts_only_if_it_stays() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let (bit, degraded) = ("cuda0/gpu.throttled/hardware_slowdown", "cuda0/hw.status/degraded");
        for _ in 0..2 {
            sim::set("throttle.0", 1);
            await_gauge(&telemetry, bit, Some(0.0));
            sim::set("throttle.0", 8);
            await_gauge(&telemetry, bit, None);
            assert_eq!(gauge(&telemetry, degraded), Some(0.0));
            gpu.timed("flicker", ms(1));
            assert!(telemetry.flush(AMPLE));
        }
        await_gauge(&telemetry, bit, Some(1.0));
        assert_eq!(gauge(&telemetry, degraded), Some(1.0));
        gpu.timed("lasting", ms(1));
    });
    assert!(outcome.named("flicker").iter().all(|span| !span.has("gpu.throttle.reasons")));
    assert_eq!(outcome.span("lasting").texts("gpu.throttle.reasons"), ["hardware_slowdown"]);
}
