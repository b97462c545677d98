//! Simulated loops that could mislead the verdict: spans are placed carelessly, the card is shared,
//! calls are sampled, or the run changes on the way.

use std::cell::Cell;
use std::time::Duration;

use tracing_gpu::{Bound, Reason, Summary};

use super::simulated_loop::{Loop, assert_verdict, load, simulate};
use crate::support::*;

/// The shortest period that NVML documents, so that a few seconds of steps have many samples.
const FINE_SAMPLES: &str = "sample_period_ns=166666667";

fn synchronise(gpu: &Gpu) {
    gpu.cuda.synchronize().unwrap();
}

/// Twenty launches, a millisecond or more apart, and then a wait. Returns the kernels' seconds.
fn launch_slowly(gpu: &Gpu, kernel_micros: u64) -> f64 {
    let _forward = gpu.span("forward").entered();
    for _ in 0..20 {
        sleep(ms(1));
        gpu.launch(Duration::from_micros(kernel_micros));
    }
    synchronise(gpu);
    20e-6 * kernel_micros as f64
}

#[test]
fn the_idle_share_of_a_card_that_a_span_always_holds_is_that_of_its_kernels() {
    simulate(FINE_SAMPLES, |run| {
        let each = Cell::new(0.0);
        let verdict = run.steps_for_seconds(|| each.set(launch_slowly(&run.gpu, 300)));
        let work = each.get() * verdict.steps as f64 / verdict.seconds;
        assert_near(verdict.gpu_idle.unwrap(), 1.0 - work, 0.12);
        assert_verdict(&verdict, Bound::Host, Some("forward"), "larger batches or a CUDA graph");
    });
}

#[test]
fn without_utilisation_that_idle_share_is_a_range() {
    simulate("nvmlInit=9", |run| {
        let verdict = run.steps(12, || _ = launch_slowly(&run.gpu, 300));
        assert_eq!((verdict.bound, verdict.gpu_idle), (Bound::Unclear, None));
        let text = verdict.to_string();
        let idle = text.rsplit_once(", idle ").unwrap().1.split_once('%').unwrap().0;
        let (least, most) = idle.split_once('–').unwrap();
        let [least, most] = [least, most].map(|end| end.parse::<f64>().unwrap() / 100.0);
        assert_between(1.0 - 0.006 * 10.0 / verdict.seconds, [least, most], 0.0);
    });
}

#[test]
fn kernels_that_keep_up_with_their_launches_are_not_blamed_however_full_the_card_is() {
    simulate(FINE_SAMPLES, |run| {
        // Sleeps overrun on a busy machine, so these launches keep to a schedule of one a millisecond.
        let verdict = run.steps_for_seconds(|| {
            let (_forward, began) = (run.gpu.span("forward").entered(), std::time::Instant::now());
            for launch in 1..=20 {
                run.gpu.launch(Duration::from_micros(750));
                sleep(ms(launch).saturating_sub(began.elapsed()));
            }
            synchronise(&run.gpu);
        });
        assert_ne!(verdict.bound, Bound::Gpu, "{verdict}");
        assert_eq!(verdict.span.as_deref(), Some("forward"));
        assert!(verdict.gpu_utilization.unwrap() > 0.5, "{verdict}");
    });
}

/// `load` inherits the stream, and launches nothing.
fn load_inside_a_gpu_span(run: &Loop) {
    run.gpu.span("iteration").in_scope(|| (load(50), run.gpu.timed("forward", ms(5))));
}

#[test]
fn loading_in_a_span_that_inherits_a_stream_is_not_taken_for_launching() {
    simulate(FINE_SAMPLES, |run| {
        let verdict = run.steps_for_seconds(|| load_inside_a_gpu_span(&run));
        let advice = "where the GPU sits idle. Shorten the host's work there";
        assert_verdict(&verdict, Bound::Host, Some("load"), advice);
        assert_eq!((verdict.reason, &verdict.waits_in), (Some(Reason::IdleGpu), &None));
    });
}

#[test]
fn another_process_on_the_card_does_not_make_that_loading_gpu_bound() {
    simulate(&format!("{FINE_SAMPLES},other_bytes.0=1000000,other_percent.0=85"), |run| {
        let verdict = run.steps_for_seconds(|| load_inside_a_gpu_span(&run));
        assert_verdict(&verdict, Bound::Unclear, Some("load"), "% with other processes");
        assert_eq!((verdict.reason, verdict.gpu_idle), (None, None));
    });
}

#[test]
fn a_wait_for_another_thread_is_not_called_a_synchronise() {
    simulate("", |run| {
        let infer = || (run.gpu.timed("infer", ms(30)), synchronise(&run.gpu));
        let verdict = run.steps(20, || {
            let _join = info_span!("join").entered();
            std::thread::scope(|threads| _ = threads.spawn(infer));
        });
        assert_verdict(&verdict, Bound::Gpu, Some("infer"), "GPU-bound");
        assert!(!verdict.to_string().contains("synchronises"), "{verdict}");
    });
}

#[test]
fn a_forgotten_stream_is_pointed_out_and_the_host_is_not_blamed() {
    for case in ["everywhere", "on backward"] {
        Program::new().without_export().sim(FINE_SAMPLES).run_case(case, |case| {
            let run = Loop::new();
            let verdict = run.steps_for_seconds(|| {
                match case {
                    "everywhere" => info_span!("forward").in_scope(|| run.gpu.launch(ms(15))),
                    _ => run.gpu.timed("forward", ms(15)),
                }
                info_span!("backward").in_scope(|| run.gpu.launch(ms(45)));
                info_span!("loss").in_scope(|| synchronise(&run.gpu));
            });
            let words = "work that is in no GPU span. Give a `gpu.stream` to each span";
            assert_verdict(&verdict, Bound::Unclear, Some("loss"), words);
            assert_eq!(verdict.reason, Some(Reason::UntimedWork));
        });
    }
}

#[test]
fn without_utilisation_a_stream_that_no_span_names_leaves_the_cause_unclear() {
    simulate("nvmlInit=9", |run| {
        let verdict = run.steps(10, || {
            info_span!("forward").in_scope(|| run.gpu.launch(ms(20)));
            info_span!("loss").in_scope(|| synchronise(&run.gpu));
        });
        assert_verdict(&verdict, Bound::Unclear, Some("loss"), "Give a `gpu.stream` to each span");
    });
}

#[test]
fn each_card_is_judged_by_its_own_utilisation() {
    simulate(&format!("{FINE_SAMPLES},devices=2"), |run| {
        // This card is saturated throughout, with work that the steps do not wait for.
        let other = Gpu::on_device(1);
        other.launch(ms(8000));
        let verdict = run.steps_for_seconds(|| _ = launch_slowly(&run.gpu, 50));
        assert_ne!(verdict.bound, Bound::Gpu, "{verdict}");
        assert!(verdict.gpu_utilization.unwrap() < 0.1, "{verdict}");
        assert!(verdict.gpu_idle.unwrap() > 0.85, "{verdict}");
        assert!(verdict.to_string().contains("card 1 utilisation 100%"), "{verdict}");
    });
}

#[test]
fn a_block_that_is_timed_in_one_call_of_ten_has_its_whole_share() {
    Program::new().without_export().run(|| {
        let telemetry = tracing_gpu::builder().adopt("model").adopt_one_in(10).init().unwrap();
        let run = Loop { telemetry, gpu: Gpu::new() };
        let block = |n| tracing::trace_span!(target: "model", "block", otel.name = n);
        let blocks = [("block.15", 1850), ("block.16", 1850), ("block.17", 2600)]
            .map(|(name, micros)| (block(name), Duration::from_micros(micros)));
        let verdict = run.queued_steps(32, || {
            run.gpu.span("forward").in_scope(|| {
                blocks.iter().for_each(|(span, length)| span.in_scope(|| run.gpu.launch(*length)));
                run.gpu.launch(Duration::from_micros(1850));
            });
            run.gpu.timed("sample", Duration::from_micros(1850));
        });
        assert_verdict(&verdict, Bound::Gpu, Some("block.17"), "`block.17` 26%");
        let forward = verdict.shares.iter().find(|share| share.span.as_deref() == Some("forward"));
        assert_near(forward.unwrap().gpu, 0.185, 0.005);
    });
}

#[test]
fn a_change_of_bottleneck_is_dated_named_and_saved() {
    simulate("", |run| {
        let step = |n, loading| {
            let _step = run.telemetry.step(n);
            load(loading);
            run.gpu.timed("forward", ms(30));
            info_span!("read_loss").in_scope(|| synchronise(&run.gpu));
        };
        (1..=40).for_each(|n| step(n, 1));
        assert_eq!(run.verdict().shift, None);
        (41..=60).for_each(|n| step(n, 94));
        let verdict = run.verdict();
        let shift = verdict.shift.clone().unwrap();
        assert_eq!(
            (shift.bound_before, shift.span_before.as_deref()),
            (Bound::Gpu, Some("forward"))
        );
        assert_eq!((shift.bound, shift.span.as_deref()), (Bound::Host, Some("load")));
        assert_near(shift.step.unwrap() as f64, 41.0, 4.0);
        assert!(shift.step_time > 2.5 * shift.step_time_before, "{shift:?}");
        assert!(verdict.to_string().contains(" a step) to host-bound in `load` ("), "{verdict}");

        let state = scratch().join("state.json");
        run.telemetry.save_state(&state).unwrap();
        let saved = Summary::read(state).unwrap().verdict.unwrap().shift.unwrap();
        assert_eq!((saved.step, saved.span), (shift.step, shift.span));
    });
}
