//! Made-up jobs with pipeline stages, for [`jobs`](crate::jobs).
//!
//! Each replica of the model sends its microbatches through the stages on the 1F1B schedule. Then the ranks
//! of each stage all-reduce their gradients, and all ranks wait for each other before the next step.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::jobs::{Cause, Job};
use crate::made_up::{Timer, noise, state, totals};

const STEPS: usize = 40;
/// With the seconds that each takes for a microbatch.
const PASSES: [(&str, f64); 2] = [("forward", 0.010), ("backward", 0.020)];
const TRANSFER: f64 = 0.0002;
const COLLECTIVE: f64 = 0.008;
const OPTIMIZER: f64 = 0.004;
/// The timers in which a stage waits for the input of each pass. With the third, all stages have the same
/// timers, and with the last, the wait is inside the pass.
const RECEIVES: [[&str; 2]; 4] = [
    ["forward-recv", "backward-recv"],
    ["recv_activations", "recv_grads"],
    ["p2p", "p2p"],
    ["forward", "backward"],
];
/// The timer in which a stage waits for the others to finish the step.
const LAST_WAITS: [&str; 3] = ["barrier", "optimizer", ""];
const FAULTS: [&str; 5] = [
    "healthy pipeline",
    "a slow rank in a pipeline",
    "a slow rank in a pipeline",
    "a slow stage",
    "work that varies by step in a pipeline",
];

/// The shape of a job, and the names of its waits.
#[derive(Clone, Copy)]
pub struct Pipeline {
    /// At least 2.
    pub stages: usize,
    /// The ranks of each stage.
    pub replicas: usize,
    /// In each step.
    pub microbatches: usize,
    /// Whether consecutive ranks are one replica's stages, and not one stage's replicas.
    pub is_interleaved: bool,
    /// The timers in which a stage waits for the input of the forward and of the backward pass.
    pub receives: [&'static str; 2],
    /// The timer in which it waits for the other stages at the end of a step, if any.
    pub last_wait: &'static str,
}

/// The seconds of both passes, by rank and then by the microbatches of all steps.
pub type Work = Vec<Vec<[f64; 2]>>;
type Spans = BTreeMap<&'static str, Vec<f64>>;

impl Pipeline {
    fn rank(self, stage: usize, replica: usize) -> usize {
        if self.is_interleaved {
            replica * self.stages + stage
        } else {
            stage * self.replicas + replica
        }
    }

    fn stage_and_replica(self, rank: usize) -> (usize, usize) {
        match self.is_interleaved {
            true => (rank % self.stages, rank / self.stages),
            false => (rank / self.replicas, rank % self.replicas),
        }
    }

    /// Cards differ by 1.5% and their passes by 3%. The sequences of a replica's steps differ by `sigma`,
    /// and those of a step's microbatches by as much again.
    pub fn work(self, random: &mut Rng, sigma: f64) -> Work {
        let mut lengths = vec![Vec::new(); self.replicas];
        for replica in (0..STEPS).flat_map(|_| 0..self.replicas) {
            let step = noise(random, sigma / 2.0);
            lengths[replica].extend((0..self.microbatches).map(|_| step * noise(random, sigma)));
        }
        let of_rank = |rank| {
            let (card, own) = (noise(random, 0.015), &lengths[self.stage_and_replica(rank).1]);
            let passes =
                |length: &f64| PASSES.map(|(_, usual)| usual * length * card * noise(random, 0.03));
            own.iter().map(passes).collect()
        };
        (0..self.stages * self.replicas).map(of_rank).collect()
    }

    /// A stage's passes in their order, each with its microbatch.
    fn schedule(self, stage: usize) -> Vec<(usize, usize)> {
        let (all, ahead) = (self.microbatches, self.stages - 1 - stage);
        let turn = |n: usize| [(n < all).then_some((0, n)), n.checked_sub(ahead).map(|n| (1, n))];
        (0..all + ahead).flat_map(turn).flatten().collect()
    }

    /// Runs one replica's passes of a step, and writes when each of its ranks is done into `clocks`.
    fn run_passes(
        self,
        work: &Work,
        step: usize,
        replica: usize,
        clocks: &mut [f64],
        spans: &mut [Spans],
    ) {
        let mut left =
            Vec::from_iter((0..self.stages).map(|s| self.schedule(s).into_iter().peekable()));
        let mut done = vec![vec![[None; 2]; self.microbatches]; self.stages];
        while left.iter_mut().any(|own| own.peek().is_some()) {
            for (stage, own) in left.iter_mut().enumerate() {
                let Some(&(pass, n)) = own.peek() else { continue };
                let rank = self.rank(stage, replica);
                let sender = [stage.wrapping_sub(1), stage + 1][pass];
                let wait = match done.get(sender).map(|sent| sent[n][pass]) {
                    Some(None) => continue,
                    Some(Some(sent)) => Some(f64::max(sent - clocks[rank], 0.0) + TRANSFER),
                    None => None,
                };
                let (name, mut seconds) =
                    (PASSES[pass].0, work[rank][step * self.microbatches + n][pass]);
                clocks[rank] += wait.unwrap_or(0.0) + seconds;
                match wait {
                    Some(wait) if self.receives[pass] == name => seconds += wait,
                    Some(wait) => spans[rank].entry(self.receives[pass]).or_default().push(wait),
                    None => {}
                }
                spans[rank].entry(name).or_default().push(seconds);
                done[stage][n][pass] = Some(clocks[rank]);
                own.next();
            }
        }
    }

    /// Returns the job's seconds, and each rank's spans.
    fn run(self, work: &Work) -> (f64, Vec<Spans>) {
        let (mut seconds, mut spans) = (0.0, vec![Spans::new(); work.len()]);
        for step in 0..STEPS {
            let mut clocks = vec![0.0; work.len()];
            for replica in 0..self.replicas {
                self.run_passes(work, step, replica, &mut clocks, &mut spans);
            }
            let reduced = |stage| {
                (0..self.replicas).map(|r| clocks[self.rank(stage, r)]).fold(0.0, f64::max)
                    + COLLECTIVE
            };
            let reduced = Vec::from_iter((0..self.stages).map(reduced));
            let end = reduced.iter().copied().fold(0.0, f64::max) + TRANSFER;
            for (rank, own) in spans.iter_mut().enumerate() {
                let reduced = reduced[self.stage_and_replica(rank).0];
                let mut once = BTreeMap::from([
                    ("all_reduce", reduced - clocks[rank]),
                    ("optimizer", OPTIMIZER),
                ]);
                *once.entry(self.last_wait).or_default() += end - reduced;
                once.into_iter().for_each(|(name, span)| own.entry(name).or_default().push(span));
                own.entry("step").or_default().push(end + OPTIMIZER);
            }
            seconds += end + OPTIMIZER;
        }
        (seconds, spans)
    }

    /// Each rank's saved state, after that work.
    pub fn states(self, work: &Work) -> Vec<String> {
        let (seconds, spans) = self.run(work);
        let state_of = |(rank, own): (usize, Spans)| {
            let timers = own.into_iter().filter_map(|(name, spans)| match name {
                "" => None,
                "step" => Some(Timer::on_host(name, spans)),
                _ => Some(Timer::on_gpu(name, spans)),
            });
            state(rank, work.len(), &totals(STEPS, seconds, &Vec::from_iter(timers)))
        };
        spans.into_iter().enumerate().map(state_of).collect()
    }
}

/// Multiplies one pass, forward as 0 or backward as 1, by each rank's `factor`.
pub fn scaled(work: &Work, pass: usize, factor: impl Fn(usize) -> f64) -> Work {
    let mut work = work.clone();
    for (rank, own) in work.iter_mut().enumerate() {
        own.iter_mut().for_each(|passes| passes[pass] *= factor(rank));
    }
    work
}

/// Returns `None` if the fault that was drawn has no clear effect.
pub(crate) fn generate(random: &mut Rng) -> Option<Job> {
    let job = Pipeline {
        stages: [2, 3, 4, 4, 8][random.usize(..5)],
        replicas: [1, 2, 2, 4, 8][random.usize(..5)],
        microbatches: [4, 8, 16][random.usize(..3)],
        is_interleaved: random.u32(..4) == 0,
        receives: RECEIVES[[0, 0, 0, 1, 1, 1, 2, 2, 3][random.usize(..9)]],
        last_wait: LAST_WAITS[random.usize(..LAST_WAITS.len())],
    };
    let is_declared = !job.receives[0].contains("recv");
    let job = Pipeline { is_interleaved: job.is_interleaved && !is_declared, ..job };
    let fault = FAULTS[random.usize(..FAULTS.len())];
    let sigma = if fault.contains("varies") { 0.2 + 0.3 * random.f64() } else { 0.0 };
    let (rank, pass, factor) =
        (random.usize(..job.stages * job.replicas), random.usize(..2), 1.3 + 2.0 * random.f64());
    let (stage, phase, healthy) =
        (job.stage_and_replica(rank).0, PASSES[pass].0, job.work(random, sigma));

    let mean = |own: &Vec<[f64; 2]>| {
        vec![
            [0, 1].map(|pass| own.iter().map(|passes| passes[pass]).sum::<f64>() / own.len() as f64);
            own.len()
        ]
    };
    let even = |work: &Work| Vec::from_iter(work.iter().map(mean));
    let (work, mended, cause) = match fault {
        "healthy pipeline" => (healthy.clone(), healthy, None),
        _ if sigma > 0.0 && job.replicas == 1 => return None,
        _ if sigma > 0.0 => (healthy.clone(), even(&healthy), Some(Cause::Variation("backward"))),
        _ if fault == "a slow stage" || job.replicas == 1 => {
            let slow = |own| if job.stage_and_replica(own).0 == stage { factor } else { 1.0 };
            let split = scaled(&healthy, pass, |_| 1.0 + (factor - 1.0) / job.stages as f64);
            (scaled(&healthy, pass, slow), split, Some(Cause::Stage(stage, phase)))
        }
        _ => {
            let slow = scaled(&healthy, pass, |own| if own == rank { factor } else { 1.0 });
            (slow, healthy, Some(Cause::Ranks(vec![rank], phase)))
        }
    };
    let seconds = job.run(&work).0;
    let gain = |changed: &Work| 1.0 - job.run(changed).0 / seconds;
    (cause.is_none() || gain(&mended) >= 0.1).then(|| Job {
        states: job.states(&work),
        cause,
        lost_to_variation: gain(&even(&work)),
        fault,
        wait: job.receives[0],
        stages: is_declared.then_some(job.stages as u32),
    })
}
