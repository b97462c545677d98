//! Simulated loops whose cause is known.

use std::time::{Duration, Instant};

use tracing_gpu::{Bound, Telemetry, Verdict};

use crate::support::*;

struct Loop {
    telemetry: Telemetry,
    gpu: Gpu,
}

impl Loop {
    fn new() -> Self {
        let (telemetry, gpu) = (init(), Gpu::new());
        eventually("a device sample", || gauge(&telemetry, "cuda0/gpu.memory.total"));
        Self { telemetry, gpu }
    }

    fn steps(&self, count: u64, body: impl Fn()) -> Verdict {
        for n in 1..=count {
            let _step = self.telemetry.step(n);
            body();
        }
        self.verdict()
    }

    /// Long enough for NVML's utilisation to be about these steps.
    fn steps_for_seconds(&self, body: impl Fn()) -> Verdict {
        let began = Instant::now();
        for n in (1..).take_while(|_| began.elapsed() < ms(4500)) {
            let _step = self.telemetry.step(n);
            body();
        }
        self.verdict()
    }

    fn verdict(&self) -> Verdict {
        assert!(self.telemetry.flush(AMPLE));
        let summary = self.telemetry.summary();
        println!("{summary}");
        summary.verdict.unwrap()
    }

    fn tiny_launches(&self) {
        self.gpu.span("decode").in_scope(|| {
            for _ in 0..20 {
                self.gpu.launch(Duration::from_micros(5));
                sleep(Duration::from_micros(100));
            }
        });
    }

    fn kernel_and_synchronise(&self) {
        self.gpu
            .span("decode")
            .in_scope(|| (self.gpu.launch(ms(80)), self.gpu.cuda.synchronize().unwrap()));
    }
}

fn load(milliseconds: u64) {
    info_span!("load").in_scope(|| sleep(ms(milliseconds)));
}

fn simulate(settings: &str, body: impl FnOnce(Loop)) {
    Program::new().without_export().sim(settings).run(|| body(Loop::new()));
}

#[track_caller]
fn assert_verdict(verdict: &Verdict, bound: Bound, span: Option<&str>, words: &str) {
    assert_eq!((verdict.bound, verdict.span.as_deref()), (bound, span));
    assert!(verdict.to_string().contains(words), "{verdict}");
}

#[test]
fn slow_kernels_are_found_in_the_innermost_span() {
    simulate("", |run| {
        await_gauge(&run.telemetry, "cuda0/gpu.throttled/power_cap", Some(0.0));
        let verdict = run.steps(12, || {
            load(2);
            run.gpu
                .span("forward")
                .in_scope(|| (run.gpu.timed("attention", ms(40)), run.gpu.launch(ms(5))));
            run.gpu.timed("backward", ms(20));
        });
        assert_verdict(
            &verdict,
            Bound::Gpu,
            Some("attention"),
            "Steps are GPU-bound, in `attention`",
        );
        assert!(verdict.gpu_busy.unwrap() > 0.9 && verdict.queue_delay.unwrap() > 0.05);
        assert_eq!((verdict.steps, verdict.throttled, &verdict.waits_in), (10, Some(0.0), &None));
        assert!(verdict.to_string().contains("was not throttled. Over 10 steps: "));
    });
}

#[test]
fn a_slow_loader_is_found() {
    simulate("", |run| {
        let verdict = run.steps(12, || _ = (load(50), run.gpu.timed("forward", ms(5))));
        assert_verdict(&verdict, Bound::Host, Some("load"), "host-bound, in `load`");
        assert!(verdict.gpu_idle.unwrap() > 0.7 && verdict.waits_in.is_none());
    });
}

#[test]
fn a_slow_loader_that_the_gpu_hides_is_not_blamed() {
    simulate("", |run| {
        let verdict = run.steps(12, || _ = (load(20), run.gpu.timed("forward", ms(60))));
        assert_verdict(&verdict, Bound::Gpu, Some("forward"), "GPU-bound");
    });
}

#[test]
fn time_between_steps_is_found_unless_the_gpu_worked_or_recording_was_paused() {
    for case in ["loader", "evaluation", "pause"] {
        Program::new().without_export().run_case(case, |case| {
            let run = Loop::new();
            for n in 1..=8 {
                match case {
                    "evaluation" => run.gpu.timed("evaluate", ms(100)),
                    "pause" => run.telemetry.pause(),
                    _ => {}
                }
                sleep(ms(120));
                run.telemetry.resume();
                let _step = run.telemetry.step(n);
                run.gpu.timed("forward", ms(40));
                run.gpu.cuda.synchronize().unwrap();
            }
            match case {
                "loader" => {
                    assert_verdict(&run.verdict(), Bound::Host, None, "host-bound, between steps")
                }
                _ => assert_verdict(&run.verdict(), Bound::Gpu, Some("forward"), "GPU-bound"),
            }
        });
    }
}

#[test]
fn many_tiny_launches_are_the_hosts_fault() {
    simulate("", |run| {
        let verdict = run.steps_for_seconds(|| run.tiny_launches());
        assert_verdict(&verdict, Bound::Host, Some("decode"), "faster than it is launched");
        assert!(verdict.gpu_utilization.unwrap() < 0.1);
    });
}

#[test]
fn a_long_kernel_awaited_in_its_own_span_is_not_taken_for_tiny_launches() {
    simulate("", |run| {
        let verdict = run.steps_for_seconds(|| run.kernel_and_synchronise());
        assert_verdict(&verdict, Bound::Gpu, Some("decode"), "GPU-bound");
    });
}

#[test]
fn without_nvml_those_two_cannot_be_told_apart() {
    simulate("nvmlInit=9", |run| {
        for body in [Loop::tiny_launches, Loop::kernel_and_synchronise] {
            run.telemetry.reset();
            let verdict = run.steps(10, || body(&run));
            assert_verdict(&verdict, Bound::Unclear, Some("decode"), "unclear: the GPU keeps pace");
            assert!(
                verdict.throttled.is_none()
                    && verdict.to_string().contains("throttled is not known")
            );
        }
    });
}

#[test]
fn a_hidden_synchronise_is_named_and_not_blamed_for_the_gpus_time() {
    simulate("", |run| {
        let verdict = run.steps(12, || {
            run.gpu.timed("forward", ms(60));
            info_span!("log_loss").in_scope(|| run.gpu.cuda.synchronize().unwrap());
            load(2);
        });
        assert_verdict(&verdict, Bound::Gpu, Some("forward"), "waits for the GPU in `log_loss`");
        assert_eq!(verdict.waits_in.as_deref(), Some("log_loss"));
    });
}

#[test]
fn when_both_sides_matter_it_is_unclear() {
    simulate("", |run| {
        let verdict = run.steps(8, || {
            run.gpu.timed("forward", ms(125));
            info_span!("log_loss").in_scope(|| run.gpu.cuda.synchronize().unwrap());
            load(75);
        });
        assert_verdict(&verdict, Bound::Unclear, Some("load"), "both matter, the GPU in `forward`");
        assert_eq!(verdict.waits_in.as_deref(), Some("log_loss"));
    });
}

#[test]
fn thermal_throttling_is_reported_with_its_share() {
    simulate("", |run| {
        await_gauge(&run.telemetry, "cuda0/gpu.throttled/software_thermal", Some(0.0));
        let began = Instant::now();
        let verdict = run.steps_for_seconds(|| {
            sim::set("throttle.0", if began.elapsed() > ms(1500) { 0x20 } else { 0 });
            run.gpu.timed("forward", ms(60));
            run.gpu.cuda.synchronize().unwrap();
        });
        assert_verdict(&verdict, Bound::Gpu, Some("forward"), "of the time (software_thermal)");
        assert!((0.2..0.75).contains(&verdict.throttled.unwrap()));
        assert_eq!(verdict.throttle_reasons, ["software_thermal"]);
    });
}

#[test]
fn gpu_work_outside_any_span_is_not_taken_for_idle_time() {
    simulate("", |run| {
        let verdict = run.steps_for_seconds(|| {
            run.gpu.timed("forward", ms(1));
            run.gpu.launch(ms(80));
            run.gpu.cuda.synchronize().unwrap();
        });
        assert_verdict(&verdict, Bound::Unclear, Some("step"), "work that is in no GPU span");
    });
}

#[test]
fn steps_that_cannot_be_judged_say_so() {
    simulate("", |run| {
        let stored = run.gpu.span("stored");
        let bodies: [&dyn Fn(); 3] = [
            &|| drop(info_span!("lost", gpu.stream = 5).entered()),
            &|| stored.in_scope(|| run.gpu.launch(ms(5))),
            &|| (0..3).for_each(|n| drop(run.telemetry.step(n))),
        ];
        for body in bodies {
            run.telemetry.reset();
            assert_verdict(&run.steps(10, body), Bound::Unclear, None, "steps overlap another, or");
        }
    });
}

#[test]
fn there_is_no_verdict_during_the_warm_up_and_a_leaked_span_does_not_stop_it() {
    simulate("", |run| {
        (1..=2).for_each(|n| drop(run.telemetry.step(n)));
        assert_eq!(run.telemetry.summary().verdict, None);
        let step = run.telemetry.step(3);
        std::mem::forget(info_span!("leaked"));
        drop(step);
        let verdict = run.steps(100, || load(2));
        assert_verdict(&verdict, Bound::Host, Some("load"), "no span is on a GPU stream");
        assert_eq!((verdict.steps, verdict.gpu_busy), (100, None));
    });
}
