//! `tracing-gpu compare` as a gate: what it judges, and when it cannot tell.

use std::fs;

use example_support::made_up::{Timer, noise, state, totals};
use serde_json::{Value, json};
use tracing_gpu::{GateOutcome, Summary};

use super::command::{command, compared, fixture, saved};
use crate::support::*;

fn exit_code(old: &str, new: &str) -> i32 {
    command(&["compare", old, new]).status.code().unwrap()
}

/// Runs steps of a `forward` on the GPU, each with its items and milliseconds, and returns the state.
/// The first three are the warm-up.
fn run_of(steps: impl Iterator<Item = (u64, u64)>) -> String {
    let path = scratch().join("run.json").to_str().unwrap().to_owned();
    let case = json!(Vec::from_iter(steps)).to_string();
    Program::new().without_export().env("STATE", &path).run_case(&case, |case| {
        let telemetry = tracing_gpu::builder().warm_up(3).init().unwrap();
        let gpu = Gpu::new();
        gpu.hold();
        gpu.timed("load_weights", ms(100));
        for (n, (items, length)) in
            (1..).zip(serde_json::from_str::<Vec<(u64, u64)>>(case).unwrap())
        {
            let _step = telemetry.step(n);
            telemetry.add_items(items);
            gpu.timed("forward", ms(length));
        }
        sim::release();
        assert!(telemetry.flush(AMPLE));
        telemetry.save_state(std::env::var("STATE").unwrap()).unwrap();
    });
    path
}

fn edited(file: &str, edit: impl FnOnce(&mut Value)) -> String {
    let mut state = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    edit(&mut state);
    saved(state.to_string())
}

/// The same run as the last release would have saved it.
fn as_released(file: &str) -> String {
    edited(file, |state| {
        state["version"] = 3.into();
        let totals = state["totals"].as_object_mut().unwrap();
        totals.retain(|key, _| key != "stretches");
        totals["work"].as_object_mut().unwrap().remove("warm_up_steps");
        for timer in totals["timers"].as_object_mut().unwrap().values_mut() {
            timer.as_object_mut().unwrap().retain(|key, _| !key.starts_with("warm_up"));
        }
    })
}

#[test]
fn a_change_of_batch_size_is_judged_by_the_items_a_second() {
    let [usual, doubled, halved, uncounted] =
        [(32, 12), (64, 18), (16, 9), (0, 18)].map(|step| run_of([step; 30].into_iter()));
    for old in [usual.clone(), as_released(&usual)] {
        assert_eq!(exit_code(&old, &doubled), 0);
        assert_eq!(exit_code(&old, &halved), 1);
        assert_eq!(exit_code(&old, &uncounted), 1);
    }
    assert_near(compared(&usual, &doubled).slowdown().unwrap(), -0.25, 0.001);
    let text = command(&["compare", &usual, &halved]).stdout;
    assert!(text.contains("The time for an item has changed by +50.0%"), "{text}");
    let text = command(&["compare", &usual, &uncounted]).stdout;
    assert!(text.contains("The time of a step has changed by +50.0%"), "{text}");
}

#[test]
fn steps_that_vary_with_their_items_are_no_noise_but_items_that_vary_alone_are() {
    let run = |seed, step: fn(u64) -> (u64, u64)| {
        let mut random = fastrand::Rng::with_seed(seed);
        run_of((0..40).map(|_| step(random.u64(1..=10))))
    };
    let [old, new] = [1, 2].map(|seed| run(seed, |size| (size, 2 * size)));
    assert_eq!(exit_code(&old, &new), 0);
    let [old, new] = [1, 2].map(|seed| run(seed, |size| (size, 10)));
    assert_eq!(exit_code(&old, &new), 2);
}

/// 100 made-up steps whose lengths vary by about half, around `mean` seconds.
fn varying_run(seed: u64, mean: f64) -> String {
    let random = &mut fastrand::Rng::with_seed(seed);
    let host = Vec::from_iter((0..100).map(|_| mean * noise(random, 0.5)));
    let seconds = host.iter().sum();
    saved(state(0, 1, &totals(100, seconds, &[Timer::on_host("step", host)])))
}

#[test]
fn a_slowdown_that_noise_hides_does_not_pass_and_its_interval_holds_the_truth() {
    let pairs = (0..200).map(|seed| [varying_run(seed, 0.1), varying_run(seed + 1000, 0.11)]);
    let (mut passed, mut undecided, mut missed) = (0, Vec::new(), 0);
    for [old, new] in pairs {
        let comparison = compared(&old, &new);
        let judged = comparison.judged.unwrap();
        missed += usize::from(!(judged.least..judged.most).contains(&0.1));
        passed += usize::from(comparison.outcome(0.05) == GateOutcome::NoRegression);
        if (judged.least..judged.most).contains(&0.05) {
            assert_eq!(comparison.outcome(0.05), GateOutcome::CannotTell);
            assert_ne!(comparison.slowdown(), Some(0.0));
            undecided.push([old, new]);
        }
    }
    assert!(passed <= 2, "{passed} of 200 passed");
    assert!((3..=18).contains(&missed), "{missed} of 200 intervals of 95% miss the truth");

    let [old, new] = &undecided[0];
    let outcome = command(&["compare", old, new]);
    assert_eq!(outcome.status.code(), Some(2));
    let words = "Cannot tell: the confidence interval includes the threshold of 5%";
    assert!(outcome.stdout.contains(words), "{}", outcome.stdout);
    let data = super::command::json(&command(&["compare", "--json", old, new]));
    assert_eq!(data["outcome"], "cannot_tell");
    assert_eq!(command(&["compare", old, new, "--threshold=60"]).status.code(), Some(0));
}

#[test]
fn the_warm_up_is_in_no_figure_that_is_compared() {
    let run = |warm_up, length| run_of([(32, warm_up); 3].into_iter().chain([(32, length); 30]));
    let (old, new) = (run(1500, 20), run(700, 30));
    for (old, new, error) in [
        (old.clone(), new.clone(), 0.001),
        (as_released(&old), new.clone(), 0.03),
        (as_released(&old), as_released(&new), 0.03),
    ] {
        let comparison = compared(&old, &new);
        let on_gpu = Vec::from_iter(comparison.timers.iter().filter(|timer| timer.is_gpu_time));
        let [forward] = on_gpu[..] else { panic!("{comparison}") };
        assert_eq!(forward.name, "forward");
        assert_near(forward.seconds.old, 0.020, 0.02 * error);
        assert_near(forward.seconds.growth().unwrap(), 0.5, error);
        assert_near(comparison.slowdown().unwrap(), 0.5, 0.001);
    }
    let forward = Summary::read(&old).unwrap().timer("forward").unwrap().gpu.unwrap();
    assert_near(forward.total, 5.1, 0.001);
}

#[test]
fn runs_that_end_in_their_warm_up_or_just_after_it_do_not_pass() {
    for steps in [3, 4] {
        let [old, new] = [10, 10].map(|length| run_of(vec![(32, length); steps].into_iter()));
        assert_eq!(exit_code(&old, &new), 2, "{steps} steps");
    }
}

/// Ten seconds of a made-up service, with so many calls of so many items and milliseconds each.
fn service(seed: u64, calls: usize, items: usize, milliseconds: f64) -> String {
    let random = &mut fastrand::Rng::with_seed(seed);
    let gpu = Vec::from_iter((0..calls).map(|_| milliseconds / 1e3 * noise(random, 0.05)));
    let timer = Timer { name: "forward".into(), host: vec![1e-5; calls], gpu };
    edited(&saved(state(0, 1, &totals(0, 0.0, &[timer]))), |state| {
        state["totals"]["run_time"] = 10.into();
        state["totals"]["work"]["items"] = (calls * items).into();
    })
}

#[test]
fn a_service_is_judged_by_the_item_and_a_change_of_traffic_is_no_regression() {
    let old = service(1, 800, 32, 12.0);
    for (what, new, code) in [
        ("the same", service(2, 800, 32, 12.0), 0),
        ("twice the batch", service(3, 533, 64, 18.0), 0),
        ("half the batch", service(4, 1066, 16, 9.0), 1),
        ("slower under the same traffic", service(5, 800, 32, 14.0), 1),
        ("less traffic, or time lost outside the timers", service(6, 400, 32, 12.0), 2),
    ] {
        assert_eq!(exit_code(&old, &new), code, "{what}");
    }
}

#[test]
fn a_state_of_every_version_compares_with_a_new_one_in_both_directions() {
    let new = run_of([(32, 150); 12].into_iter());
    for version in [1, 2, 3, 4, 5, 7] {
        assert_eq!(exit_code(&fixture(version), &new), 1, "version {version}");
        assert_eq!(exit_code(&new, &fixture(version)), 0, "version {version}");
    }
    // This one is of a service, which has no steps to compare.
    assert_eq!(exit_code(&fixture(6), &new), 2);
    let later = edited(&fixture(6), |state| state["version"] = 7.into());
    assert_eq!(exit_code(&fixture(6), &later), 0);
}
