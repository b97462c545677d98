//! Whom a job's ranks wait for, and why.

use std::collections::BTreeMap;

use example_support::jobs;
use example_support::made_up::{Timer, noise, state, totals};
use tracing_gpu::{Gap, Job, Merger};

use crate::support::*;

/// 1,000 steps on 8 ranks. `phases` gives a rank's milliseconds in a step, and then it waits for the
/// last rank, in the timer `wait` if that has a name. A phase with no name is in no timer.
fn job(wait: &str, phases: impl Fn(usize, usize) -> Vec<(&'static str, f64)>) -> Job {
    let random = &mut fastrand::Rng::with_seed(3);
    let mut ranks = vec![BTreeMap::<&str, Vec<f64>>::new(); 8];
    for step in 0..1000 {
        let mut arrivals = [0.0; 8];
        for (rank, timers) in ranks.iter_mut().enumerate() {
            for (name, ms) in phases(rank, step) {
                let seconds = ms / 1e3 * noise(random, 0.01);
                timers.entry(name).or_default().push(seconds);
                arrivals[rank] += seconds;
            }
        }
        let length = arrivals.into_iter().fold(0.0, f64::max) + 0.002;
        for (timers, arrival) in ranks.iter_mut().zip(arrivals) {
            timers.entry("step").or_default().push(length);
            timers.entry(wait).or_default().push(length - arrival);
        }
    }
    let mut merger = Merger::new();
    for (rank, mut timers) in ranks.into_iter().enumerate() {
        timers.remove("");
        let seconds = timers["step"].iter().sum();
        let timers =
            timers.into_iter().map(|(name, host)| Timer { name: name.into(), host, gpu: vec![] });
        merger
            .add_bytes(state(rank, 8, &totals(1000, seconds, &Vec::from_iter(timers))).as_bytes());
    }
    let job = merger.finish();
    println!("{job}");
    job
}

fn usual(load: f64) -> Vec<(&'static str, f64)> {
    vec![("load", load), ("compute", 88.0)]
}

fn named(job: &Job) -> Vec<(u32, &str)> {
    let mut named = Vec::from_iter(job.stragglers.iter().map(|slow| (slow.rank, &*slow.phase)));
    named.sort_unstable();
    named
}

fn text(job: &Job) -> String {
    job.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}

const ANY_WAIT: [&str; 4] = ["all_reduce", "sync", "optimizer_step", ""];

#[test]
fn a_phase_that_only_one_rank_has_is_found() {
    for wait in ANY_WAIT {
        let job = job(wait, |rank, _| {
            [usual(10.0), Vec::from_iter((rank == 3).then_some(("retry_read", 100.0)))].concat()
        });
        assert_eq!(named(&job), [(3, "retry_read")], "{wait}");
        let waiting = job.waiting.as_ref().unwrap();
        assert_eq!(waiting.phases.concat(), wait);
        assert!(
            (waiting.seconds - 0.1).abs() < 0.005 && waiting.unexplained < 0.005,
            "{waiting:?}"
        );
        assert!(text(&job).ends_with(", for rank 3."));
    }
}

#[test]
fn rare_long_stalls_of_one_rank_are_found_and_those_that_all_have_are_not_blamed() {
    for wait in ANY_WAIT {
        let job = job(wait, |rank, step| {
            usual(if rank == 3 && step % 66 == 65 { 10_000.0 } else { 10.0 })
        });
        assert_eq!(named(&job), [(3, "load")], "{wait}");
    }
    let job =
        job("all_reduce", |rank, step| usual(if step % 200 == rank * 20 { 3000.0 } else { 10.0 }));
    assert_eq!((named(&job), job.waiting.as_ref().unwrap().last_rank), (vec![], None));
    assert!(text(&job).contains("is not explained. A different rank may be last"));
    assert!(!text(&job).contains("No rank stands out"));
}

#[test]
fn a_name_that_resembles_a_collectives_hides_no_rank() {
    for (wait, name) in
        ANY_WAIT.into_iter().zip(["broadcast_matmul", "barrier_option"].into_iter().cycle())
    {
        let job =
            job(wait, |rank, _| vec![("load", 10.0), (name, if rank == 3 { 180.0 } else { 80.0 })]);
        assert_eq!(named(&job), [(3, name)], "{wait}");
    }
    let slow_in =
        |name| job("all_reduce", move |rank, _| vec![(name, if rank == 3 { 180.0 } else { 80.0 })]);
    assert_eq!(named(&slow_in("wait_for_data")), [(3, "wait_for_data")]);
    let both = slow_in("all_gather_prep");
    assert_eq!(both.gaps, [Gap::Ambiguous(vec!["all_gather_prep".into(), "all_reduce".into()])]);
}

#[test]
fn a_slow_majority_is_named_if_the_wait_is_known_and_its_victims_never_are() {
    let phases = |rank, _| usual(if rank < 5 { 110.0 } else { 10.0 });
    let known = job("all_reduce", phases);
    assert_eq!(named(&known), [0, 1, 2, 3, 4].map(|rank| (rank, "load")));
    assert_near(known.stragglers[0].typical, 0.01, 0.001);
    assert!(text(&known).ends_with("in `all_reduce`, for ranks 0-4."));
    for wait in ["sync", "optimizer_step"] {
        let unknown = job(wait, phases);
        assert_eq!(unknown.gaps, [Gap::Ambiguous(vec!["load".into(), wait.into()])]);
        assert!(unknown.stragglers.is_empty() && !text(&unknown).contains("No rank stands out"));
    }
}

#[test]
fn waiting_for_time_outside_any_timer_is_reported_with_its_size() {
    let job = job("all_reduce", |rank, _| {
        [usual(10.0), vec![("", if rank == 3 { 100.0 } else { 0.0 })]].concat()
    });
    let waiting = job.waiting.as_ref().unwrap();
    assert_eq!((named(&job), waiting.last_rank), (vec![], Some(3)));
    assert_near(waiting.unexplained, 0.1, 0.005);
    assert!(text(&job).contains(
        "(50% of the job's time) in `all_reduce`, which is not explained. Rank 3 waits least"
    ));
}

#[test]
fn one_checkpoint_that_doubles_the_job_is_reported_as_waiting() {
    let job = job("all_reduce", |rank, step| {
        [usual(10.0), Vec::from_iter((rank == 0 && step == 500).then_some(("save", 100_000.0)))]
            .concat()
    });
    assert_eq!(job.waiting.as_ref().unwrap().last_rank, Some(0));
    assert!(text(&job).contains("which is not explained. Rank 0 waits least"));
}

#[test]
fn a_healthy_job_has_nothing_to_explain() {
    let job = job("all_reduce", |_, _| usual(10.0));
    assert!(job.waiting.is_none() && text(&job).ends_with(" No rank stands out."));
}

/// `cargo test of_2000_jobs -- --nocapture` prints the figures of docs/ranks.md.
#[test]
fn of_2000_jobs_with_one_clear_cause_nine_in_ten_are_right_and_no_healthy_one_is_blamed() {
    const JOBS: usize = 2000;
    let first_seed = std::env::var("FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    // Right, unclear and wrong.
    let mut counts = BTreeMap::<&str, [usize; 3]>::new();
    for (seed, made) in (first_seed..).filter_map(|seed| Some((seed, jobs::generate(seed)?))) {
        let mut merger = Merger::new();
        made.states.iter().for_each(|state| merger.add_bytes(state.as_bytes()));
        let job = merger.finish();
        let (slow, phase) = made.cause.clone().unwrap_or_default();
        let truth = Vec::from_iter(slow.iter().map(|&rank| (rank as u32, phase)));
        let outcome = match named(&job) {
            named if named == truth => 0,
            named
                if named.iter().all(|slow| truth.contains(slow))
                    && !text(&job).contains("No rank stands out") =>
            {
                1
            }
            _ => 2,
        };
        if outcome > 0 {
            println!(
                "{outcome} seed {seed}, {} of {}, wait {:?}: {truth:?}, not {:?}",
                made.fault,
                job.ranks.len(),
                made.wait,
                named(&job)
            );
        }
        counts.entry(made.fault).or_default()[outcome] += 1;
        let kind = counts
            .entry(if made.cause.is_some() { "all faults" } else { "all healthy" })
            .or_default();
        kind[outcome] += 1;
        if made.cause.is_some() && kind.iter().sum::<usize>() == JOBS {
            break;
        }
    }
    println!("right, unclear, wrong:");
    counts.iter().for_each(|(fault, counts)| println!("{counts:?} {fault}"));
    let [right, _, wrong] = counts["all faults"];
    assert!(right >= JOBS * 90 / 100 && wrong <= JOBS / 100);
    assert_eq!(counts["all healthy"][1..], [0, 0]);
}
