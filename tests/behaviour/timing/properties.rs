//! The promises, over seeded random span trees, threads, completion orders and faults.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use tracing::field::Empty;

use crate::support::*;

thread_local! {
    /// The card of this thread's last launch, whose context is therefore current.
    static CARD: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Makes a random tree, and returns the microseconds that it launched on each stream. Each span
/// lists in `truth` what its GPU time may be.
fn tree(
    random: &mut Rng,
    gpus: &[Gpu; 2],
    outer: Option<usize>,
    depth: u32,
    made: &AtomicU64,
) -> [u64; 2] {
    made.fetch_add(1, Ordering::Relaxed);
    let (named, stream) = match random.usize(..5) {
        own @ ..2 => (Some(gpus[own].id()), Some(own)),
        2 => (Some(Stream::host().id()), None),
        _ => (None, outer),
    };
    let (span, mut launched) = (info_span!("work", gpu.stream = named, truth = Empty), [0; 2]);
    let mut truths = vec![0];
    for _ in 0..random.u32(1..3) {
        let (_entry, before, card_before) = (span.enter(), launched, CARD.get());
        for _ in 0..random.u32(..3) {
            let (on, length) = (random.usize(..2), random.u64(..50));
            gpus[on].launch(Duration::from_micros(length));
            CARD.set(Some(on));
            launched[on] += length;
            if depth > 0 && random.bool() {
                let inner = tree(random, gpus, stream, depth - 1, made);
                launched = [0, 1].map(|on| launched[on] + inner[on]);
            }
        }
        // A span that only inherits its stream is timed where its thread is working, or not at all.
        let on = CARD.get().filter(|_| named.is_none()).or(stream).unwrap_or(0);
        // If the thread ends where it began, that context may only be left over from earlier work.
        let inherited = stream.filter(|_| CARD.get() == card_before);
        let times =
            Vec::from_iter(inherited.into_iter().chain([on]).map(|on| launched[on] - before[on]));
        truths = truths.iter().flat_map(|sum| times.iter().map(move |time| sum + time)).collect();
    }
    span.record("truth", stream.map(|_| format!("{truths:?}")));
    if random.u32(..10) == 0 {
        std::thread::spawn(move || drop(span));
    }
    launched
}

fn random_program(seed: &str) {
    let (mut random, made) = (Rng::with_seed(seed.parse().unwrap()), AtomicU64::new(0));
    let threads_at_start = status("Threads");
    let limit = [65_536, 65_536, 200][random.usize(..3)];
    let telemetry = tracing_gpu::builder().max_pending(limit).reclaim_every(0).init().unwrap();
    let streams: Vec<_> = (0..random.u32(1..5)).map(|_| [0, 1].map(Gpu::on_device)).collect();
    for gpu in streams.iter().flatten() {
        gpu.hold();
        // So that the streams finish in any order.
        gpu.launch(ms(random.u64(..40)));
    }
    let (running, synchronisations) = (status("Threads"), sim::get("synchronisations"));
    std::thread::scope(|threads| {
        if std::env::var("CUDA_SIM").unwrap().contains("launch_queue") {
            // A full queue blocks its threads for as long as the streams are held.
            threads.spawn(|| (sim::await_a_blocked_call(), sim::release()));
        }
        for gpus in &streams {
            let (mut random, made) = (random.fork(), &made);
            threads.spawn(move || (0..60).for_each(|_| _ = tree(&mut random, gpus, None, 4, made)));
        }
    });
    eventually("the closing threads", || (status("Threads") <= running).then_some(()));
    let fault = random.u32(..6);
    if fault != 0 {
        sim::release();
    }
    sleep(ms(random.u64(..30)));
    match fault {
        1 => sim::set("sticky", [700, 4][random.usize(..2)]),
        2 => sim::set("hang", 1),
        _ => {}
    }
    let began = Instant::now();
    let report = telemetry.shutdown(ms(4000));
    assert!(began.elapsed() < ms(6000) && sim::get("synchronisations") == synchronisations);
    let row = report.summary.timer("work").unwrap();
    assert_eq!(
        (row.host.unwrap().count, row.pending, row.running),
        (made.load(Ordering::Relaxed), 0, None)
    );
    if fault > 2 {
        assert_eq!(sim::get("events_live"), 0);
        eventually("our threads to end", || (status("Threads") == threads_at_start).then_some(()));
    }
    let counts =
        [made.into_inner(), row.gpu.map_or(0, |gpu| gpu.count), row.untimed, report.spans_lost];
    println!("counts {counts:?}");
    std::mem::forget(streams);
}

#[test]
fn every_span_arrives_with_its_true_time_or_a_reason_or_is_counted_as_lost() {
    check_random_programs("devices=2", |truth| truth - 2e-6..=truth + 2e-6);
}

#[test]
fn so_it_does_with_noisy_and_negative_times() {
    // Each of a span's two entries has two events.
    let settings = "devices=2,noise_ns=20000,negative_one_in=20,bare_uuids=1,nvml_ns=50000";
    check_random_programs(settings, |truth| truth - 42e-6..=truth + 42e-6);
}

/// A stream then also waits for other streams, or for its blocked thread, inside a span.
#[test]
fn so_it_does_with_one_queue_that_fills() {
    let settings = "devices=2,connections=1,launch_queue=40";
    check_random_programs(settings, |truth| truth - 2e-6..=AMPLE.as_secs_f64());
}

fn check_random_programs(settings: &str, allowed: fn(f64) -> RangeInclusive<f64>) {
    let (mut all_timed, mut all_untimed, mut all_lost) = (0, 0, 0);
    for seed in 0..16 {
        // A rejected batch is kept here all the same, so that we know what was sent.
        let policy = move |request: &Seen| match (request.signal, (seed + request.earlier) % 5) {
            ("traces", 0) if seed % 2 == 0 => Answer::KeepAndReject,
            ("traces", 1) if request.earlier < 5 => Answer::Busy,
            _ => Answer::Accept,
        };
        let program = Program::new()
            .sim(settings)
            .protocol(PROTOCOLS[seed / 2 % 2])
            .receiver(Receiver::judging(policy));
        let outcome = program
            .env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "64")
            .run_case(&seed.to_string(), random_program);
        let counts = outcome.stdout.split("counts ").nth(1).unwrap().lines().next().unwrap();
        let [made, timed, untimed, lost]: [usize; 4] = serde_json::from_str(counts).unwrap();
        let (work, by_id) = (
            outcome.named("work"),
            HashMap::<_, _>::from_iter(outcome.spans.iter().map(|s| (&s.span_id, s))),
        );
        assert_eq!(
            (work.len(), lost, by_id.len()),
            (made, outcome.rejected, outcome.spans.len()),
            "seed {seed}"
        );
        assert!(outcome.spans.iter().all(
            |s| s.parent_span_id.is_empty() || by_id[&s.parent_span_id].trace_id == s.trace_id
        ));
        for span in &work {
            assert_eq!(
                span.has("truth"),
                span.has("gpu.duration") != span.has("gpu.untimed"),
                "seed {seed}"
            );
            if span.has("gpu.duration") {
                let seconds = span.double("gpu.duration");
                let truths: Vec<f64> = serde_json::from_str(span.text("truth")).unwrap();
                let is_true = truths.iter().any(|truth| allowed(truth / 1e6).contains(&seconds));
                assert!(is_true, "seed {seed}: {seconds} s for {truths:?} µs");
                assert!(seconds >= 0.0 && span.has("gpu.queue_delay"), "seed {seed}");
            }
        }
        let having = |key| work.iter().filter(|span| span.has(key)).count();
        assert_eq!(
            (having("gpu.duration"), having("gpu.untimed")),
            (timed, untimed),
            "seed {seed}"
        );
        (all_timed, all_untimed, all_lost) =
            (all_timed + timed, all_untimed + untimed, all_lost + lost);
    }
    assert!(
        all_timed > 1000 && all_untimed > 100 && all_lost > 100,
        "the seeds no longer reach every outcome"
    );
}

#[test]
#[ignore = "needs valgrind; .ci/run runs it"]
fn valgrind_finds_no_bad_access_or_leak_in_any_driver_call() {
    let valgrind = "valgrind --quiet --error-exitcode=99 --leak-check=full --show-leak-kinds=definite \
                    --errors-for-leak-kinds=definite --fair-sched=yes";
    let outcome = Program::new().sim("devices=2").under(valgrind).run(|| {
        let builder = tracing_gpu::builder().hold_memory(true).synchronize_before_trim(true);
        let (telemetry, gpus) = (builder.init().unwrap(), [0, 1].map(Gpu::on_device));
        tree(&mut Rng::with_seed(1), &gpus, None, 4, &AtomicU64::new(0));
        gpus[1].cuda.context().bind_to_thread().unwrap();
        // SAFETY: null is the legacy stream, whose context outlives the shutdown below.
        let legacy = unsafe { Stream::from_raw(std::ptr::null_mut()) };
        let [dropped, kept] = gpus;
        info_span!("raw", gpu.stream = legacy.id(), gpu.memory.track = true)
            .in_scope(|| kept.cache_in_pool(1 << 20));
        kept.begin_capture();
        kept.timed("captured", ms(1));
        kept.end_capture().unwrap();
        dropped.hold();
        dropped.timed("dropped", ms(1));
        drop((dropped, legacy));
        sim::release();
        assert!(telemetry.reclaim().is_some() && telemetry.memory(1).total.is_some());
        telemetry.shutdown(AMPLE * 4);
    });
    assert!(["raw", "dropped"].iter().all(|name| outcome.span(name).has("gpu.duration")));
}
