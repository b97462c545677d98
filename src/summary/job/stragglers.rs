//! Finds the ranks that the others wait for. docs/ranks.md has the method and its error rates.
//!
//! Steps are equally long on all ranks, so only phases can tell. Each is compared with its typical
//! rank, not with its mean: where most ranks wait, the typical rank waits too and none stands out.

use std::collections::{BTreeMap, BTreeSet};

use super::{Gap, RankSummary};
use crate::base::names::STEP;
use crate::summary::{DeviceSummary, Distribution, Summary, TimerSummary};

/// A smaller delay is within what healthy cards and hosts differ by.
const SMALLEST_SHARE: f64 = 0.05;
/// In standard deviations, both among the ranks and of the rank's own mean.
const SIGNIFICANCE: f64 = 4.0;
/// Fewer spans say nothing about their own noise.
const FEWEST_SPANS: u64 = 5;
/// The standard deviation of a normal distribution whose median absolute deviation is 1.
const SIGMA_PER_MAD: f64 = 1.4826;
/// A phase inside another explains it if it has this much of its delay.
const EXPLAINS: f64 = 0.8;
/// Also in collector-config/rules.yaml.
const COLLECTIVES: [&str; 7] =
    ["allreduce", "allgather", "reducescatter", "alltoall", "broadcast", "barrier", "recv"];

/// The ranks that have one timer, in order.
pub type Column<'a> = Vec<(&'a RankSummary, &'a TimerSummary)>;

/// A rank that holds up its [`Job`](crate::Job). Times are seconds for each step, or for the whole
/// run if it has no steps.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Straggler {
    /// Its number in the job.
    pub rank: u32,
    /// The timer that it loses most time in; of nested ones, the innermost.
    pub phase: String,
    /// Whether the times are the GPU's, and not the host's.
    pub is_gpu_time: bool,
    /// Its time in that phase.
    pub seconds: f64,
    /// The median rank's.
    pub typical: f64,
    /// The difference between the two, as a fraction of a step.
    pub score: f64,
    /// Its machine.
    pub host_name: String,
    /// Its GPUs, with their temperatures and throttling.
    pub devices: Vec<DeviceSummary>,
}

/// The lower of two middle values, so that it is a healthy rank's while half are healthy.
fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

fn steps(summary: &Summary) -> f64 {
    summary.throughput.map_or(1.0, |throughput| throughput.steps as f64)
}

fn step_length(summary: &Summary) -> f64 {
    let rate = summary.throughput.and_then(|throughput| throughput.steps_per_second);
    rate.map_or_else(|| summary.run_time / steps(summary), f64::recip)
}

fn is_collective(name: &str) -> bool {
    let letters: String = name.chars().filter(char::is_ascii_alphabetic).collect();
    let letters = letters.to_ascii_lowercase();
    COLLECTIVES.iter().any(|collective| letters.contains(collective))
}

pub fn find(
    ranks: &[RankSummary],
    columns: &BTreeMap<&str, Column<'_>>,
    waiting_phases: &[String],
) -> Result<Vec<Straggler>, Gap> {
    let Some(step) =
        median(ranks.iter().map(|r| step_length(&r.summary))).filter(|s| s.is_normal())
    else {
        return Ok(Vec::new());
    };
    let mut by_rank: BTreeMap<u32, Vec<Straggler>> = BTreeMap::new();
    for (&name, column) in columns {
        if name != STEP && !is_collective(name) && waiting_phases.iter().all(|wait| wait != name) {
            for slow in slow_in(column, step).unwrap_or_default() {
                by_rank.entry(slow.rank).or_default().push(slow);
            }
        }
    }
    let mut stragglers: Vec<_> = by_rank.into_values().filter_map(innermost).collect();
    if stragglers.len() * 2 > ranks.len() {
        let phases: BTreeSet<_> = stragglers.into_iter().map(|slow| slow.phase).collect();
        return Err(Gap::Ambiguous(phases.into_iter().collect()));
    }
    stragglers.sort_by(|a, b| b.score.total_cmp(&a.score));
    Ok(stragglers)
}

/// Without the longest span, which is often a warm-up, and whose error would hide a real delay.
/// Any other single stall adds as much error as time, so it never counts.
fn mean_and_error(spans: Distribution) -> Option<[f64; 2]> {
    let rest = spans.count.checked_sub(1).filter(|_| spans.count >= FEWEST_SPANS)? as f64;
    let mean = (spans.total - spans.max) / rest;
    let squares = spans.std_dev?.powi(2) * rest - (spans.max - spans.mean) * (spans.max - mean);
    Some([mean, (squares.max(0.0) / (rest - 1.0) / rest).sqrt()])
}

fn slow_in(column: &Column<'_>, step: f64) -> Option<Vec<Straggler>> {
    // The host time of a span on a stream is only that of its launches.
    let is_gpu_time = column.iter().filter(|(_, t)| t.gpu.is_some()).count() * 2 > column.len();
    // A rank's time for each step, and the standard error of that.
    let per_step = |&(rank, timer): &(&RankSummary, &TimerSummary)| {
        let span = mean_and_error(if is_gpu_time { timer.gpu } else { timer.host }?)?;
        let calls = timer.host?.count as f64 * timer.sampled_one_in.unwrap_or(1) as f64;
        Some(span.map(|seconds| seconds * calls / steps(&rank.summary)))
    };
    let times: Vec<_> = column.iter().filter_map(|cell| Some((cell, per_step(cell)?))).collect();
    let typical = median(times.iter().map(|(_, [seconds, _])| *seconds))?;
    let scatter = median(times.iter().map(|(_, [seconds, _])| (seconds - typical).abs()))?;
    let slow = times.into_iter().filter(|(_, [seconds, error])| {
        seconds - typical
            > (SIGNIFICANCE * error.max(scatter * SIGMA_PER_MAD)).max(SMALLEST_SHARE * step)
    });
    let straggler =
        |((rank, timer), [seconds, _]): (&(&RankSummary, &TimerSummary), [f64; 2])| Straggler {
            rank: rank.rank,
            phase: timer.name.clone(),
            is_gpu_time,
            seconds,
            typical,
            score: (seconds - typical) / step,
            host_name: rank.summary.host_name.clone(),
            devices: rank.summary.devices.clone(),
        };
    Some(slow.map(straggler).collect())
}

/// Statistics do not say what is nested, but a phase is shorter than one around it. And where a
/// GPU is slow, its host is too, wherever it waits for that GPU.
fn innermost(phases: Vec<Straggler>) -> Option<Straggler> {
    let worst = phases.iter().map(|phase| phase.score).fold(0.0, f64::max);
    let candidates = phases.into_iter().filter(|phase| phase.score >= EXPLAINS * worst);
    candidates
        .min_by(|a, b| b.is_gpu_time.cmp(&a.is_gpu_time).then(a.typical.total_cmp(&b.typical)))
}
