//! Draws a loop at random: how it loads, computes, communicates, reads its results and saves.

use fastrand::Rng;

use super::Loop;
use super::Op::{self, *};
use crate::made_up::noise;

/// How many steps the truth leaves out, as tracing-gpu does by default.
pub const WARM_UP: usize = 2;

/// The streams.
const COMPUTE: usize = 0;
const UPLOADS: usize = 1;
const SIDE: usize = 2;
const BACKGROUND: usize = 3;
/// These two are on the second card.
const SECOND_COMPUTE: usize = 4;
const SECOND_BACKGROUND: usize = 5;
/// The events. The last is the first of two that take turns.
const UPLOADED: usize = 0;
const COMPUTED: usize = 1;
const SIDE_DONE: usize = 2;
const HANDED_OVER: usize = 3;
const STEP_DONE: usize = 4;
/// The channels. The last is the first of one for each loader.
const JOBS: usize = 0;
const RESULTS: usize = 1;
const BATCHES: usize = 2;

/// Each choice is drawn from these, and has its name among the loop's features.
const LOADING: &[&str] = &[
    "load in step",
    "load in step",
    "load between steps",
    "unspanned load between steps",
    "loader thread",
    "loader thread awaited in step",
    "two loader threads",
];
const UPLOADING: &[&str] =
    &["no upload", "upload", "upload on its own stream", "upload by the loader"];
const LAUNCHING: &[&str] =
    &["few launches", "few launches", "layers", "many launches", "graph replay"];
const RUNNER: &[&str] = &["on the loop", "on the loop", "on the loop", "on a worker"];
const SIDE_WORK: &[&str] = &[
    "no side stream",
    "no side stream",
    "side stream waits in its span",
    "side stream waits before its span",
    "side stream overlaps",
    "side stream waits and is waited for",
];
const READING: &[&str] = &[
    "run-ahead",
    "read in its own span",
    "read in the step",
    "read every tenth step",
    "read and then log",
    "read the step before",
];
const SAVING: &[&str] =
    &["no checkpoint", "no checkpoint", "checkpoint in step", "checkpoint between steps"];
const BYSTANDER: &[&str] = &["no bystander", "no bystander", "busy thread", "busy stream"];
const BATCH_SIZE: &[&str] = &["fixed batches", "fixed batches", "fixed batches", "varying batches"];

/// A sloppy loop draws from these as well.
const OUTER_SPAN: &[&str] =
    &["no outer span", "no outer span", "GPU span around the step", "only a span around the step"];
const INSIDE_SPANS: &[&str] = &[
    "only launches in GPU spans",
    "every GPU span ends in a wait",
    "backward ends in a wait",
    "a wait in mid-forward",
    "loading inside forward",
];
const FORGETTING: &[&str] = &[
    "no stream forgotten",
    "no stream forgotten",
    "no stream forgotten",
    "stream forgotten on backward",
    "stream forgotten everywhere",
];
const PACE: &[&str] = &["usual launches", "launch-bound forward", "launch-bound throughout"];
const CARDS: &[&str] = &["one card", "one card", "model on two cards", "busy second card"];

/// The usual seconds of each kind of work, in a step.
struct Costs {
    load: f64,
    upload: f64,
    forward: f64,
    backward: f64,
    optimizer: f64,
    launches: f64,
    side: f64,
    log: f64,
    checkpoint: f64,
}

struct Writer {
    random: Rng,
    features: Vec<&'static str>,
    costs: Costs,
    /// The standard deviations of the logarithms of the host's and the GPU's times.
    host_noise: f64,
    gpu_noise: f64,
    /// The size of the batch that is being written, relative to the usual.
    batch: f64,
    /// The part of a launch-bound `forward`, and of any other such phase, that its kernels fill.
    filled: [f64; 2],
}

/// The card that a stream is on.
pub fn card_of(stream: usize) -> usize {
    usize::from(stream >= SECOND_COMPUTE)
}

/// A loop of `steps` steps, whose phases take about `scale` seconds.
pub fn generate(seed: u64, steps: usize, scale: f64) -> Loop {
    write(seed, steps, scale, &[])
}

/// Likewise, with its spans placed as carelessly as a user might.
pub fn generate_sloppy(seed: u64, steps: usize, scale: f64) -> Loop {
    write(seed, steps, scale, &[OUTER_SPAN, INSIDE_SPANS, FORGETTING, PACE, CARDS])
}

fn write(seed: u64, steps: usize, scale: f64, more_choices: &[&[&'static str]]) -> Loop {
    let mut random = Rng::with_seed(seed);
    let choices =
        [LOADING, UPLOADING, LAUNCHING, RUNNER, SIDE_WORK, READING, SAVING, BYSTANDER, BATCH_SIZE];
    let choose = |options: &&[&'static str]| options[random.usize(..options.len())];
    let features = Vec::from_iter(choices.iter().chain(more_choices).map(choose));
    let mut cost = |usual: f64| scale * usual * noise(&mut random, 1.0);
    let costs = Costs {
        load: cost(1.5),
        upload: cost(0.2),
        forward: cost(0.6),
        backward: cost(1.0),
        optimizer: cost(0.2),
        launches: cost(0.3),
        side: cost(0.5),
        log: cost(0.3),
        checkpoint: cost(1.0),
    };
    let mut between = |least: f64, most: f64| least * (most / least).powf(random.f64());
    let (host_noise, gpu_noise) = (between(0.01, 0.3), between(0.001, 0.05));
    let mut filling = random.clone();
    let filled = [(); 2].map(|()| 0.02 + 0.98 * filling.f64());
    let mut writer = Writer { random, features, costs, host_noise, gpu_noise, batch: 1.0, filled };

    let mut threads = vec![Vec::new(); 5];
    for step in 0..steps {
        writer.batch =
            if writer.has("varying batches") { noise(&mut writer.random, 0.2) } else { 1.0 };
        writer.step(step, &mut threads);
    }
    let mut program = Loop { threads, features: writer.features.clone() };
    program.threads[4] = writer.bystander(program.run().seconds() * 1.2, scale);
    if writer.has("busy second card") {
        program.threads.push(writer.second_model(program.run().seconds() * 1.2, scale));
    }
    program.threads.iter_mut().for_each(|script| writer.forget_streams(script));
    program
}

fn span(name: &'static str, stream: Option<usize>, body: impl IntoIterator<Item = Op>) -> Vec<Op> {
    [Enter(name, stream)].into_iter().chain(body).chain([Exit]).collect()
}

impl Writer {
    fn has(&self, feature: &str) -> bool {
        self.features.contains(&feature)
    }

    fn work(&mut self, usual: f64) -> Op {
        Work(usual * noise(&mut self.random, self.host_noise))
    }

    fn launch(&mut self, stream: usize, usual: f64) -> Op {
        Launch(stream, usual * self.batch * noise(&mut self.random, self.gpu_noise))
    }

    /// Adds one step to the loop (0), the loaders (1 and 2) and the worker (3).
    fn step(&mut self, number: usize, threads: &mut [Vec<Op>]) {
        let (before, mut body) = self.loading(number, threads);
        let mut computing = self.computing();
        if self.has("on a worker") {
            threads[3].push(Receive(JOBS));
            threads[3].append(&mut computing);
            threads[3].extend([Synchronize(COMPUTE), Send(RESULTS)]);
            computing = vec![Send(JOBS), Receive(RESULTS)];
        }
        body.extend(computing);
        body.extend(self.reading(number));
        let mut after = Vec::new();
        if number % 12 == 11 && !self.has("no checkpoint") {
            let save = [Synchronize(COMPUTE), self.work(12.0 * self.costs.checkpoint)];
            let part = if self.has("checkpoint in step") { &mut body } else { &mut after };
            part.extend(span("checkpoint", None, save));
        }
        if self.has("only a span around the step") {
            body.retain(|op| !matches!(op, Enter(..) | Exit));
        }
        if self.has("GPU span around the step") || self.has("only a span around the step") {
            body = span("iteration", Some(COMPUTE), body);
        }
        threads[0].extend([before, vec![BeginStep], body, vec![EndStep], after].concat());
    }

    /// Returns what the loop does before the step, and what it does first inside it.
    fn loading(&mut self, number: usize, threads: &mut [Vec<Op>]) -> (Vec<Op>, Vec<Op>) {
        let loaders = if self.has("two loader threads") { 2 } else { 1 };
        let part = if self.has("loading inside forward") { 0.1 } else { 1.0 };
        let work = self.work(self.costs.load * part * self.batch * loaders as f64);
        let mut load = span("load", None, [work]);
        let stream = if self.has("upload on its own stream") { UPLOADS } else { COMPUTE };
        let mut upload = span("upload", Some(stream), [self.launch(stream, self.costs.upload)]);
        if self.has("no upload") {
            upload.clear();
        } else if stream == UPLOADS {
            upload.extend([Record(UPLOADS, UPLOADED), StreamWait(COMPUTE, UPLOADED)]);
        } else if self.has("upload by the loader") {
            let copy = span("upload", Some(UPLOADS), [self.launch(UPLOADS, self.costs.upload)]);
            load.extend(copy.into_iter().chain([Synchronize(UPLOADS)]));
            upload.clear();
        }
        if self.has("load in step") {
            return (Vec::new(), [load, upload].concat());
        } else if self.has("load between steps") {
            return ([load, upload].concat(), Vec::new());
        } else if self.has("unspanned load between steps") {
            return ([&[work], &load[3..], &upload].concat(), Vec::new());
        }
        let (loader, channel) = (1 + number % loaders, BATCHES + number % loaders);
        threads[loader].extend(load.into_iter().chain([Send(channel)]));
        if self.has("loader thread awaited in step") {
            (Vec::new(), [span("next_batch", None, [Receive(channel)]), upload].concat())
        } else {
            (vec![Receive(channel)], upload)
        }
    }

    fn kernels(&mut self, name: &'static str, usual: f64) -> Vec<Op> {
        let (mut body, is_forward) = (Vec::new(), name == "forward" || name == "replay");
        let is_on_second = name == "backward" && self.has("model on two cards");
        let stream = if is_on_second { SECOND_COMPUTE } else { COMPUTE };
        if is_forward && self.has("loading inside forward") {
            body.push(self.work(self.costs.load * self.batch));
        }
        if self.has("launch-bound throughout") || is_forward && self.has("launch-bound forward") {
            let filled = self.filled[usize::from(!is_forward)];
            for _ in 0..20 {
                body.extend([self.work(usual / 10.0), self.launch(stream, usual / 10.0 * filled)]);
            }
        } else if self.has("layers") && name == "forward" {
            for _ in 0..4 {
                body.extend(span("attention", None, [self.launch(stream, usual * 0.2)]));
                body.extend(span("mlp", None, [self.launch(stream, usual * 0.05)]));
            }
        } else if self.has("many launches") && name == "forward" {
            for _ in 0..20 {
                body.extend([
                    self.work(self.costs.launches / 4.0),
                    self.launch(stream, usual / 20.0),
                ]);
            }
        } else {
            body.extend([self.work(self.costs.launches / 30.0), self.launch(stream, usual)]);
        }
        if is_forward && self.has("a wait in mid-forward") {
            body.extend([Synchronize(stream), self.launch(stream, usual / 10.0)]);
        } else if self.has("every GPU span ends in a wait")
            || name == "backward" && self.has("backward ends in a wait")
        {
            body.push(Synchronize(stream));
        }
        let own = span(name, Some(stream), body);
        let hand_over = |from, to| vec![Record(from, HANDED_OVER), StreamWait(to, HANDED_OVER)];
        if is_on_second {
            return [hand_over(COMPUTE, stream), own, hand_over(stream, COMPUTE)].concat();
        }
        own
    }

    fn forget_streams(&self, script: &mut [Op]) {
        for op in script {
            if let Enter(name, stream) = op
                && (self.has("stream forgotten everywhere")
                    || *name == "backward" && self.has("stream forgotten on backward"))
            {
                *stream = None;
            }
        }
    }

    fn computing(&mut self) -> Vec<Op> {
        let Costs { forward, backward, optimizer, side, .. } = self.costs;
        let mut ops = Vec::new();
        let (copy, wait) = (self.launch(SIDE, side), StreamWait(SIDE, COMPUTED));
        if self.has("side stream overlaps") {
            ops.extend(span("all_reduce", Some(SIDE), [copy]));
        }
        if self.has("graph replay") {
            ops.extend(self.kernels("replay", forward + backward));
        } else {
            ops.extend(self.kernels("forward", forward));
            ops.extend(self.kernels("backward", backward));
        }
        ops.push(Record(COMPUTE, COMPUTED));
        if self.has("side stream waits in its span") {
            ops.extend(span("copy_out", Some(SIDE), [wait, copy]));
        } else if self.has("side stream waits before its span") {
            ops.extend([vec![wait], span("copy_out", Some(SIDE), [copy])].concat());
        } else if self.has("side stream waits and is waited for") {
            ops.extend(span("all_reduce", Some(SIDE), [wait, copy]));
        }
        if self.has("side stream overlaps") || self.has("side stream waits and is waited for") {
            ops.extend([Record(SIDE, SIDE_DONE), StreamWait(COMPUTE, SIDE_DONE)]);
        }
        ops.extend(self.kernels("optimizer", optimizer));
        ops
    }

    fn reading(&mut self, number: usize) -> Vec<Op> {
        let everything = [Synchronize(COMPUTE), Synchronize(SIDE)];
        if self.has("read in its own span") || self.has("read every tenth step") && number % 10 == 9
        {
            span("read_loss", None, everything)
        } else if self.has("read in the step") {
            everything.to_vec()
        } else if self.has("read and then log") {
            span("log", None, [Synchronize(COMPUTE), self.work(self.costs.log)])
        } else if self.has("read the step before") {
            let [own, earlier] = [number, number + 1].map(|number| STEP_DONE + number % 2);
            [vec![Record(COMPUTE, own)], span("read_loss", None, [AwaitEvent(earlier)])].concat()
        } else {
            Vec::new()
        }
    }

    /// A thread that keeps the second card busy for all these seconds, and waits inside its span.
    fn second_model(&mut self, seconds: f64, scale: f64) -> Vec<Op> {
        let each = (scale * noise(&mut self.random, 0.7)).max(seconds / 1000.0);
        let call = |_| {
            let body = [self.launch(SECOND_BACKGROUND, each), Synchronize(SECOND_BACKGROUND)];
            span("score", Some(SECOND_BACKGROUND), body)
        };
        (0..(seconds / each) as usize).flat_map(call).collect()
    }

    /// A thread that has nothing to do with the steps, and is busy for all these seconds.
    fn bystander(&mut self, seconds: f64, scale: f64) -> Vec<Op> {
        let each = (scale * noise(&mut self.random, 0.7)).max(seconds / 1000.0);
        let mut ops = Vec::new();
        for _ in 0..(seconds / each) as usize {
            if self.has("busy thread") {
                ops.extend(span("compress_logs", None, [self.work(each)]));
            } else if self.has("busy stream") {
                ops.extend(span(
                    "evaluate",
                    Some(BACKGROUND),
                    [self.launch(BACKGROUND, each / 2.0)],
                ));
                ops.extend([Synchronize(BACKGROUND), self.work(each / 2.0)]);
            }
        }
        ops
    }
}
