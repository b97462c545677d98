//! The judge on generated loops, in virtual time. `tests/behaviour/analysis/generated_loops.rs` runs
//! some of the same loops through the layer and the simulated driver. These are unit tests of
//! `src/analysis/verdict`, which includes this folder.
//!
//! The loops have loaders in the step, between steps or on threads; copies; layers, graph replays
//! or many small launches; worker threads; side streams that wait or overlap; run-ahead or reads;
//! checkpoints; unrelated threads and streams; and batches of varying size. The *sloppy* ones also
//! have waits and loading inside GPU spans, a span around the whole step, forgotten streams,
//! launch-bound phases at any utilisation, and two cards. Host times vary by 1–30%, and GPU times by
//! 0.1–5%. Events have up to 95 µs of error.
//!
//! The truth comes from a model that shares no code with the verdict: each phase in turn is
//! shortened by 30%. A loop has a clear cause if one phase gains 9% of the time, and twice what any
//! other gains. *Right* means the side, the span and every reason that is given.

mod observer;
mod score;

use example_support::loops::{WARM_UP, generate, generate_sloppy};
use fastrand::Rng;

use self::observer::judge;
use self::score::Score;
use super::*;
use crate::analysis::names::NameId;

const LOOPS: usize = 2000;

/// `cargo test --lib known_truth -- --nocapture` prints the figures of docs/diagnosis.md.
#[test]
fn of_2000_tidy_loops_with_one_clear_cause_nine_in_ten_are_right_and_hardly_any_wrong() {
    let Score { right, wrong, .. } = Score::of(false, LOOPS);
    assert!(right >= LOOPS * 90 / 100, "{right} are right");
    assert!(wrong <= LOOPS / 100, "{wrong} are wrong");
}

#[test]
fn of_2000_sloppy_loops_with_one_clear_cause_four_in_ten_are_right_and_hardly_any_wrong() {
    let Score { right, wrong, .. } = Score::of(true, LOOPS);
    assert!(right >= LOOPS * 40 / 100, "{right} are right");
    assert!(wrong <= LOOPS / 100, "{wrong} are wrong");
}

#[test]
fn the_time_of_any_loop_is_covered_once_however_often_it_is_weighed() {
    for seed in 0..40 {
        let steps = [3, 30, 1500][seed as usize % 3];
        let generate = if seed < 20 { generate } else { generate_sloppy };
        let run = generate(seed, steps, [0.02, 0.0005][seed as usize % 2]).run();
        let (evidence, verdict) = judge(&run, seed >= 20, seed);
        let shares: f64 = verdict.shares.iter().map(|s| s.gpu + s.host + s.either).sum();
        assert!(evidence.is_sound() && (shares - 1.0).abs() < 1e-6, "seed {seed}: {verdict:?}");
        assert_eq!(
            (verdict.steps as usize, verdict.left_out),
            (steps - WARM_UP, 0.0),
            "seed {seed}"
        );
        if steps == 1500 {
            assert!((verdict.seconds / run.seconds() - 1.0).abs() < 0.02, "seed {seed}: {verdict}");
        }
    }
}

/// Steps of about 30 ms whose kernel is launched by a worker, on a machine that wakes its threads
/// late. The step waits either for the kernel, or only for its launch and then works for longer.
fn verdict_on_a_workers_launch(seed: u64, awaits_kernel: bool) -> Verdict {
    let (mut judge, mut random, mut now) = (Judge::default(), Rng::with_seed(seed), 0.0);
    let [to_wake, to_finish] = [(); 2].map(|()| 30e-6 * 60f64.powf(random.f64()));
    let stream = (0, None);
    judge.expect_steps();
    // The clocks are matched afresh half way through.
    let errors = [(); 2].map(|()| (random.f64() - 0.5) * 160e-6);
    for step in 0..20 {
        let mut delay = |mean: f64| -mean * (1.0 - random.f64()).ln();
        let (began, launched) = (now, now + 200e-6 + delay(to_wake));
        let (exited, finish) = (launched + delay(30e-6), 1e-3 + delay(to_finish));
        let kernel = if awaits_kernel { 30e-3 } else { 30e-3 - delay(2e-3).min(20e-3) };
        now = launched + 30e-3 + finish;

        let ran = launched..launched + kernel + errors[step / 10];
        let device = Some(OnDevice { stream, ordinal: 0, ran, throttle: None });
        let on_host = Entry::on_host(NameId::new(1), Lane::Thread(1), 0, launched..exited);
        judge.add(Record::Entry(Entry { device, ..on_host }));
        judge.add(Record::Entry(Entry::on_host(NameId::new(0), Lane::Loop, 0, began..now)));
        judge.add(Record::Step(CompletedStep {
            thread: Some(0),
            last_lane: Lane::Loop,
            completed: now,
            windows: std::iter::once(began..now).collect(),
            overlaps: false,
            is_unfinished: false,
        }));
    }
    let names = ["step".into(), "infer".into()];
    Verdict::of(&judge.evidence(None, &Union::default(), &names)).unwrap()
}

#[test]
fn a_wait_for_a_workers_kernel_is_told_from_a_wait_for_its_launch() {
    for (awaits_kernel, truth, fewest_right, most_wrong) in
        [(true, Bound::Gpu, 990, 5), (false, Bound::Host, 950, 15)]
    {
        let verdict = |seed| verdict_on_a_workers_launch(seed, awaits_kernel).bound;
        let bounds = Vec::from_iter((0..1000).map(verdict));
        let count = |wanted| bounds.iter().filter(|&&bound| bound == wanted).count();
        let (right, wrong) = (count(truth), 1000 - count(truth) - count(Bound::Unclear));
        assert!(right >= fewest_right && wrong <= most_wrong, "{truth:?}: {right}, {wrong} wrong");
    }
}
