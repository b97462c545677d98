//! Items, rates, epochs and the periodic line.

use std::time::Instant;

use crate::support::*;

#[test]
fn a_rate_is_absent_until_there_is_time_after_the_warm_up() {
    let outcome = Program::new().run(|| {
        let telemetry = init();
        let rates = || {
            telemetry.summary().throughput.map(|t| [t.items_per_second, t.recent_items_per_second])
        };
        let step = |n, items, length| {
            let _step = telemetry.step(n);
            telemetry.add_items(items);
            sleep(ms(length));
        };
        assert_eq!(rates(), None);
        step(1, 1000, 50);
        assert_eq!(rates(), Some([None; 2]));
        let began = Instant::now();
        step(2, 1000, 0);
        assert_eq!(rates(), Some([None; 2]));

        step(3, 8, 1000);
        step(4, 24, 1000);
        let slowest = 32.0 / began.elapsed().as_secs_f64();
        assert!(rates().unwrap().iter().all(|rate| (slowest..=16.0).contains(&rate.unwrap())));
    });
    assert!(
        outcome.named("step").iter().map(|step| step.int("step.items")).eq([1000, 1000, 8, 24])
    );
    assert_eq!(outcome.value("step.items", &[]), Some(2032.0));
    assert!((8.0..=16.0).contains(&outcome.value("step.throughput", &[]).unwrap()));
}

#[test]
fn a_step_of_no_length_gives_no_rate() {
    Program::new().without_export().run(|| {
        let telemetry = tracing_gpu::builder().warm_up(0).init().unwrap();
        let step = telemetry.step(1);
        // Stops the clock, so that the step is short however slow this machine is.
        telemetry.pause();
        telemetry.add_items(8);
        drop(step);
        let throughput = telemetry.summary().throughput.unwrap();
        let rate = throughput.items_per_second;
        assert!(rate.is_none_or(|rate| rate <= 8000.0), "{rate:?} is over less than a millisecond");
        assert_eq!((throughput.items, throughput.steps_per_second.is_none()), (8, rate.is_none()));
    });
}

#[test]
fn gaps_between_steps_count_and_the_recent_rate_forgets() {
    Program::new().without_export().run(|| {
        let telemetry = init();
        for n in 1..=70 {
            sleep(ms(2));
            // Before the step, as a loader that is iterated over would.
            telemetry.add_items(if n <= 20 { 1000 } else { 1 });
            drop(telemetry.step(n));
        }
        let throughput = telemetry.summary().throughput.unwrap();
        assert_eq!((throughput.steps, throughput.items), (70, 20_050));
        assert!(throughput.recent_items_per_second.unwrap() <= 500.0);
        assert_near(
            throughput.items_per_second.unwrap() / throughput.steps_per_second.unwrap(),
            18_050.0 / 68.0,
            1e-6,
        );
    });
}

#[test]
fn the_line_comes_on_its_cadence_with_the_epoch_that_spans_have() {
    for case in ["items", "no items", "off"] {
        let outcome = Program::new().run_case(case, |case| {
            let every = if case == "off" { 0 } else { 4 };
            let (telemetry, gpu) =
                (tracing_gpu::builder().log_every(every).init().unwrap(), Gpu::new());
            eventually("a host sample", || gauge(&telemetry, "process.memory.usage"));
            for n in 1..=9 {
                telemetry.set_epoch(n / 5);
                let _step = telemetry.step(n);
                telemetry.add_items(u64::from(case != "no items"));
                gpu.span("forward").in_scope(|| sleep(ms(2)));
            }
        });
        for name in ["step", "forward", "forward [gpu]"] {
            assert!(
                outcome.named(name).iter().map(|s| s.int("step.epoch")).eq((1..=9).map(|n| n / 5))
            );
        }
        let lines: Vec<_> = outcome.stderr.lines().collect();
        assert_eq!([lines.len(), outcome.logs.len()], [if case == "items" { 2 } else { 0 }; 2]);
        for (line, start) in lines.into_iter().zip(["epoch 0, step 4: ", "epoch 1, step 8: "]) {
            assert!(
                [start, " items/s, lately ", "RAM "].iter().all(|part| line.contains(part)),
                "{line}"
            );
        }
        assert_eq!(outcome.value("step.throughput", &[]).is_some(), case != "no items");
    }
}

#[test]
fn items_with_no_step_are_counted_and_their_rates_fall_while_the_program_is_idle() {
    let outcome = Program::new().run(|| {
        let before = Instant::now();
        let (telemetry, after) = (init(), Instant::now());
        assert_eq!(telemetry.summary().throughput, None);
        (0..100).for_each(|_| telemetry.add_items(3));
        for _ in 0..2 {
            sleep(ms(300));
            let fastest = 300.0 / after.elapsed().as_secs_f64();
            let throughput = telemetry.summary().throughput.unwrap();
            let seconds = before.elapsed().as_secs_f64();
            assert_eq!((throughput.steps, throughput.items), (0, 300));
            assert_eq!(throughput.steps_per_second, None);
            assert_between(throughput.items_per_second.unwrap(), [300.0 / seconds, fastest], 0.0);
            let slowest = if seconds < 10.0 { 300.0 / seconds } else { 0.0 };
            assert_between(throughput.recent_items_per_second.unwrap(), [slowest, fastest], 0.0);
        }
        println!("{}", telemetry.summary());
    });
    assert!(outcome.stdout.contains("300 items, "), "{}", outcome.stdout);
    assert_eq!(outcome.value("step.items", &[]), Some(300.0));
    assert_between(outcome.value("step.throughput", &[]).unwrap(), [0.0, 500.0], 0.0);
}

#[test]
fn items_before_the_first_step_are_that_steps_and_count_once() {
    let outcome = Program::new().run(|| {
        let telemetry = init();
        telemetry.add_items(5);
        let step = telemetry.step(1);
        assert_eq!(telemetry.summary().throughput, None);
        telemetry.add_items(2);
        drop(step);
        assert_eq!(telemetry.summary().throughput.map(|t| (t.steps, t.items)), Some((1, 7)));
    });
    assert_eq!(outcome.span("step").int("step.items"), 7);
    assert_eq!(outcome.value("step.items", &[]), Some(7.0));
}

#[test]
fn items_with_no_step_follow_a_pause_a_reset_and_a_saved_state() {
    Program::new().without_export().run(|| {
        let (telemetry, path) = (init(), scratch().join("state.json"));
        let items = || telemetry.summary().throughput.map(|throughput| throughput.items);
        info_span!("request").in_scope(|| (telemetry.add_items(5), sleep(ms(2))));
        telemetry.pause();
        telemetry.add_items(100);
        telemetry.resume();
        telemetry.save_state(&path).unwrap();
        telemetry.reset();
        assert_eq!(items(), None);
        telemetry.load_state(&path).unwrap();
        telemetry.add_items(2);
        assert_eq!(items(), Some(7));

        let saved = tracing_gpu::Summary::read(&path).unwrap();
        assert_eq!(saved.throughput.unwrap().items_per_second, Some(5.0 / saved.run_time));
        let comparison = saved.compare(&saved);
        assert!(!comparison.is_per_step, "{comparison}");
        assert_eq!(comparison.slowdown(), Some(0.0));
    });
}
