//! Recordings of real training jobs, merged as their ranks' saved states would be.
//!
//! They are the sample jobs of ByteDance-Seed/StragglerAnalysis; docs/ranks.md has their published causes
//! and the format of the files.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::PathBuf;

use example_support::made_up::{Timer, state, totals};
use tracing_gpu::{Job, Merger};

use crate::support::*;

const FOLDER: &str = "RANK_TRACES";

struct Recorded {
    job: Job,
    /// The recording's own, which the merger is not told.
    stages: Vec<Vec<u32>>,
    report: String,
}

fn merged(name: &str) -> Recorded {
    let folder = std::env::var_os(FOLDER);
    let folder = folder.unwrap_or_else(|| panic!("{FOLDER} must name the folder of recorded jobs"));
    let path = PathBuf::from(folder).join(format!("{name}.csv.gz"));
    let file = std::fs::File::open(&path).unwrap_or_else(|why| panic!("{path:?}: {why}"));
    let mut text = String::new();
    flate2::read::GzDecoder::new(file).read_to_string(&mut text).unwrap();

    let mut ranks = BTreeMap::<(usize, u32), BTreeMap<&str, Vec<f64>>>::new();
    let mut steps = BTreeMap::<&str, f64>::new();
    for line in text.lines().skip(1) {
        let [rank, stage, _, step, phase, start, seconds] = Vec::from_iter(line.split(','))[..]
        else {
            panic!("{path:?}: {line}")
        };
        let [start, seconds] = [start, seconds].map(|figure| figure.parse::<f64>().unwrap());
        let spans = ranks.entry((stage.parse().unwrap(), rank.parse().unwrap())).or_default();
        spans.entry(phase).or_default().push(seconds);
        let length = steps.entry(step).or_default();
        *length = length.max(start + seconds);
    }
    let world_size = ranks.keys().map(|&(_, rank)| rank as usize + 1).max().unwrap();
    let (mut merger, mut stages) = (Merger::new(), BTreeMap::<_, Vec<_>>::new());
    for ((stage, rank), spans) in ranks {
        let timers = Vec::from_iter(spans.into_iter().map(|(name, own)| Timer::on_gpu(name, own)));
        let totals = totals(steps.len(), steps.values().sum(), &timers);
        merger.add_bytes(state(rank as usize, world_size, &totals).as_bytes());
        stages.entry(stage).or_default().push(rank);
    }
    let job = merger.finish();
    println!("{name}\n{job}\n");
    let report = job.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    Recorded { job, stages: stages.into_values().collect(), report }
}

#[test]
#[ignore = "needs recordings in the folder RANK_TRACES; .ci/run runs it if they are there"]
fn rank_0_alone_explains_the_job_with_a_slow_worker() {
    let Recorded { job, stages, .. } = merged("slow-worker");
    assert_eq!(job.stages, stages);
    assert_eq!(Vec::from_iter(job.stragglers.iter().map(|slow| slow.rank)), [0]);
    assert_near(job.stragglers[0].cost, 1.0 - 1.0 / 1.97, 0.1);
    assert_eq!(job.imbalance, None);
    assert_eq!(job.waiting.unwrap().varying, 0.0);
}

#[test]
#[ignore = "needs recordings in the folder RANK_TRACES; .ci/run runs it if they are there"]
fn the_last_stage_alone_explains_the_job_with_a_slow_stage() {
    let Recorded { job, stages, .. } = merged("slow-stage");
    assert_eq!(job.stages, stages);
    assert_eq!(job.stragglers, []);
    let imbalance = job.imbalance.unwrap();
    assert_eq!(imbalance.stages, [3]);
    assert_near(imbalance.score, 1.0 - 1.0 / 1.18, 0.05);
    assert_eq!(job.waiting.map_or(0.0, |waiting| waiting.varying), 0.0);
}

#[test]
#[ignore = "needs recordings in the folder RANK_TRACES; .ci/run runs it if they are there"]
fn varying_work_and_the_last_stage_explain_the_job_with_uneven_lengths() {
    let Recorded { job, stages, report } = merged("uneven-lengths");
    assert_eq!(job.stages, stages);
    assert_eq!(job.stragglers, []);
    assert_eq!(job.imbalance.unwrap().stages, [1]);
    let waiting = job.waiting.unwrap();
    assert_eq!(waiting.varying_phases[0], "backward-compute");
    assert_eq!(waiting.last_rank, None);
    assert_eq!(report.matches("slow in").count(), 1);
}
