//! Made-up synchronous jobs of many shapes, whose stragglers are known.
//!
//! In each step every rank does its phases, and then waits for the last. The truth is found by
//! experiment: halve the faulty phase on its ranks, or even out its variation, and see what the job gains.
//! Nothing here knows how tracing-gpu finds stragglers.

use fastrand::Rng;

use crate::made_up::{Timer, noise, state, totals};
use crate::pipelines;

const STEPS: usize = 200;
/// In seconds, with whether the phase is on the GPU.
const PHASES: [(&str, f64, bool); 5] = [
    ("load", 0.010, false),
    ("broadcast_matmul", 0.015, true),
    ("forward", 0.020, true),
    ("backward", 0.050, true),
    ("retry_read", 0.0, false),
];
const COLLECTIVE: f64 = 0.008;
/// What the wait is called. The last four are a phase that hides the wait, a span that the work and the
/// collective share, and no timer at all.
const WAITS: [&str; 12] = [
    "all_reduce",
    "all_reduce",
    "all_reduce",
    "grad AllReduce",
    "reduce_scatter",
    "barrier",
    "broadcast_weights",
    "grad_sync",
    "optimizer_step",
    "backward",
    "backward",
    "",
];
/// Where the host waits for its own GPU at the end of a step.
const HOST_WAITS: [&str; 4] = ["", "", "sync", "read_loss"];
const FAULTS: [&str; 12] = [
    "healthy",
    "healthy, with background work on one rank",
    "healthy, with slow launches that the GPU hides",
    "slow launches on one rank",
    "work that varies by step",
    "one slow rank, and work that varies",
    "one slow rank",
    "one slow rank",
    "a few slow ranks",
    "a slow majority",
    "a phase that one rank has",
    "rare long stalls",
];

/// What a job would gain at least a tenth of its time from mending.
#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// These ranks are slow in this phase.
    Ranks(Vec<usize>, &'static str),
    /// This stage of a pipeline has more work in this phase.
    Stage(usize, &'static str),
    /// This phase varies by step, on all ranks.
    Variation(&'static str),
}

/// One job, after it has run.
pub struct Job {
    /// Each rank's saved state.
    pub states: Vec<String>,
    /// A healthy job has none.
    pub cause: Option<Cause>,
    /// The share of its time that it would gain if each rank's phases took their mean time in every step.
    pub lost_to_variation: f64,
    /// What was done to it.
    pub fault: &'static str,
    /// The name of the timer that its ranks wait in, if they have one.
    pub wait: &'static str,
    /// How many stages its user has to declare, if it is a pipeline whose timers do not show them.
    pub stages: Option<u32>,
}

/// By rank, phase and step.
type Times = Vec<[Vec<f64>; PHASES.len()]>;

fn step_lengths(times: &Times, factor: impl Fn(usize, usize) -> f64) -> Vec<f64> {
    let arrival = |rank: usize, step: usize| -> f64 {
        times[rank].iter().enumerate().map(|(phase, own)| own[step] * factor(rank, phase)).sum()
    };
    let length = |step| (0..times.len()).map(|rank| arrival(rank, step)).fold(0.0, f64::max);
    (0..STEPS).map(|step| length(step) + COLLECTIVE).collect()
}

/// Cards differ by 1.5% and their steps by 3%. Hosts differ by 10% and their loads by 30%, and one
/// load in 500 takes ten times as long. One rank's first `forward` stalls for 2 s.
fn healthy(random: &mut Rng, ranks: usize) -> Times {
    let rank = |_| {
        let (host, card) = (noise(random, 0.1), noise(random, 0.015));
        PHASES.map(|(_, usual, is_on_gpu)| {
            let one = |_| match is_on_gpu {
                true => card * noise(random, 0.03),
                false => {
                    host * noise(random, 0.3) * if random.u32(..500) == 0 { 10.0 } else { 1.0 }
                }
            };
            Vec::from_iter((0..STEPS).map(one).map(|factor| usual * factor))
        })
    };
    let mut times: Times = (0..ranks).map(rank).collect();
    times[random.usize(..ranks)][2][0] = 2.0;
    times
}

/// Returns `None` if the fault that was drawn has no clear effect.
pub fn generate(seed: u64) -> Option<Job> {
    let random = &mut Rng::with_seed(seed);
    if random.u32(..4) == 0 {
        return pipelines::generate(random);
    }
    let ranks = [2, 2, 4, 4, 8, 8, 8, 16, 32][random.usize(..9)];
    let (fault, wait) = (FAULTS[random.usize(..FAULTS.len())], WAITS[random.usize(..WAITS.len())]);
    let mut times = healthy(random, ranks);
    let mut slow = Vec::from_iter(0..ranks);
    random.shuffle(&mut slow);
    slow.truncate(match fault {
        "a few slow ranks" | "a slow majority" if ranks == 2 => return None,
        "a few slow ranks" => random.usize(2..=ranks / 2),
        "a slow majority" => random.usize(ranks / 2 + 1..ranks),
        _ => 1,
    });
    slow.sort_unstable();

    let is_healthy = fault.starts_with("healthy");
    let phase = match fault {
        "a phase that one rank has" => 4,
        _ if fault.contains("launches") => random.usize(2..4),
        _ => random.usize(..4),
    };
    let (varying, sigma) = (random.usize(2..4), 0.2 + 0.4 * random.f64());
    for own in times.iter_mut().filter(|_| fault.contains("varies")) {
        own[varying].iter_mut().for_each(|seconds| *seconds *= noise(random, sigma));
    }
    let only_varies = fault == "work that varies by step";
    let (delay, every) = (0.02 * 10f64.powf(random.f64()), random.usize(12..25));
    for &rank in slow.iter().filter(|_| !is_healthy && !only_varies) {
        for (step, seconds) in times[rank][phase].iter_mut().enumerate() {
            *seconds += noise(random, 0.1)
                * match fault {
                    "rare long stalls" if step % every == every - 1 => delay * every as f64,
                    "rare long stalls" => 0.0,
                    _ => delay,
                };
        }
    }

    let steps = step_lengths(&times, |_, _| 1.0);
    let gain = |changed: Vec<f64>| 1.0 - changed.iter().sum::<f64>() / steps.iter().sum::<f64>();
    let halved = |rank, own| if own == phase && slow.contains(&rank) { 0.5 } else { 1.0 };
    let mean = |spans: &Vec<f64>| vec![spans.iter().sum::<f64>() / STEPS as f64; STEPS];
    let even = Vec::from_iter(times.iter().map(|own| own.each_ref().map(mean)));
    let lost_to_variation = gain(step_lengths(&even, |_, _| 1.0));
    let (cause, lost) = match only_varies {
        true => (Cause::Variation(PHASES[varying].0), lost_to_variation),
        false => (Cause::Ranks(slow.clone(), PHASES[phase].0), gain(step_lengths(&times, halved))),
    };
    if !is_healthy && lost < 0.1 {
        return None;
    }
    let host_wait = HOST_WAITS[random.usize(..HOST_WAITS.len())];
    let state_of = |rank: usize| {
        let mut timers = timers_of(&times[rank], &steps, wait);
        let is_odd = |word: &str| rank == slow[0] && fault.contains(word);
        let name = PHASES[phase].0;
        if let Some(timer) =
            timers.iter_mut().find(|timer| is_odd("launches") && timer.name == name)
        {
            // The GPU hides launches that are quicker than its kernels, and else is idle until they come.
            let seconds = if is_healthy { 0.8 * PHASES[phase].1 } else { delay };
            timer.host.fill_with(|| seconds * noise(random, 0.1));
        }
        let rest = |step: usize| steps[step] - timers.iter().map(|own| own.host[step]).sum::<f64>();
        let rest = Vec::from_iter((0..STEPS).map(|step| rest(step).max(1e-5)));
        timers.extend((!host_wait.is_empty()).then(|| Timer::on_host(host_wait, rest)));
        timers
            .extend(is_odd("background").then(|| Timer::on_host("upload_logs", vec![0.06; STEPS])));
        timers.push(Timer::on_host("step", steps.clone()));
        let mut totals = totals(STEPS, steps.iter().sum(), &timers);
        if is_healthy && is_odd("launches") {
            // Only NVML's utilisation tells this rank from one whose GPU waits for the launches.
            let held: f64 =
                timers.iter().filter(|own| own.name == name).flat_map(|own| &own.gpu).sum();
            let card = format!(
                r#""devices":{{"GPU-0":{{"held":{held:?},"active":{held:?},"idle":0.0}}}}"#
            );
            totals = totals.replace(&format!(r#""{name}":{{"#), &format!(r#""{name}":{{{card},"#));
        }
        state(rank, ranks, &totals)
    };
    let (states, cause) = ((0..ranks).map(state_of).collect(), (!is_healthy).then_some(cause));
    Some(Job { states, cause, lost_to_variation, fault, wait, stages: None })
}

fn timers_of(own: &[Vec<f64>; PHASES.len()], steps: &[f64], wait: &str) -> Vec<Timer> {
    let timer = |name: &str, spans: Vec<f64>, is_on_gpu: bool| match is_on_gpu {
        true => Timer::on_gpu(name, spans),
        false => Timer::on_host(name, spans),
    };
    let phases = PHASES.into_iter().zip(own).filter(|(_, spans)| spans[0] > 0.0);
    let mut timers = Vec::from_iter(
        phases.map(|((name, _, is_on_gpu), spans)| timer(name, spans.clone(), is_on_gpu)),
    );
    let waits =
        (0..STEPS).map(|step| steps[step] - own.iter().map(|spans| spans[step]).sum::<f64>());
    match timers.iter_mut().find(|timer| timer.name == wait) {
        Some(shared) => shared.gpu.iter_mut().zip(waits).for_each(|(work, wait)| *work += wait),
        None if wait.is_empty() => {}
        None => timers.push(timer(wait, waits.collect(), wait != "barrier")),
    }
    timers
}
