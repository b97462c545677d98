//! Whom a job's ranks wait for, and why.

use std::collections::BTreeMap;

use example_support::jobs::{self, Cause};
use example_support::made_up::{Timer, noise, state, totals};
use example_support::pipelines::{Pipeline, scaled};
use tracing_gpu::{BlindSpot, Gap, Job, Merger};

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
    assert_eq!(job.waiting.as_ref().unwrap().varying_phases, ["load"]);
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
    assert_eq!(text(&known).matches("slow in").count(), 1);
    assert!(text(&known).contains(
        "Ranks 0-4 on node0 are slow in `load`: 110ms of host time against the usual 10.0ms"
    ));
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

fn merged(mut merger: Merger, states: impl IntoIterator<Item = String>) -> Job {
    states.into_iter().for_each(|state| merger.add_bytes(state.as_bytes()));
    let job = merger.finish();
    println!("{job}");
    job
}

/// Steps of 100 ms, in which each timer always takes its milliseconds on the host and on the GPU. `edit`
/// adds to the JSON of a rank's `backward`.
fn two_clocks(
    ranks: usize,
    timers: impl Fn(usize) -> Vec<(&'static str, f64, Option<f64>)>,
    edit: impl Fn(usize) -> String,
) -> Job {
    let timer = |(name, host, gpu): (&str, f64, Option<f64>)| Timer {
        name: name.into(),
        host: vec![host / 1e3; 100],
        gpu: gpu.map_or(Vec::new(), |gpu| vec![gpu / 1e3; 100]),
    };
    let state_of = |rank| {
        let totals = totals(100, 10.0, &Vec::from_iter(timers(rank).into_iter().map(timer)));
        let edited = format!(r#""backward":{{{}"#, edit(rank));
        state(rank, ranks, &totals.replace(r#""backward":{"#, &edited))
    };
    merged(Merger::new(), (0..ranks).map(state_of))
}

/// Rank 1's host takes 30 ms longer in the span that also has the collective.
fn late_launches(rank: usize, name: &'static str) -> Vec<(&'static str, f64, Option<f64>)> {
    let launches = if rank == 1 { 31.0 } else { 1.0 };
    vec![("load", 5.0, None), (name, launches, Some(95.0)), ("sync", 95.0 - launches, None)]
}

#[test]
fn slow_work_in_the_collectives_span_is_named_by_its_host_time() {
    for (ranks, name) in [(2, "backward"), (8, "backward"), (8, "backward_all_reduce")] {
        let job = two_clocks(ranks, |rank| late_launches(rank, name), |_| String::new());
        assert_eq!(named(&job), [(1, name)], "{ranks} ranks");
        assert!(!job.stragglers[0].is_gpu_time);
        assert_near(job.stragglers[0].score, 0.3, 1e-6);
    }
}

#[test]
fn slow_launches_are_not_blamed_if_the_gpu_was_active_or_a_collective_shows_no_waiting() {
    let active = |_| r#""devices":{"GPU-0":{"held":9.5,"active":9.4,"idle":0.1}},"#.into();
    assert_eq!(named(&two_clocks(8, |rank| late_launches(rank, "backward"), active)), []);
    let timers =
        |rank| [late_launches(rank, "backward"), vec![("all_reduce", 0.1, Some(2.0))]].concat();
    assert!(text(&two_clocks(8, timers, |_| String::new())).ends_with(" No rank stands out."));
}

#[test]
fn slow_work_around_the_collectives_timer_is_named_by_its_self_time() {
    let work = |rank| if rank == 1 { 90.0 } else { 60.0 };
    let timers =
        |rank| vec![("backward", 1.0, Some(95.0)), ("all_reduce", 0.1, Some(95.0 - work(rank)))];
    let own = |rank| format!(r#""gpu_self":{{"count":100,"total":{:?}}},"#, work(rank) / 10.0);
    let job = two_clocks(4, timers, own);
    assert_eq!(named(&job), [(1, "backward")]);
    assert_near(job.stragglers[0].score, 0.3, 1e-6);
}

#[test]
fn where_neither_clock_could_show_a_slow_rank_the_report_says_why() {
    for (name, why) in [
        ("backward", BlindSpot::HiddenWait("backward".into())),
        ("backward_all_reduce", BlindSpot::LongWait("backward_all_reduce".into())),
    ] {
        let job = two_clocks(4, |_| late_launches(0, name), |_| String::new());
        assert!(text(&job).contains(&format!("Cannot tell whether a rank is slow: {why}.")));
        assert!(!text(&job).contains("stands out"));
        assert_eq!(job.blind_spot, Some(why));
    }
    assert_eq!(two_clocks(4, |_| vec![], |_| String::new()).blind_spot, Some(BlindSpot::NoTimers));
}

#[test]
fn a_small_or_rare_collective_beside_the_one_that_holds_the_wait_does_not_clear_the_job() {
    let random = &mut fastrand::Rng::with_seed(1);
    let backward = Vec::from_iter((0..100).map(|_| 0.1 * noise(random, 0.03)));
    let state_of = |rank| {
        let loss = (0..100).map(|_| 2e-4 * noise(random, 0.3)).collect();
        let timers = [
            Timer::on_gpu("backward", backward.clone()),
            Timer::on_gpu("loss_all_reduce", loss),
            Timer::on_host("barrier", vec![0.5]),
        ];
        state(rank, 4, &totals(100, 10.0, &timers))
    };
    let job = merged(Merger::new(), (0..4).map(state_of));
    assert_eq!(job.blind_spot, Some(BlindSpot::HiddenWait("backward".into())));
}

#[test]
fn work_that_varies_on_all_ranks_together_does_not_explain_the_wait_for_one() {
    let job = job("all_reduce", |rank, step| {
        vec![("compute", [40.0, 160.0][step % 2]), ("", if rank == 3 { 40.0 } else { 0.0 })]
    });
    let waiting = job.waiting.unwrap();
    assert_eq!((waiting.varying, waiting.last_rank), (0.0, Some(3)));
}

const PIPELINE: Pipeline = Pipeline {
    stages: 4,
    replicas: 4,
    microbatches: 8,
    is_interleaved: false,
    receives: ["forward-recv", "backward-recv"],
    last_wait: "barrier",
};

/// Each rank's backward passes take `factor` times as long.
fn states(job: Pipeline, sigma: f64, factor: impl Fn(usize) -> f64) -> Vec<String> {
    job.states(&scaled(&job.work(&mut fastrand::Rng::with_seed(5), sigma), 1, factor))
}

#[test]
fn stages_are_found_from_the_timers_even_where_the_middle_ones_have_the_same() {
    let job = merged(Merger::new(), states(PIPELINE, 0.0, |_| 1.0));
    assert_eq!(job.stages, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]);
    assert_eq!(job.gaps, []);
    assert!(text(&job).contains("4 pipeline stages: ranks 0-3; ranks 4-7;"));
    assert!(text(&job).contains(" No rank stands out."));

    let interleaved = Pipeline { is_interleaved: true, replicas: 2, ..PIPELINE };
    let job = merged(Merger::new(), states(interleaved, 0.0, |_| 1.0));
    assert_eq!(job.stages, [[0, 4], [1, 5], [2, 6], [3, 7]]);

    let mut one_is_missing = states(PIPELINE, 0.0, |_| 1.0);
    one_is_missing.remove(8);
    let job = merged(Merger::new(), one_is_missing);
    assert_eq!(job.stages[1..3], [vec![4, 5, 6, 7], vec![9, 10, 11]]);
    assert!(text(&job).contains("Of the ranks that are there, none stands out."));
}

#[test]
fn stages_are_found_from_work_that_only_the_first_and_the_last_have() {
    let timers = |rank: usize| {
        let own = [("embed", 10.0), ("layers", 10.0), ("head", 40.0)][rank / 2];
        vec![
            (own.0, 0.1, Some(own.1)),
            ("blocks", 0.1, Some(50.0)),
            ("p2p", 0.1, Some(50.0 - own.1)),
        ]
    };
    let job = two_clocks(6, timers, |_| String::new());
    assert_eq!(job.stages, [[0, 1], [2, 3], [4, 5]]);
    let imbalance = job.imbalance.unwrap();
    assert_eq!((imbalance.stages, imbalance.phases), (vec![2], vec!["head".into()]));
    assert_near(imbalance.score, 0.2, 1e-6);
}

#[test]
fn a_slow_rank_is_named_and_not_the_pipeline_that_waits_for_it() {
    let job =
        merged(Merger::new(), states(PIPELINE, 0.0, |rank| if rank == 5 { 2.5 } else { 1.0 }));
    assert_eq!(named(&job), [(5, "backward")]);
    assert_eq!((&job.imbalance, &job.gaps), (&None, &vec![]));
}

#[test]
fn a_slow_stage_is_named_once_whether_stages_are_found_or_declared() {
    let same_timers = Pipeline { receives: ["p2p"; 2], ..PIPELINE };
    let listed = Merger::new().stage(0..4).stage(4..8).stage(8..12);
    for (merger, shape) in
        [(Merger::new(), PIPELINE), (Merger::new().stages(4), same_timers), (listed, same_timers)]
    {
        let job = merged(merger, states(shape, 0.0, |rank| if rank / 4 == 2 { 2.0 } else { 1.0 }));
        assert_eq!(named(&job), []);
        assert_eq!(text(&job).matches("slow in").count(), 1);
        assert!(text(&job).contains("Stage 2 (ranks 8-11) is slow in `backward`"));
        let imbalance = job.imbalance.unwrap();
        assert_near(imbalance.seconds, 0.4, 0.01);
        assert_near(imbalance.typical, 0.24, 0.01);
    }
}

#[test]
fn the_command_takes_stages_by_their_number_or_their_ranks() {
    let (folder, shape) = (scratch(), Pipeline { receives: ["p2p"; 2], ..PIPELINE });
    let states = states(shape, 0.0, |rank| if rank / 4 == 2 { 2.0 } else { 1.0 });
    for (rank, state) in states.iter().enumerate() {
        std::fs::write(folder.join(format!("{rank}.json")), state).unwrap();
    }
    let ranks = |flags: &str| {
        let arguments = ["ranks", folder.to_str().unwrap()].into_iter().chain(flags.split(' '));
        super::command::command(&Vec::from_iter(arguments))
    };
    for flags in ["--stages 4", "--stage 0-3 --stage 4,5-7 --stage 8-11"] {
        let outcome = ranks(flags);
        assert_eq!(outcome.status.code(), Some(0), "{flags}");
        assert!(outcome.stdout.contains("Stage 2 (ranks 8-11) is slow in `backward`"), "{flags}");
    }
    for (flags, complaint) in [
        ("--stages 0", "is no number of stages"),
        ("--stages 17", "only 16 of the 17 stages have a rank"),
        ("--stage 3-1", "is no list of ranks"),
        ("--stage 0-4000000000", "is no list of ranks"),
        ("--stage 0-15 --stage 99", "only 1 of the 2 stages have a rank"),
        ("--stages 2 --stage 0", "either --stages or --stage"),
    ] {
        let outcome = ranks(flags);
        assert_eq!(outcome.status.code(), Some(2), "{flags}");
        assert!(outcome.stderr.contains(complaint), "{flags}: {}", outcome.stderr);
    }
}

#[test]
fn a_stage_is_not_blamed_for_waiting_inside_its_optimizer() {
    let hidden = Pipeline { last_wait: "optimizer", ..PIPELINE };
    let job = merged(Merger::new(), states(hidden, 0.0, |_| 1.0));
    assert_eq!((job.imbalance, job.gaps), (None, vec![Gap::Ambiguous(vec!["optimizer".into()])]));
    let job = merged(Merger::new().waiting_phase("optimizer"), states(hidden, 0.0, |_| 1.0));
    assert!(text(&job).contains(" No rank stands out."));
}

#[test]
fn uneven_sequences_and_a_heavy_last_stage_are_both_found_and_no_rank_is_named() {
    let wide = Pipeline { stages: 2, replicas: 32, ..PIPELINE };
    let job = merged(Merger::new(), states(wide, 0.25, |rank| if rank >= 32 { 1.8 } else { 1.0 }));
    assert_eq!(named(&job), []);
    assert!(text(&job).contains("Stage 1, the last (ranks 32-63), is slow in `backward`"));
    assert!(text(&job).contains("comes from work that varies by step, and not from any one rank"));
    assert_eq!(job.waiting.unwrap().last_rank, None);
}

const RIGHT: usize = 0;
const UNCLEAR: usize = 1;
const WRONG: usize = 2;

/// A report is wrong if it says anything that is not so, and unclear if it leaves out some of the cause.
fn outcome(made: &jobs::Job, job: &Job) -> usize {
    let (mut ranks, mut stage, mut varying) = (Vec::new(), None, None);
    match &made.cause {
        Some(Cause::Ranks(slow, phase)) => ranks.extend(slow.iter().map(|&r| (r as u32, *phase))),
        Some(Cause::Stage(slow, phase)) => stage = Some((vec![*slow], *phase)),
        Some(Cause::Variation(phase)) => varying = Some(*phase),
        None => {}
    }
    let named_stage = job.imbalance.as_ref().map(|slow| (slow.stages.clone(), &*slow.phases[0]));
    let waiting = job.waiting.as_ref();
    let named_varying = waiting.and_then(|waiting| Some(&**waiting.varying_phases.first()?));
    let suspect = waiting.and_then(|waiting| waiting.last_rank);
    let is_whole = named(job) == ranks
        && named_stage == stage
        && (varying.is_none() || named_varying == varying);
    let is_wrong = named(job).iter().any(|slow| !ranks.contains(slow))
        || named_stage.is_some() && named_stage != stage
        || waiting
            .is_some_and(|waiting| waiting.varying / waiting.step > made.lost_to_variation + 0.05)
        || !is_whole && text(job).contains("No rank stands out")
        || text(job).contains("waits least") && ranks.iter().all(|slow| Some(slow.0) != suspect);
    if is_wrong {
        WRONG
    } else if is_whole {
        RIGHT
    } else {
        UNCLEAR
    }
}

/// `cargo test of_2000_jobs -- --nocapture` prints the figures of docs/ranks.md.
#[test]
fn of_2000_jobs_with_one_clear_cause_one_in_a_hundred_is_wrong_at_most_and_no_healthy_one_is_blamed()
 {
    const JOBS: usize = 2000;
    const TIMED: &str = "all faults, with a collective's or a transfer's timer";
    const APART: &str = "all faults, with over two ranks and no span that work and wait share";
    let first_seed = std::env::var("FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let mut counts = BTreeMap::<&str, [usize; 3]>::new();
    for (seed, made) in (first_seed..).filter_map(|seed| Some((seed, jobs::generate(seed)?))) {
        let mut merger = made.stages.into_iter().fold(Merger::new(), Merger::stages);
        made.states.iter().for_each(|state| merger.add_bytes(state.as_bytes()));
        let job = merger.finish();
        let outcome = outcome(&made, &job);
        if outcome != RIGHT {
            let (fault, ranks, wait, cause) = (made.fault, job.ranks.len(), made.wait, &made.cause);
            let report = job.to_string().rsplit("\n\n").next().unwrap().replace('\n', " ");
            println!(
                "{outcome} seed {seed}, {fault}, {ranks} ranks, wait {wait:?}, {cause:?}: {report}"
            );
        }
        let has_timer =
            !["", "forward", "backward", "optimizer_step", "grad_sync"].contains(&made.wait);
        let (is_shared, is_pair) =
            (["forward", "backward"].contains(&made.wait), job.ranks.len() == 2);
        let of_faults = [
            ("all faults", true),
            (TIMED, has_timer),
            (APART, !is_shared && !is_pair),
            ("all faults, with two ranks", is_pair),
            ("all faults, with a span that work and wait share", is_shared),
            ("all faults, in a pipeline", !job.stages.is_empty()),
        ];
        let kinds = match made.cause {
            Some(_) => Vec::from_iter(of_faults.iter().filter(|kind| kind.1).map(|kind| kind.0)),
            None => vec!["all healthy"],
        };
        for kind in kinds.into_iter().chain([made.fault]) {
            counts.entry(kind).or_default()[outcome] += 1;
        }
        if counts.get("all faults").is_some_and(|all| all.iter().sum::<usize>() == JOBS) {
            break;
        }
    }
    println!("right, unclear, wrong:");
    counts.iter().for_each(|(fault, counts)| println!("{counts:?} {fault}"));
    assert!(counts["all faults"][WRONG] <= JOBS / 100, "{:?}", counts["all faults"]);
    // In the other jobs the figures often cannot say who is slow, and neither should the report.
    for (kind, percent) in [(APART, 90), (TIMED, 95)] {
        let own = counts[kind];
        assert!(own[RIGHT] * 100 >= own.iter().sum::<usize>() * percent, "{kind}: {own:?}");
    }
    assert_eq!(counts["all healthy"][UNCLEAR..], [0, 0]);
}
