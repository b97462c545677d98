//! Made-up synchronous jobs of many shapes, whose stragglers are known.
//!
//! In each step every rank does its phases, and then waits for the last. The truth is found by
//! experiment: halve the faulty phase on its ranks, and see what the job gains.
//! Nothing here knows how tracing-gpu finds stragglers.

use fastrand::Rng;

use crate::made_up::{Timer, noise, state, totals};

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
/// What the wait is called. The last two are a phase that hides the wait, and no timer at all.
const WAITS: [&str; 10] = [
    "all_reduce",
    "all_reduce",
    "all_reduce",
    "grad AllReduce",
    "reduce_scatter",
    "barrier",
    "broadcast_weights",
    "grad_sync",
    "optimizer_step",
    "",
];
const FAULTS: [&str; 8] = [
    "healthy",
    "healthy, with background work on one rank",
    "one slow rank",
    "one slow rank",
    "a few slow ranks",
    "a slow majority",
    "a phase that one rank has",
    "rare long stalls",
];

/// One job, after it has run.
pub struct Job {
    /// Each rank's saved state.
    pub states: Vec<String>,
    /// The ranks and the phase whose shortening gains at least a tenth of the time. For a healthy job
    /// there is none.
    pub cause: Option<(Vec<usize>, &'static str)>,
    /// What was done to it.
    pub fault: &'static str,
    /// The name of the timer that its ranks wait in, if they have one.
    pub wait: &'static str,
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
    let ranks = [4, 4, 8, 8, 8, 16, 32][random.usize(..7)];
    let (fault, wait) = (FAULTS[random.usize(..FAULTS.len())], WAITS[random.usize(..WAITS.len())]);
    let mut times = healthy(random, ranks);
    let mut slow = Vec::from_iter(0..ranks);
    random.shuffle(&mut slow);
    slow.truncate(match fault {
        "a few slow ranks" => random.usize(2..=ranks / 2),
        "a slow majority" => random.usize(ranks / 2 + 1..ranks),
        _ => 1,
    });
    slow.sort_unstable();

    let is_healthy = fault.starts_with("healthy");
    let phase = if fault == "a phase that one rank has" { 4 } else { random.usize(..4) };
    let (delay, every) = (0.02 * 10f64.powf(random.f64()), random.usize(12..25));
    for &rank in slow.iter().filter(|_| !is_healthy) {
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
    let gain = |shortened: usize| {
        let factor =
            |rank, phase| if phase == shortened && slow.contains(&rank) { 0.5 } else { 1.0 };
        1.0 - step_lengths(&times, factor).iter().sum::<f64>() / steps.iter().sum::<f64>()
    };
    if !is_healthy && gain(phase) < 0.1 {
        return None;
    }
    let background = (fault.contains("background")).then_some((slow[0], 0.06));
    let states = (0..ranks).map(|rank| state_of(rank, &times, &steps, wait, background)).collect();
    Some(Job { states, cause: (!is_healthy).then_some((slow, PHASES[phase].0)), fault, wait })
}

fn state_of(
    rank: usize,
    times: &Times,
    steps: &[f64],
    wait: &str,
    background: Option<(usize, f64)>,
) -> String {
    let timer = |name: &str, spans: Vec<f64>, is_on_gpu: bool| match is_on_gpu {
        true => Timer { name: name.into(), host: vec![1e-4; spans.len()], gpu: spans },
        false => Timer { name: name.into(), host: spans, gpu: Vec::new() },
    };
    let own = &times[rank];
    let mut timers = vec![timer("step", steps.to_vec(), false)];
    for ((name, _, is_on_gpu), spans) in
        PHASES.into_iter().zip(own).filter(|(_, spans)| spans[0] > 0.0)
    {
        timers.push(timer(name, spans.clone(), is_on_gpu));
    }
    let waits =
        (0..STEPS).map(|step| steps[step] - own.iter().map(|spans| spans[step]).sum::<f64>());
    timers.extend((!wait.is_empty()).then(|| timer(wait, waits.collect(), wait != "barrier")));
    if let Some((_, seconds)) = background.filter(|&(only, _)| only == rank) {
        timers.push(timer("upload_logs", vec![seconds; STEPS], false));
    }
    state(rank, times.len(), &totals(STEPS, steps.iter().sum(), &timers))
}
