//! The judge on generated loops, in virtual time. `tests/behaviour/analysis/verdict.rs` runs some of the same
//! loops through the layer and the simulated driver.
//!
//! The loops have loaders in the step, between steps or on threads; copies; layers, graph replays
//! or many small launches; worker threads; side streams that wait or overlap; run-ahead or reads;
//! checkpoints; unrelated threads and streams; and batches of varying size. Host times vary by
//! 1–30%, and GPU times by 0.1–5%. Events have up to 95 µs of error, and one machine in four has no
//! NVML.
//!
//! The truth comes from a model that shares no code with the verdict: each phase in turn is
//! shortened by 30%. A loop counts if one phase gains 9% of the time, and twice what any other
//! gains. *Right* means both the side and the span.

use std::collections::BTreeMap;
use std::sync::Arc;

use example_support::loops::{Run, WARM_UP, generate};
use fastrand::Rng;

use super::*;
use crate::analysis::names::NameId;
use crate::analysis::pace::{Pace, StepTimes};

/// What the judge would be told of `run`, each record with the time at which it would be told.
fn observe(run: &Run, random: &mut Rng, names: &mut Vec<Arc<str>>) -> Vec<(f64, Record)> {
    let mut id = |name: &str| {
        let known = names.iter().position(|known| **known == *name);
        NameId::new(known.unwrap_or_else(|| (names.push(name.into()), names.len() - 1).1))
    };
    // Each second has an anchor with an error of its own, and each event some noise.
    let (seed, noise) = (random.u64(..1 << 32), 30e-6 * random.f64());
    let mut place = |at: f64| {
        at + (Rng::with_seed(seed + at as u64).f64() - 0.5) * 160e-6 + (random.f64() - 0.5) * noise
    };
    let entries = Vec::from_iter(run.spans.iter().map(|span| {
        let device = span.device.clone().map(|(stream, ran)| {
            let start = place(ran.start).max(span.host.start);
            let ran = start..place(ran.end).max(start);
            OnDevice { stream: (stream as i64, None), ordinal: 0, ran, throttle: None }
        });
        let (thread, depth) = (Lane::Thread(span.thread), span.depth as u16 + 1);
        Entry { name: id(span.name), thread, depth, host: span.host.clone(), device }
    }));

    let (mut records, mut completions) = (Vec::new(), Vec::new());
    for (number, step) in run.steps.iter().enumerate() {
        let own = entries[step.spans.clone()].iter().filter(|e| e.thread == Lane::Thread(0));
        let ends = own.filter_map(|entry| entry.device.as_ref());
        let ends = ends.map(|device| (device.ran.end, Lane::Stream(device.stream)));
        let last = ends.chain([(step.host.end, Lane::Loop)]).max_by(|a, b| a.0.total_cmp(&b.0));
        completions.push((last.unwrap(), number, step.host.clone()));
        let (name, host) = (id("step"), step.host.clone());
        let entry = Entry { name, thread: Lane::Loop, depth: 0, host, device: None };
        records.push((step.host.end, Record::Entry(entry)));
    }
    completions.sort_by(|a, b| a.0.0.total_cmp(&b.0.0));
    let mut pace = Pace::new(0);
    for ((completed, last_lane), number, host) in completions {
        let times = StepTimes { began: host.start, ended: host.end, completed };
        let windows = pace.complete_step(&times, |_| Union::default()).unwrap();
        let (overlaps, is_unfinished) = (false, false);
        let step = CompletedStep {
            thread: Some(0),
            last_lane,
            completed,
            windows,
            overlaps,
            is_unfinished,
        };
        records.extend((number >= WARM_UP).then_some((completed + 0.02, Record::Step(step))));
    }
    records.extend(entries.into_iter().map(|entry| (entry.end() + 0.02, Record::Entry(entry))));

    // One machine in four has no NVML.
    let (kernels, has_nvml) = (Union::from_iter(run.kernels.iter().cloned()), random.u8(..4) > 0);
    for at in (1..run.steps.last().unwrap().completed as u32).filter(|_| has_nvml).map(f64::from) {
        records
            .push((at, Record::Utilization { at, fraction: kernels.seconds_within(at - 1.0..at) }));
    }
    records.sort_by(|a, b| a.0.total_cmp(&b.0));
    records
}

fn judge(run: &Run, seed: u64) -> (Evidence, Verdict) {
    let (mut judge, mut names, no_pauses) = (Judge::default(), Vec::new(), Union::default());
    judge.expect_steps();
    for (now, record) in observe(run, &mut Rng::with_seed(seed), &mut names) {
        judge.add(record);
        judge.weigh_if_due(now, &no_pauses, &names);
    }
    let evidence = judge.evidence(None, &no_pauses, &names);
    let verdict = Verdict::of(&evidence).unwrap();
    (evidence, verdict)
}

/// `cargo test --lib known_truth -- --nocapture` prints the figures of docs/diagnosis.md.
#[test]
fn of_2000_loops_with_one_clear_cause_nine_in_ten_are_right_and_hardly_any_wrong() {
    const LOOPS: usize = 2000;
    let first_seed = std::env::var("FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let clear = (first_seed..).filter_map(|seed| {
        let program =
            generate(seed, if seed % 25 == 0 { 600 } else { 40 + seed as usize % 60 }, 0.02);
        Some((program.clear_cause()?, seed, program))
    });
    // Right, unclear and wrong, in all and for each feature.
    let mut counts = BTreeMap::<&str, [usize; 3]>::new();
    for (cause, seed, program) in clear.take(LOOPS) {
        let (_, verdict) = judge(&program.run(), seed);
        let bound = if cause.is_on_gpu { Bound::Gpu } else { Bound::Host };
        let outcome = match (verdict.bound, verdict.span.as_deref()) {
            named if named == (bound, cause.span) => 0,
            (Bound::Unclear, _) => 1,
            _ => 2,
        };
        if outcome > 0 {
            println!("seed {seed}, {:?}: the cause is {cause:?}\n  {verdict}", program.features);
        }
        for feature in program.features.into_iter().chain(["all loops"]) {
            counts.entry(feature).or_default()[outcome] += 1;
        }
    }
    println!("right, unclear, wrong:");
    counts.iter().for_each(|(feature, counts)| println!("{counts:?} {feature}"));
    let [right, _, wrong] = counts["all loops"];
    assert!(right >= LOOPS * 90 / 100 && wrong <= LOOPS / 100);
}

#[test]
fn the_time_of_any_loop_is_covered_once_however_often_it_is_weighed() {
    for seed in 0..40 {
        let steps = [3, 30, 1500][seed as usize % 3];
        let run = generate(seed, steps, [0.02, 0.0005][seed as usize % 2]).run();
        let (evidence, verdict) = judge(&run, seed);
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
        let (name, host) = (NameId::new(1), launched..exited);
        judge.add(Record::Entry(Entry { name, thread: Lane::Thread(1), depth: 0, host, device }));
        let (name, host) = (NameId::new(0), began..now);
        judge.add(Record::Entry(Entry { name, thread: Lane::Loop, depth: 0, host, device: None }));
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
