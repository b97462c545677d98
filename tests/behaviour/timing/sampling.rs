//! Timing one step or request in so many, or none.

use std::collections::BTreeSet;

use tracing_gpu::{Bound, Handle, Summary};

use crate::support::*;

/// Returns the numbers of the steps that made a driver call besides their launches.
fn steps(telemetry: &Handle, gpu: &Gpu, numbers: std::ops::Range<u64>) -> Vec<u64> {
    let calls_of = |work: &dyn Fn()| {
        let before = sim::get("thread_calls");
        work();
        sim::get("thread_calls") - before
    };
    gpu.hold();
    let launch = calls_of(&|| gpu.launch(ms(0)));
    let step = |n| {
        let _step = telemetry.step(n);
        gpu.span("forward").in_scope(|| info_span!("layer").in_scope(|| gpu.launch(ms(2))));
    };
    let timed = numbers.filter(|&n| calls_of(&|| step(n)) > launch).collect();
    sim::release();
    assert!(telemetry.flush(AMPLE));
    timed
}

#[test]
fn one_step_in_ten_is_timed_whole_and_everything_says_so() {
    let mut chosen = BTreeSet::new();
    for (case, variable) in [("builder", "3"), ("variable", " \"10\"\r")] {
        let outcome =
            Program::new().env("TRACING_GPU_TIME_ONE_IN", variable).run_case(case, |case| {
                let builder = tracing_gpu::builder();
                let builder = if case == "builder" { builder.time_one_in(10) } else { builder };
                let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
                assert!(steps(&telemetry, &gpu, 0..100).iter().map(|n| n / 10).eq(0..10));

                let (summary, path) = (telemetry.summary(), scratch().join("state.json"));
                let row = summary.timer("forward").unwrap();
                assert_eq!((row.host.unwrap().count, row.gpu.unwrap().count), (100, 10));
                assert_eq!((row.skipped, row.untimed, row.gpu_share), (90, 0, None));
                assert!(summary.to_string().contains("10 of 100 × forward"), "{summary}");
                assert!(summary.line(&["forward"], 1).contains("10 of 100 timed"));
                let verdict = summary.verdict.unwrap();
                assert!(
                    verdict.bound == Bound::Unclear && verdict.to_string().contains("time_one_in")
                );
                assert_eq!(summary.step_time, None);
                assert_eq!(telemetry.take_steps().iter().filter(|s| !s.gpu.is_empty()).count(), 10);
                telemetry.save_state(&path).unwrap();
                assert_eq!(Summary::read(&path).unwrap().timer("forward").unwrap().skipped, 90);
            });
        let timed = |name| {
            let (timed, rest): (Vec<_>, Vec<_>) =
                outcome.named(name).into_iter().partition(|span| span.has("gpu.duration"));
            assert!(rest.len() == 90 && rest.iter().all(|span| span.untimed() == "skipped"));
            Vec::from_iter(timed.iter().map(|span| span.int("step.number")))
        };
        chosen.extend([timed("forward"), timed("layer")]);
        assert_eq!(outcome.value("tracing_gpu.timed", &[]), Some(0.1));
        assert_eq!(outcome.value("tracing_gpu.untimed", &[("error.type", "skipped")]), Some(180.0));
        assert_near(outcome.value("gpu.time", &[("timer.name", "layer")]).unwrap(), 0.02, 1e-4);
        assert!(outcome.warnings().is_empty());
    }
    assert_eq!(chosen.len(), 1, "every process times the same steps");
}

#[test]
fn it_turns_while_running_and_with_none_there_is_no_event() {
    let outcome = Program::new().env("TRACING_GPU_TIME_ONE_IN", "None").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        assert_eq!((steps(&telemetry, &gpu, 0..20), sim::get("events_peak")), (vec![], 0));
        telemetry.set_time_one_in(4);
        assert_eq!(steps(&telemetry, &gpu, 20..40).len(), 5);
        telemetry.set_time_one_in(1);
        telemetry.reset();
        for n in 40..80 {
            let _step = telemetry.step(n);
            gpu.timed("forward", ms(20));
        }
        assert!(telemetry.flush(AMPLE));
        let verdict = telemetry.summary().verdict.unwrap();
        assert_eq!((verdict.bound, verdict.span.as_deref()), (Bound::Gpu, Some("forward")));
        telemetry.set_time_one_in(0);
        assert_eq!(steps(&telemetry, &gpu, 80..100), [0; 0]);
    });
    assert_eq!(outcome.value("tracing_gpu.timed", &[]), Some(0.0));
    assert_eq!(outcome.named("forward [gpu]").len(), 45);
}

#[test]
fn a_request_is_timed_whole_on_any_thread_and_a_busy_service_is_not_called_idle() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (tracing_gpu::builder().time_one_in(5).init().unwrap(), Gpu::new());
        for _ in 0..100 {
            let request = info_span!("request");
            request.in_scope(|| gpu.timed("prefill", ms(2)));
            let decode = || info_span!(parent: &request, "decode", gpu.stream = gpu.id());
            std::thread::scope(|on| _ = on.spawn(|| decode().in_scope(|| gpu.launch(ms(2)))));
        }
        assert!(telemetry.flush(AMPLE));
        let verdict = telemetry.summary().verdict.unwrap();
        assert!(verdict.bound == Bound::Unclear && verdict.to_string().contains("time_one_in"));
    });
    let timed_parts = |request: &&_| {
        outcome.children(request).iter().filter(|span| span.has("gpu.duration")).count()
    };
    let parts = Vec::from_iter(outcome.named("request").iter().map(timed_parts));
    assert_eq!([0, 2].map(|n| parts.iter().filter(|&&own| own == n).count()), [80, 20]);
}

#[test]
fn runs_compare_alike_however_many_of_their_steps_were_timed() {
    Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        steps(&telemetry, &gpu, 0..100);
        let all = telemetry.summary();
        telemetry.set_time_one_in(5);
        telemetry.reset();
        steps(&telemetry, &gpu, 0..100);
        let comparison = all.compare(&telemetry.summary());
        assert!(comparison.timers.iter().all(|timer| !timer.is_gpu_time), "{comparison}");
    });
}

#[test]
fn one_connection_gets_one_warning_that_names_the_dial_unless_it_is_set() {
    let program = |count| Program::new().env("CUDA_DEVICE_MAX_CONNECTIONS", count);
    let body = || {
        let (_telemetry, gpu) = (init(), Gpu::new());
        (0..50).for_each(|_| gpu.timed("work", ms(0)));
    };
    program("1").run(body).assert_one_warning("TRACING_GPU_TIME_ONE_IN");
    assert!(program("8").run(body).warnings().is_empty());
    assert!(program("1").env("TRACING_GPU_TIME_ONE_IN", "1").run(body).warnings().is_empty());
}

#[test]
fn a_value_that_cannot_be_used_is_named() {
    let cases = [("TIME_ONE_IN", "0.1"), ("TIME_ONE_IN", "-1"), ("NVML", "maybe")];
    for (name, value) in cases.map(|(name, value)| (format!("TRACING_GPU_{name}"), value)) {
        let outcome = Program::new().env(&name, value).run(|| {
            println!("{}", tracing_gpu::init().unwrap_err());
        });
        assert!(outcome.stdout.contains(&name) && outcome.stdout.contains(value));
    }
}
