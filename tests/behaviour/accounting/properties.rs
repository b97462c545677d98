//! No moment is counted twice or lost, and no tenant gets a kernel of another's span, over seeded
//! programs with threads, streams, nesting, futures and batches.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::thread::ThreadId;
use std::time::Duration;

use fastrand::Rng;
use tracing::{Instrument, Span};
use tracing_gpu::share_batch;

use super::{Resolved, total};
use crate::support::*;

const TENANTS: [&str; 4] = ["a", "b", "c", "d"];

/// Requests by number, each with its fraction of some work.
type Payers = Vec<(usize, f64)>;

/// What the program knows of its own kernels, with no help from the library.
#[derive(Default)]
struct Truth {
    /// The threads that may be inside a span on each stream.
    inside: Vec<(usize, ThreadId)>,
    tenants: Vec<&'static str>,
    /// For each request, the seconds that it launched with its stream to itself, and all of them.
    costs: Vec<[f64; 2]>,
}

struct World {
    gpus: Vec<Gpu>,
    truth: Mutex<Truth>,
}

impl World {
    fn on_stream<T>(&self, stream: usize, work: impl FnOnce() -> T) -> T {
        let own = (stream, std::thread::current().id());
        self.truth.lock().unwrap().inside.push(own);
        let (result, mut truth) = (work(), self.truth.lock().unwrap());
        let at = truth.inside.iter().position(|&other| other == own).unwrap();
        truth.inside.swap_remove(at);
        result
    }

    fn request(&self, random: &mut Rng) -> (Span, usize) {
        let (tenant, mut truth) = (random.choice(TENANTS).unwrap(), self.truth.lock().unwrap());
        let number = truth.tenants.len();
        truth.tenants.push(tenant);
        truth.costs.push([0.0; 2]);
        (info_span!(parent: None, "request", tenant, number), number)
    }

    /// Launches kernels on the stream of the span that it is in, and makes spans inside that.
    fn work(&self, random: &mut Rng, stream: usize, payers: &Payers, depth: u32) {
        for _ in 0..random.u32(1..4) {
            // This is a whole number of the events' ticks.
            let length = Duration::from_nanos(512 * random.u64(50..1000));
            let (mut truth, thread) = (self.truth.lock().unwrap(), std::thread::current().id());
            self.gpus[stream].launch(length);
            let is_alone = truth.inside.iter().all(|&(on, other)| on != stream || other == thread);
            for &(request, fraction) in payers {
                let seconds = length.as_secs_f64() * fraction;
                truth.costs[request][0] += if is_alone { seconds } else { 0.0 };
                truth.costs[request][1] += seconds;
            }
            drop(truth);
            match random.u32(..6) {
                0 if depth < 3 => {
                    info_span!("layer").in_scope(|| self.work(random, stream, payers, depth + 1))
                }
                1 if depth < 3 => self.span("inner", random, |_| payers.clone(), depth + 1),
                2 => sleep(Duration::from_micros(random.u64(..200))),
                _ => {}
            }
        }
    }

    fn span(&self, name: &str, random: &mut Rng, payers: impl FnOnce(&Span) -> Payers, depth: u32) {
        let stream = random.usize(..self.gpus.len());
        let span = self.gpus[stream].span(name);
        let payers = payers(&span);
        self.on_stream(stream, || span.in_scope(|| self.work(random, stream, &payers, depth)));
    }

    fn serve_a_batch(&self, random: &mut Rng) {
        let requests =
            Vec::from_iter((0..random.u32(1..5)).map(|_| (self.request(random), random.u64(1..9))));
        for ((span, number), _) in &requests {
            span.in_scope(|| self.span("prefill", random, |_| vec![(*number, 1.0)], 0));
        }
        let weights = requests.iter().map(|(_, weight)| weight).sum::<u64>() as f64;
        let share = |batch: &Span| {
            share_batch(batch, requests.iter().map(|((span, _), weight)| (span, *weight)));
            requests
                .iter()
                .map(|((_, number), weight)| (*number, *weight as f64 / weights))
                .collect()
        };
        (0..random.u32(..3)).for_each(|_| self.span("decode", random, share, 0));
    }

    /// A request whose polls may each be on another thread, and its stream.
    fn task(
        self: &Arc<Self>,
        mut random: Rng,
    ) -> (Pin<Box<dyn Future<Output = ()> + Send>>, usize) {
        let (stream, (request, number)) =
            (random.usize(..self.gpus.len()), self.request(&mut random));
        let (span, own) = (request.in_scope(|| self.gpus[stream].span("future")), self.clone());
        let future = std::future::poll_fn(move |_| {
            own.work(&mut random, stream, &vec![(number, 1.0)], 0);
            if random.u32(..3) == 0 { Poll::Ready(()) } else { Poll::Pending }
        });
        (Box::pin(future.instrument(span)), stream)
    }
}

fn random_program(seed: &str) {
    let (mut random, resolved) = (Rng::with_seed(seed.parse().unwrap()), Resolved::default());
    let telemetry = resolved.builder().label("number").init().unwrap();
    let gpus = Vec::from_iter((0..random.u32(1..5)).map(|_| Gpu::new()));
    // The streams then have no gaps, so their time is exactly that of the kernels.
    gpus.iter().for_each(Gpu::hold);
    let (world, tasks) =
        (Arc::new(World { gpus, truth: Mutex::default() }), Mutex::new(VecDeque::new()));
    let act = |random: &mut Rng| {
        let mut task = match random.u32(..3) {
            0 => return world.serve_a_batch(random),
            1 => Some(world.task(random.fork())),
            _ => tasks.lock().unwrap().pop_front(),
        };
        let Some((mut future, stream)) = task.take() else { return };
        // Dropping it enters its span too.
        world
            .on_stream(stream, move || {
                let poll = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
                poll.is_pending().then_some((future, stream))
            })
            .into_iter()
            .for_each(|task| tasks.lock().unwrap().push_back(task));
    };
    std::thread::scope(|threads| {
        for _ in 0..random.u32(1..5) {
            let (mut random, act) = (random.fork(), &act);
            threads.spawn(move || (0..40).for_each(|_| act(&mut random)));
        }
    });
    drop(tasks);
    sim::release();
    drop(telemetry);

    let (truth, mut bills) = (world.truth.lock().unwrap(), BTreeMap::<_, [f64; 3]>::new());
    let requests =
        Vec::from_iter(resolved.all().into_iter().filter(|span| span.request_gpu_time.is_some()));
    assert_eq!(requests.len(), truth.costs.len());
    for request in requests {
        let number: usize = request.label("number").unwrap().parse().unwrap();
        let (cost, [least, most]) = (request.request_gpu_time.unwrap(), truth.costs[number]);
        assert_between(cost, [least, most], 2e-6);
        let bill = bills.entry(truth.tenants[number]).or_default();
        *bill = [bill[0] + least, bill[1] + cost, bill[2] + most];
    }
    println!("bills {}", serde_json::to_string(&bills).unwrap());
}

#[test]
fn each_moment_is_counted_once_and_nobody_pays_for_anothers_kernel() {
    let (mut all_shared, mut all_alone) = (0.0, 0.0);
    for seed in 0..24 {
        let outcome = Program::new().run_case(&seed.to_string(), random_program);
        let bills: BTreeMap<String, [f64; 3]> = outcome.printed("bills ");
        for (tenant, &[least, billed, most]) in &bills {
            let counted = total(&outcome, "gpu.time", &[("tenant", tenant)]);
            assert_between(counted, [least.max(billed), most], 1e-5);
            all_alone += least;
        }
        let launched = bills.values().map(|bill| bill[2]).sum();
        assert_near(total(&outcome, "gpu.time", &[]), launched, 1e-5);
        assert_near(total(&outcome, "gpu.active_time", &[]), launched, launched / 100.0);
        all_shared += total(&outcome, "gpu.time", &[("tenant", "(shared)")]);
    }
    assert!(all_shared > 0.1 && all_alone > 0.1, "the seeds no longer reach both outcomes");
}
