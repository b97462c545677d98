//! Simulated loops whose cause is known.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use tracing::Instrument;
use tracing_gpu::{Bound, Step, Verdict};

use super::simulated_loop::{Loop, assert_verdict, load, simulate};
use crate::support::*;

impl Loop {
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

#[test]
fn slow_kernels_are_found_in_the_innermost_span() {
    simulate("", |run| {
        await_gauge(&run.telemetry, "cuda0/gpu.throttled/power_cap", Some(0.0));
        let verdict = run.queued_steps(12, || {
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
fn time_between_steps_is_found_unless_recording_was_paused() {
    for case in ["loader", "evaluation", "pause"] {
        Program::new().without_export().run_case(case, |case| {
            let run = Loop::new();
            for n in 1..=8 {
                match case {
                    "evaluation" => run.gpu.timed("evaluate", ms(250)),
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
                "evaluation" => {
                    assert_verdict(&run.verdict(), Bound::Gpu, Some("evaluate"), "GPU-bound")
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
        let bodies: [&dyn Fn(); 2] =
            [&|| drop(info_span!("lost", gpu.stream = 5).entered()), &|| {
                (0..3).for_each(|n| drop(run.telemetry.step(n)))
            }];
        for body in bodies {
            run.telemetry.reset();
            assert_verdict(&run.steps(10, body), Bound::Unclear, None, "steps overlap another, or");
        }
    });
}

#[test]
fn there_is_no_verdict_during_the_warm_up_and_a_leaked_span_does_not_stop_it() {
    Program::new().without_export().run(|| {
        let telemetry = init();
        (1..=2).for_each(|n| drop(telemetry.step(n)));
        assert_eq!(telemetry.summary().verdict, None);
        let step = telemetry.step(3);
        std::mem::forget(info_span!("leaked"));
        drop(step);
        (1..=100).for_each(|n| _ = (telemetry.step(n), load(2)));
        let verdict = telemetry.summary().verdict.unwrap();
        assert_verdict(&verdict, Bound::Host, Some("load"), "no span is on a GPU stream");
        assert_eq!((verdict.steps, verdict.gpu_busy), (101, None));
    });
}

/// Ends a step, and returns the earliest and the latest time at which it can have done so.
fn end(step: Step) -> [f64; 2] {
    let before = wall_seconds();
    drop(step);
    [before, wall_seconds()]
}

/// Likewise for its completion, which also needs its last kernel.
fn complete(step: Step) -> [f64; 2] {
    end(step).map(|ended| ended.max(sim::kernel_end()))
}

/// The least and the most time between two such moments.
fn between(first: [f64; 2], last: [f64; 2]) -> [f64; 2] {
    [last[0] - first[1], last[1] - first[0]]
}

/// The verdict has every step after the two of the warm-up, and all the time that they really took.
#[track_caller]
fn assert_covers(verdict: &Verdict, completions: &[[f64; 2]]) {
    let [_, warm, judged @ ..] = completions else { panic!("too few steps") };
    assert_eq!(verdict.steps, judged.len() as u64);
    assert_between(verdict.seconds, between(*warm, judged[judged.len() - 1]), 1e-3);
}

#[test]
fn a_timed_copy_on_the_loaders_thread_does_not_hide_the_loader() {
    for case in ["in a span", "in no span"] {
        Program::new().without_export().run_case(case, |case| {
            let (run, (batches, loaded)) = (Loop::new(), mpsc::sync_channel(2));
            let (copies, is_in_a_span) = (Gpu::new(), case == "in a span");
            std::thread::spawn(move || {
                for _ in 0..30 {
                    if is_in_a_span {
                        load(50)
                    } else {
                        sleep(ms(50))
                    }
                    copies.timed("copy_in", ms(1));
                    batches.send(()).unwrap();
                }
            });
            let completions = Vec::from_iter((1..).zip(loaded).map(|(n, ())| {
                let step = run.telemetry.step(n);
                run.gpu.timed("forward", ms(10));
                run.gpu.cuda.synchronize().unwrap();
                complete(step)
            }));
            let verdict = run.verdict();
            assert_verdict(&verdict, Bound::Host, is_in_a_span.then_some("load"), "host-bound");
            assert_covers(&verdict, &completions);
            assert!(verdict.gpu_idle.unwrap() > 0.7);
        });
    }
}

#[test]
fn a_timed_copy_between_steps_does_not_hide_the_loader() {
    simulate("", |run| {
        let completions = Vec::from_iter((1..=20).map(|n| {
            load(50);
            run.gpu.timed("copy_in", ms(1));
            let step = run.telemetry.step(n);
            run.gpu.timed("forward", ms(10));
            complete(step)
        }));
        let verdict = run.verdict();
        assert_verdict(&verdict, Bound::Host, Some("load"), "host-bound, in `load`");
        assert_covers(&verdict, &completions);
    });
}

#[test]
fn a_side_stream_that_only_waits_is_not_blamed_and_hidden_work_is_not_either() {
    for case in ["awaited", "run-ahead", "service", "hidden"] {
        Program::new().without_export().run_case(case, |case| {
            let (run, side) = (Loop::new(), Gpu::new());
            for n in 1..=20 {
                let _step = (case != "service").then(|| run.telemetry.step(n));
                if case == "hidden" {
                    // Together these take longer than `backward`, but on streams that nothing needs yet.
                    side.timed("prefetch", ms(32 + n % 3));
                }
                run.gpu.timed("forward", ms(8));
                run.gpu.timed("backward", ms(30));
                if case != "hidden" {
                    side.span("copy_out")
                        .in_scope(|| (side.cuda.join(&run.gpu.cuda).unwrap(), side.launch(ms(2))));
                }
                if case != "run-ahead" {
                    [&run.gpu, &side].iter().for_each(|gpu| gpu.cuda.synchronize().unwrap());
                }
            }
            let verdict = run.verdict();
            assert_verdict(&verdict, Bound::Gpu, Some("backward"), "in `backward`");
            // A late host lengthens the run, so the share is held against the kernels' own time.
            let kernels = 0.03 * if case == "service" { 20.0 } else { 18.0 };
            let found = verdict.shares[0].gpu * verdict.seconds / kernels;
            assert!((0.75..1.03).contains(&found), "{verdict:?}");
        });
    }
}

#[test]
fn a_step_that_waits_for_a_workers_gpu_span_is_gpu_bound_in_it() {
    for case in ["kept", "spawned"] {
        Program::new().without_export().run_case(case, |case| {
            let (run, (jobs, inbox), (results, outbox)) =
                (Loop::new(), mpsc::channel(), mpsc::channel());
            let gpu = run.gpu.clone();
            let work = move || (gpu.timed("infer", ms(30)), gpu.cuda.synchronize().unwrap()).0;
            let own_work = work.clone();
            std::thread::spawn(move || {
                inbox.into_iter().try_for_each(|()| (own_work(), results.send(())).1)
            });
            let verdict = run.steps(20, || {
                match case {
                    "kept" => jobs.send(()).map(|()| outbox.recv().unwrap()).unwrap(),
                    _ => std::thread::spawn(work.clone()).join().unwrap(),
                }
                sleep(ms(1));
            });
            assert_verdict(&verdict, Bound::Gpu, Some("infer"), "GPU-bound, in `infer`");
        });
    }
}

#[test]
fn steps_that_are_queued_at_once_count_when_the_gpu_completes_them() {
    simulate("", |run| {
        run.gpu.hold();
        for n in 1..=200 {
            let _step = run.telemetry.step(n);
            run.telemetry.add_items(2);
            run.gpu.timed("forward", ms(20));
        }
        let queued = run.telemetry.summary().throughput.unwrap();
        assert_eq!((queued.steps, queued.steps_per_second), (200, None));
        sim::release();
        assert_verdict(&run.verdict(), Bound::Gpu, Some("forward"), "Over 198 steps: 20.0ms each");
        let done = run.telemetry.summary().throughput.unwrap();
        assert_near(done.steps_per_second.unwrap(), 50.0, 0.1);
        assert_near(done.recent_items_per_second.unwrap(), 100.0, 0.2);
    });
}

#[test]
fn steps_that_the_gpu_never_finishes_are_in_no_rate() {
    simulate("", |run| {
        run.gpu.hold();
        (1..=20).for_each(|n| {
            _ = (run.telemetry.step(n), run.gpu.timed("forward", ms(1)), sleep(ms(1)))
        });
        let summary = run.telemetry.shutdown(ms(500)).summary;
        assert_eq!(summary.throughput.unwrap().steps_per_second, None);
        assert_verdict(&summary.verdict.unwrap(), Bound::Unclear, None, "18 of 18 steps");
    });
}

#[test]
fn a_span_that_is_kept_and_entered_in_every_step_is_judged_like_any() {
    simulate("", |run| {
        let stored = run.gpu.span("stored");
        let verdict = run.queued_steps(12, || stored.in_scope(|| run.gpu.launch(ms(20))));
        assert_verdict(&verdict, Bound::Gpu, Some("stored"), "GPU-bound");
        assert_near(verdict.seconds / verdict.steps as f64, 0.02, 1e-4);
    });
}

#[test]
fn what_is_left_out_is_named_with_its_size() {
    simulate("", |run| {
        let ends = Vec::from_iter((1..=42).map(|n| {
            let step = run.telemetry.step(n);
            if n % 20 == 0 {
                drop(info_span!("lost", gpu.stream = 5).entered());
            }
            run.gpu.timed("forward", ms(1));
            load(20);
            end(step)
        }));
        let verdict = run.verdict();
        assert_verdict(&verdict, Bound::Host, Some("load"), ", not judged ");
        assert_eq!(verdict.steps, 36);
        assert_between(verdict.seconds, between(ends[1], ends[41]), 1e-5);
        // Steps 20 and 40 are left out, each with the one after it.
        let [first, second] = [20, 40].map(|n| between(ends[n - 2], ends[n]));
        let left_out = [0, 1].map(|side| first[side] + second[side]);
        assert_between(verdict.left_out * verdict.seconds, left_out, 1e-5);
    });
}

#[test]
fn an_async_step_is_held_up_by_the_future_that_it_awaits() {
    simulate("", |run| {
        let (runtime, steps) = (tokio::runtime::Runtime::new().unwrap(), run.telemetry.handle());
        let gpu = run.gpu.clone();
        let all = runtime.spawn(async move {
            for n in 1..=15 {
                let fetch =
                    async { tokio::time::sleep(ms(40)).instrument(info_span!("read")).await };
                let work = async {
                    (fetch.instrument(info_span!("fetch")).await, gpu.timed("forward", ms(2)))
                };
                steps.in_step(n, work).await;
            }
        });
        runtime.block_on(all).unwrap();
        assert_verdict(&run.verdict(), Bound::Host, Some("read"), "host-bound, in `read`");
    });
}

#[test]
fn a_service_with_no_steps_is_saturated_and_then_idle() {
    simulate("devices=2", |run| {
        let other_card = Gpu::on_device(1);
        assert_eq!(run.telemetry.summary().verdict, None);
        run.gpu.hold();
        for _ in 0..20 {
            run.gpu
                .span("batch")
                .in_scope(|| (run.gpu.timed("prefill", ms(10)), run.gpu.timed("decode", ms(30))));
            other_card.timed("embed", ms(5));
        }
        sim::release();
        let busy = run.verdict();
        assert_verdict(&busy, Bound::Gpu, Some("decode"), "The GPU is saturated");
        assert_near(busy.shares[0].gpu * busy.seconds, 0.6, 0.005);
        sleep(ms(1500));
        let idle = run.verdict();
        assert_verdict(&idle, Bound::Host, Some("decode"), "The GPU is mostly idle");
        assert!(idle.steps == 0 && idle.shares[0].span.is_none() && idle.shares[0].host > 0.6);
    });
}

#[test]
fn a_long_run_is_weighed_in_parts_that_add_up() {
    for case in ["steps", "service"] {
        Program::new().without_export().run_case(case, |case| {
            let run = Loop::new();
            let pass = || {
                (0..30).for_each(|_| run.gpu.timed("layer", Duration::from_micros(200)));
                run.gpu.timed("head", ms(2));
            };
            let verdict = if case == "steps" {
                run.queued_steps(400, pass)
            } else {
                // A service has no warm-up to hide a long hold, so the host gets only a head start.
                run.gpu.hold();
                (0..50).for_each(|_| pass());
                sim::release();
                (50..400).for_each(|_| pass());
                run.verdict()
            };
            assert_verdict(&verdict, Bound::Gpu, Some("layer"), "in `layer`");
            let head = verdict.shares.iter().find(|share| share.span.as_deref() == Some("head"));
            assert_near(head.unwrap().gpu * verdict.seconds, 0.8, 0.05);
        });
    }
}

#[test]
fn the_time_of_a_step_that_timed_out_is_in_the_rate_once_a_later_one_is_complete() {
    Program::new().without_export().run(|| {
        let telemetry = tracing_gpu::builder().pending_timeout(ms(300)).init().unwrap();
        let run = Loop { telemetry, gpu: Gpu::new() };
        for n in 1..=22 {
            let _step = run.telemetry.step(n);
            if n == 10 {
                run.gpu.hold();
                run.gpu.timed("forward", ms(700));
                eventually("the timeout", || {
                    run.telemetry.timer("forward").filter(|timer| timer.untimed == 1)
                });
                sim::release();
            } else {
                run.gpu.timed("forward", ms(10));
            }
            run.gpu.cuda.synchronize().unwrap();
        }
        let verdict = run.verdict();
        assert!(verdict.bound == Bound::Unclear && verdict.left_out > 0.5);
        assert_near(
            run.telemetry.summary().throughput.unwrap().steps_per_second.unwrap(),
            20.0 / verdict.seconds,
            1e-3,
        );
    });
}

#[test]
fn a_server_under_a_run_long_span_is_idle_after_its_burst() {
    simulate("", |run| {
        let _serve = run.gpu.span("serve").entered();
        (0..10).for_each(|_| run.gpu.timed("forward", ms(20)));
        sleep(ms(1000));
        assert_verdict(&run.verdict(), Bound::Host, Some("forward"), "The GPU is mostly idle");
    });
}

#[test]
fn replays_in_a_span_that_was_first_entered_to_capture_do_not_pass_for_the_hosts_work() {
    simulate("", |run| {
        let decode = run.gpu.span("decode");
        run.gpu.begin_capture();
        decode.in_scope(|| run.gpu.launch(ms(20)));
        let graph = run.gpu.end_capture().unwrap();
        let verdict = run.steps(10, || {
            decode.in_scope(|| graph.launch().and_then(|()| run.gpu.cuda.synchronize()).unwrap())
        });
        assert_verdict(&verdict, Bound::Unclear, None, "could not be placed");
    });
}
