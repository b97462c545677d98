//! Steps, and the reclaim that follows some.

use crate::support::*;

#[test]
fn a_result_lands_on_its_own_step_however_late() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        for n in 7..=9 {
            let _step = telemetry.step(n);
            gpu.timed("forward", ms(n));
            if n == 9 {
                sim::release();
                assert!(telemetry.flush(AMPLE));
            }
        }
    });
    assert!(outcome.named("step").iter().map(|step| step.int("step.number")).eq(7..=9));
    for (step, n) in outcome.named("step").into_iter().zip(7..) {
        let [forward] = outcome.children(step)[..] else { panic!() };
        assert_true_duration(forward.double("gpu.duration"), ms(n as u64));
        assert_eq!(
            [forward, outcome.device_child(forward)].map(|span| span.int("step.number")),
            [n; 2]
        );
    }
}

#[test]
fn each_step_is_its_own_trace_linked_to_the_span_around_it() {
    let outcome = Program::new().run(|| {
        let telemetry = init();
        info_span!("run").in_scope(|| (1..=2).for_each(|n| drop(telemetry.step(n))));
    });
    let (run, steps) = (outcome.span("run"), outcome.named("step"));
    assert_ne!(steps[0].trace_id, steps[1].trace_id);
    for step in steps {
        assert!(step.parent_span_id.is_empty() && step.trace_id != run.trace_id);
        assert_eq!(step.links[0].span_id, run.span_id);
    }
    assert!(!run.has("step.number"));
}

#[test]
fn every_nth_step_is_tagged_and_followed_by_a_reclaim() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) =
            (tracing_gpu::builder().reclaim_every(3).init().unwrap(), Gpu::new());
        gpu.cache_in_pool(256 << 20);
        (0..=7).for_each(|n| drop(telemetry.step(n)));
        assert_eq!(sim::get("synchronisations"), 1, "only the test's own");
    });
    let tagged: Vec<_> =
        outcome.named("step").into_iter().filter(|step| step.has("step.tags")).collect();
    assert!(tagged.iter().map(|step| step.int("step.number")).eq([3, 6]));
    assert_eq!(outcome.reclaims("step").len(), 2);
    for (step, freed) in tagged.into_iter().zip([256 << 20, 0]) {
        let [reclaim] = outcome.children(step)[..] else { panic!() };
        assert_eq!(
            (&*reclaim.name, reclaim.text("reclaim.reason")),
            ("garbage_collection", "step")
        );
        assert_eq!(
            [step, reclaim].map(|span| span.texts("step.tags")),
            [["garbage_collection"]; 2]
        );
        assert_eq!(reclaim.int("step.number"), step.int("step.number"));
        assert_eq!(reclaim.int("reclaim.gpu.freed"), freed);
        assert!(step.end_time_unix_nano <= reclaim.start_time_unix_nano);
    }
}

#[test]
fn no_reclaim_runs_when_it_is_off_or_the_step_panics() {
    for case in ["off", "panic"] {
        let outcome = Program::new().run_case(case, |case| {
            let every = if case == "off" { 0 } else { 150 };
            let telemetry = tracing_gpu::builder().reclaim_every(every).init().unwrap();
            let step = || {
                let _step = telemetry.step(150);
                assert_eq!(case, "off", "on purpose");
            };
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(step));
        });
        assert!(!outcome.span("step").has("step.tags") && outcome.reclaims("step").is_empty());
        assert_eq!(outcome.reclaims("shutdown").len(), usize::from(case != "off"));
    }
}

#[test]
fn an_async_step_keeps_its_number_across_threads_and_reclaims() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let tasks = [149, 150].map(|n| {
            let gpu = gpu.clone();
            runtime.spawn(telemetry.handle().in_step(n, async move {
                tokio::time::sleep(ms(5)).await;
                drop(info_span!("forward", gpu.stream = gpu.id(), n).entered());
                n
            }))
        });
        assert_eq!(tasks.map(|task| runtime.block_on(task).unwrap()), [149, 150]);
    });
    assert_eq!(outcome.named("forward").len(), 2);
    assert!(outcome.named("forward").iter().all(|span| span.int("step.number") == span.int("n")));
    assert_eq!(outcome.reclaim("step").int("step.number"), 150);
}
