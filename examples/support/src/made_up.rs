//! Saved states of made-up synchronous jobs, written from the format's documentation.

use std::collections::BTreeMap;

use fastrand::Rng;

/// In seconds. The first is on the host, and the others on the GPU.
const PHASES: [(&str, f64); 3] = [("load", 0.010), ("forward", 0.030), ("backward", 0.060)];
const COLLECTIVE: f64 = 0.008;

/// One timer's spans.
pub struct Timer {
    /// It needs no escaping in JSON.
    pub name: String,
    /// Host times.
    pub host: Vec<f64>,
    /// GPU times, or none.
    pub gpu: Vec<f64>,
}

impl Timer {
    /// Spans that are on no stream.
    pub fn on_host(name: &str, host: Vec<f64>) -> Self {
        Self { name: name.into(), host, gpu: Vec::new() }
    }

    /// Spans whose launches take 0.1 ms.
    pub fn on_gpu(name: &str, gpu: Vec<f64>) -> Self {
        Self { name: name.into(), host: vec![1e-4; gpu.len()], gpu }
    }
}

/// A random factor around 1, whose logarithm has the standard deviation `sigma`.
pub fn noise(random: &mut Rng, sigma: f64) -> f64 {
    let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
    (sigma * radius * (std::f64::consts::TAU * random.f64()).cos()).exp()
}

fn series(samples: &[f64]) -> String {
    let (count, total) = (samples.len(), samples.iter().fold(0.0, |sum, sample| sum + sample));
    let squares = samples.iter().fold(0.0, |sum, x| sum + (x - total / count as f64).powi(2));
    let [min, max] = [f64::min, f64::max].map(|f| samples.iter().copied().reduce(f).unwrap_or(0.0));
    let mut buckets = BTreeMap::<i32, u64>::new();
    for sample in samples.iter().filter(|&&sample| sample > 0.0) {
        *buckets.entry(sample.log(1.009 / 0.991).floor() as i32).or_default() += 1;
    }
    let (first, last) =
        (buckets.keys().next().map_or(0, |&key| key), buckets.keys().last().map_or(-1, |&key| key));
    let buckets: Vec<_> =
        (first..=last).map(|key| buckets.get(&key).unwrap_or(&0).to_string()).collect();
    format!(
        r#"{{"count":{count},"total":{total:?},"sum_of_squares":{squares:?},"min":{min:?},"max":{max:?},"first_bucket":{first},"counts":[{}]}}"#,
        buckets.join(",")
    )
}

/// The part of a state that says nothing of its rank. Each step has 32 items.
pub fn totals(steps: usize, seconds: f64, timers: &[Timer]) -> String {
    let timer = |Timer { name, host, gpu }: &Timer| {
        let (host, gpu) = (series(host), series(gpu));
        format!(
            r#""{name}":{{"host":{host},"gpu":{gpu},"untimed":0,"bytes_sent":0,"bytes_received":0}}"#
        )
    };
    let timers = timers.iter().map(timer).collect::<Vec<_>>().join(",");
    let work = format!(r#""steps":{steps},"items":{}"#, steps * 32);
    format!(
        r#"{{"run_time":{seconds:?},"work":{{{work},"after_warm_up":{{{work},"seconds":{seconds:?}}}}},"timers":{{{timers}}},"devices":{{}}}}"#
    )
}

/// There are eight ranks on each host.
pub fn state(rank: usize, world_size: usize, totals: &str) -> String {
    format!(
        r#"{{"format":"tracing-gpu-state","version":2,"run":"{rank}","host_name":"node{}","rank":{{"rank":{rank},"world_size":{world_size}}},"totals":{totals}}}"#,
        rank / 8
    )
}

/// One rank's lateness in one phase of every step.
#[derive(Clone, Copy)]
pub struct Late {
    /// Whose it is.
    pub rank: usize,
    /// `load`, `forward` or `backward`.
    pub phase: &'static str,
    /// By how much.
    pub seconds: f64,
}

/// The states after 100 steps of about 110 ms, each ending in a wait that is called `sync`.
///
/// Cards differ by 1.5% and their steps by 3%. Hosts differ by 10% and their loads by 30%, and one
/// load in 500 takes ten times as long. One rank's first `forward` stalls for 2 s.
pub fn noisy_job(seed: u64, ranks: usize, late: &[Late]) -> Vec<String> {
    const STEPS: usize = 100;
    let random = &mut Rng::with_seed(seed);
    let stalled = random.usize(..ranks);
    let mut phases_of = |rank| {
        let (host, card) = (noise(random, 0.1), noise(random, 0.015));
        PHASES.map(|(name, usual)| {
            let delays = late.iter().filter(|late| (late.rank, late.phase) == (rank, name));
            let delay: f64 = delays.map(|late| late.seconds).sum();
            let one = |step| match name {
                "load" => {
                    usual
                        * host
                        * noise(random, 0.3)
                        * if random.u32(..500) == 0 { 10.0 } else { 1.0 }
                }
                "forward" if (rank, step) == (stalled, 0) => 2.0,
                _ => usual * card * noise(random, 0.03),
            };
            (0..STEPS).map(one).map(|seconds| seconds + delay).collect::<Vec<f64>>()
        })
    };
    let all: Vec<_> = (0..ranks).map(&mut phases_of).collect();
    let arrival = |phases: &[Vec<f64>; 3], step: usize| phases.iter().map(|p| p[step]).sum::<f64>();
    let step_length =
        |step| all.iter().map(|own| arrival(own, step)).fold(0.0, f64::max) + COLLECTIVE;
    let steps: Vec<f64> = (0..STEPS).map(step_length).collect();
    let state_of = |(rank, own): (usize, &[Vec<f64>; 3])| {
        let waits = (0..STEPS).map(|step| steps[step] - arrival(own, step)).collect();
        let [load, forward, backward] = own.clone();
        let timers = [
            Timer::on_host("step", steps.clone()),
            Timer::on_host("load", load),
            Timer::on_gpu("forward", forward),
            Timer::on_gpu("backward", backward),
            Timer::on_gpu("sync", waits),
        ];
        state(rank, ranks, &totals(STEPS, steps.iter().sum(), &timers))
    };
    all.iter().enumerate().map(state_of).collect()
}
