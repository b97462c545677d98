//! The ranks of a job side by side, and its stragglers.

use std::fs;

use example_support::made_up::{Late, Timer, noisy_job, state, totals};
use tracing_gpu::{Gap, Job, Merger};

use crate::support::*;

/// Ten steps of 100 ms, in which each timer always takes its milliseconds.
fn steady(rank: usize, world_size: usize, timers: &[(&str, f64)]) -> String {
    let timer = |&(name, ms): &(&str, f64)| Timer {
        name: name.into(),
        host: vec![ms / 1e3; 10],
        gpu: vec![],
    };
    state(rank, world_size, &totals(10, 1.0, &timers.iter().map(timer).collect::<Vec<_>>()))
}

fn merged(mut merger: Merger, states: impl IntoIterator<Item = String>) -> Job {
    states.into_iter().for_each(|state| merger.add_bytes(state.as_bytes()));
    merger.finish()
}

fn named(job: &Job) -> Vec<(u32, &str)> {
    job.stragglers.iter().map(|slow| (slow.rank, &*slow.phase)).collect()
}

fn gaps(job: &Job) -> Vec<String> {
    job.gaps.iter().map(Gap::to_string).collect()
}

#[test]
fn ranks_merge_by_name_and_what_is_missing_is_reported() {
    let states = [steady(1, 3, &[("a", 3.0), ("c", 5.0)]), steady(0, 3, &[("a", 1.0), ("b", 2.0)])];
    let job = merged(Merger::new(), states);
    let [a, b, c] = ["a", "b", "c"].map(|name| job.timer(name).unwrap().host.clone().unwrap());
    assert_eq!((a.ranks, a.min_rank, a.max_rank), (2, 0, 1));
    assert_eq!((b.ranks, b.max_rank, c.ranks, c.min_rank), (1, 0, 1, 1));
    [(a.sum, 0.04), (a.mean, 0.02), (a.min, 0.01), (a.max, 0.03)]
        .into_iter()
        .for_each(|(x, y)| assert_near(x, y, 1e-12));
    assert_eq!(job.items_per_second, Some(640.0));
    assert_eq!(
        gaps(&job),
        ["there is no state of rank 2", "`b` is only on rank 0", "`c` is only on rank 1"]
    );
}

#[test]
fn quantiles_and_the_tail_share_are_verls() {
    let figures = [4.0, 9.0, 1.0, 9.0, 2.0, 3.0, 5.0, 6.0, 7.0, 8.0, 30.0];
    let job = merged(Merger::new(), (0..11).map(|rank| steady(rank, 11, &[("a", figures[rank])])));
    let spread = job.across(|rank| Some((rank.timer("a")?.host?.mean * 1e3).round())).unwrap();
    assert_eq!([0.0, 0.5, 0.9, 1.0].map(|q| spread.quantile(q)), [1.0, 6.0, 9.0, 30.0]);
    assert_near(spread.quantile(0.95), 19.5, 1e-9);
    // At 20% the threshold is 9, which two ranks equal and are not above.
    assert_eq!([10.0, 20.0, 30.0, 0.0].map(|k| spread.tail_share(k) * 11.0), [1.0, 1.0, 3.0, 0.0]);
    assert_near(spread.std_dev.unwrap(), 7.902819222, 1e-6);
    assert!(job.across(|_| Some(f64::NAN)).is_none());

    let spans = job.timer("a").unwrap().host_spans.unwrap();
    assert_eq!((spans.count, spans.max), (110, 0.03));
    assert_near(spans.median, 0.006, 0.00006);
}

#[test]
fn duplicate_damaged_padded_and_foreign_states_cost_only_themselves() {
    let one = |rank, world_size, ms| steady(rank, world_size, &[("a", ms)]);
    let states = [
        one(0, 8, 1.0) + "\0\0\0",
        one(0, 8, 99.0),
        one(1, 8, 1.0)[..100].into(),
        "\0\0".into(),
        one(4, 4_000_000_000, 1.0),
    ];
    let job = merged(Merger::new(), states);
    assert_eq!(
        job.timer("a").unwrap().host_spans.map(|all| (all.count, all.max)),
        Some((20, 0.001))
    );
    let expected = [
        "state 1 is left out: there is a rank 0 already",
        "state 2 is left out: it is truncated after 100 bytes",
        "state 3 is left out: it is empty",
        "the states have different world sizes: [8, 4000000000]",
        "there is no state of ranks 1-3, 5-3999999999",
    ];
    assert_eq!(gaps(&job), expected);
    assert!(Merger::new().finish().to_string().contains("too few ranks"));
}

#[test]
fn a_state_from_before_ranks_merges_under_the_number_in_its_name() {
    let path = scratch().join("run7-rank-1.json");
    fs::copy(repository().join("tests/fixtures/state-v1.json"), &path).unwrap();
    let mut merger = Merger::new();
    merger.add_files([&path, &path.with_file_name("absent.json")]);
    let job = merger.finish();
    assert!(job.ranks[0].rank == 1 && !job.timers.is_empty());
    assert!(matches!(
        job.gaps[..],
        [Gap::NoRank { rank: 1, .. }, Gap::Unreadable { .. }, Gap::MissingRanks(_)]
    ));
}

#[test]
fn noisy_jobs_name_their_late_rank_and_healthy_ones_nobody() {
    for (ranks, seeds) in [(8, 0..12), (64, 12..15), (1024, 15..16)] {
        for seed in seeds {
            assert_eq!(named(&merged(Merger::new(), noisy_job(seed, ranks, &[]))), []);
            let phase = ["load", "forward", "backward"][seed as usize % 3];
            let late = Late { rank: seed as usize * 37 % ranks, phase, seconds: 0.025 };
            let job = merged(Merger::new(), noisy_job(seed, ranks, &[late]));
            assert_eq!(named(&job), [(late.rank as u32, phase)], "seed {seed}");
            let slow = &job.stragglers[0];
            assert_near(slow.seconds - slow.typical, 0.025, 0.005);
            assert_eq!(
                (slow.is_gpu_time, &slow.host_name),
                (phase != "load", &format!("node{}", late.rank / 8))
            );
        }
    }
}

#[test]
fn several_stragglers_come_worst_first_each_in_its_innermost_phase() {
    let rank = |rank| {
        let (load, attention) =
            (if rank == 5 { 15.0 } else { 5.0 }, if rank == 2 { 40.0 } else { 10.0 });
        let wait = 60.0 - load - attention;
        steady(
            rank,
            8,
            &[
                ("load", load),
                ("forward", attention + 20.0),
                ("attention", attention),
                ("sync", wait),
            ],
        )
    };
    let job = merged(Merger::new(), (0..8).map(rank));
    assert_eq!(named(&job), [(2, "attention"), (5, "load")]);
    assert_near(job.stragglers[0].score, 0.3, 1e-9);
}

#[test]
fn a_rank_that_waits_is_not_blamed() {
    let job = |merger, wait: &str, loads: &[f64]| {
        let rank =
            |(rank, &load)| steady(rank, loads.len(), &[("load", load), (wait, 60.0 - load)]);
        merged(merger, loads.iter().enumerate().map(rank))
    };
    let declared = || Merger::new().waiting_phase("sync");
    let (one_is_quick, the_rest) = ([55.0, 5.0, 55.0, 55.0], [0, 2, 3].map(|rank| (rank, "load")));
    assert_eq!(named(&job(Merger::new(), "grad AllReduce", &one_is_quick)), the_rest);
    assert_eq!(named(&job(declared(), "sync", &one_is_quick)), the_rest);
    assert_eq!(named(&job(Merger::new(), "sync", &one_is_quick)), []);
    assert_eq!(named(&job(declared(), "sync", &[5.0, 55.0])), [(1, "load")]);
    assert_eq!(
        named(&job(declared(), "sync", &[5.0, 55.0, 5.0, 45.0])),
        [(1, "load"), (3, "load")]
    );

    let undeclared = job(Merger::new(), "sync", &[5.0, 55.0]);
    assert_eq!(
        (named(&undeclared), &undeclared.gaps),
        (vec![], &vec![Gap::Ambiguous(vec!["load".into(), "sync".into()])])
    );
    assert!(!undeclared.to_string().contains("No rank stands out"));
}

#[test]
fn missing_ranks_are_not_hidden_behind_many_lesser_gaps() {
    let mut merger = Merger::new();
    (0..30).for_each(|_| merger.add_bytes(b"torn"));
    let report = merged(merger, [0, 1].map(|rank| steady(rank, 3, &[("load", 5.0)]))).to_string();
    assert!(report.contains("there is no state of rank 2") && report.contains("and 11 more"));
}

#[test]
fn the_report_of_a_folder_gives_the_slow_ranks_card_with_its_heat_and_throttling() {
    let folder = scratch();
    for (rank, settings) in ["", "", "temperature.0=91,throttle.0=32", ""].into_iter().enumerate() {
        let program = Program::new().without_export().sim(settings).env("RANK", rank.to_string());
        program.run_case(folder.to_str().unwrap(), |folder| {
            let (telemetry, gpu) = (init(), Gpu::new());
            let rank = telemetry.rank().unwrap().rank;
            eventually("a reading", || telemetry.summary().devices.first()?.throttled.clone());
            gpu.hold();
            for n in 1..=10 {
                let _step = telemetry.step(n);
                gpu.timed("back\u{1b}ward", ms(if rank == 2 { 30 } else { 10 }));
                sleep(ms(5));
            }
            sim::release();
            assert!(telemetry.flush(AMPLE));
            telemetry.save_state(format!("{folder}/{}.json", 9 - rank)).unwrap();
        });
    }
    let run = |folder: &str| Program::new().may_fail().run_binary(example("stragglers"), &[folder]);
    let report = run(folder.to_str().unwrap()).stdout;
    assert!(report.lines().all(|line| line.chars().count() <= 100));
    let report = report.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "Rank 2 on ",
        r"is slow in `back\u{1b}ward`: 30.0ms of GPU time against the usual 10.0ms",
        "91 °C on average",
        "throttled by software_thermal 100% of the time",
    ] {
        assert!(report.contains(part), "{part}");
    }
    let empty = run(scratch().to_str().unwrap());
    assert!(!empty.status.success() && empty.stderr.contains("has no state file"));
}

#[test]
fn ranks_that_all_load_rank_0s_state_are_judged_on_their_own_steps() {
    let folder = scratch();
    let history = [("load", 0.005), ("sync", 0.045)].map(|(name, time)| Timer {
        name: name.into(),
        host: vec![time; 1000],
        gpu: vec![],
    });
    fs::write(folder.join("checkpoint"), state(0, 4, &totals(1000, 50.0, &history))).unwrap();
    // Since the resume, rank 2 takes 150 ms more to load, in steps of 200 ms.
    side_by_side(&["0", "1", "2", "3"], |rank| {
        let program = Program::new().without_export().env("RANK", rank).env("WORLD_SIZE", "4");
        program.env("FOLDER", &folder).run_case(rank, |rank| {
            let folder = std::path::PathBuf::from(std::env::var("FOLDER").unwrap());
            let (telemetry, load) = (init(), if rank == "2" { 160 } else { 10 });
            telemetry.load_state(folder.join("checkpoint")).unwrap();
            for n in 1001..=1020 {
                let _step = telemetry.step(n);
                info_span!("load").in_scope(|| sleep(ms(load)));
                info_span!("sync").in_scope(|| sleep(ms(200 - load)));
            }
            assert_eq!(telemetry.summary().throughput.unwrap().steps, 1020);
            telemetry.save_state(folder.join(format!("{rank}.json"))).unwrap();
        });
    });
    let mut merger = Merger::new().waiting_phase("sync");
    merger.add_files((0..4).map(|rank| folder.join(format!("{rank}.json"))));
    let job = merger.finish();
    assert_eq!((named(&job), &job.gaps[..]), (vec![(2, "load")], &[Gap::SharedHistory][..]));
    assert_near(job.stragglers[0].score, 0.75, 0.1);
}

#[test]
fn real_states_name_the_rank_whose_host_is_late_in_the_collectives_span() {
    let folder = scratch();
    // Rank 2 launches 60 ms late, and the others' collective runs on their GPUs for that much longer.
    side_by_side(&["0", "1", "2", "3"], |rank| {
        let program = Program::new().without_export().env("RANK", rank).env("WORLD_SIZE", "4");
        program.env("FOLDER", &folder).run_case(rank, |rank| {
            let (telemetry, gpu, late) = (init(), Gpu::new(), if rank == "2" { 60 } else { 0 });
            for n in 1..=20 {
                let _step = telemetry.step(n);
                info_span!("backward", gpu.stream = gpu.id()).in_scope(|| {
                    sleep(ms(late));
                    gpu.launch(ms(150 - late));
                });
                info_span!("read_loss").in_scope(|| gpu.cuda.synchronize().unwrap());
            }
            assert!(telemetry.flush(AMPLE));
            telemetry
                .save_state(format!("{}/{rank}.json", std::env::var("FOLDER").unwrap()))
                .unwrap();
        });
    });
    let mut merger = Merger::new();
    merger.add_files((0..4).map(|rank| folder.join(format!("{rank}.json"))));
    let job = merger.finish();
    assert_eq!(named(&job), [(2, "backward")], "{job}");
    assert!(!job.stragglers[0].is_gpu_time, "{job}");
}
