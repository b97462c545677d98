//! Long runs, in which nothing may grow.

use std::time::{Duration, Instant};

use crate::support::*;

/// Resident KiB, threads, descriptors and CUDA events.
fn footprint() -> [u64; 4] {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count() as u64;
    [status("VmRSS"), status("Threads"), descriptors, sim::get("events_live") as u64]
}

/// Each is a round of every fault.
const MINUTE: u64 = 60;

fn soak() {
    let minutes: u64 = std::env::var("SOAK_MINUTES").map_or(10, |minutes| minutes.parse().unwrap());
    let telemetry = tracing_gpu::builder().pending_timeout(ms(2000)).log_every(0).init().unwrap();
    let (steady, began, mut peaks) = (Gpu::new(), Instant::now(), vec![[0; 4]; minutes as usize]);
    let mut changing = Gpu::new();
    // 1,000 steps a second, each with 9 timed spans, their children and a host span: 20 in all.
    for n in 0..minutes * MINUTE * 1000 {
        match (n / 1000 % MINUTE, n % 1000) {
            (5, 0) => changing.hold(),
            (8, 0) => sim::release(),
            (second @ (12 | 20), 0) => sim::set("hang", (second == 12).into()),
            (second @ (40 | 45), 0) => sim::set("error.0", if second == 40 { 15 } else { 0 }),
            (10.., 0) => changing = Gpu::new(),
            (_, 500) => {
                let peak = &mut peaks[(n / 1000 / MINUTE) as usize];
                *peak = std::array::from_fn(|at| peak[at].max(footprint()[at]));
            }
            _ => {}
        }
        let step = telemetry.step(n);
        info_span!("load").in_scope(|| tracing::info!(n, "loaded"));
        (0..8).for_each(|_| steady.timed("layer", Duration::from_micros(20)));
        changing.timed("copy", Duration::from_micros(20));
        drop(step);
        sleep(ms(n + 1).saturating_sub(began.elapsed()));
    }
    let report = telemetry.shutdown(AMPLE);
    let sent = report
        .summary
        .timers
        .iter()
        .flat_map(|t| t.host.iter().chain(&t.gpu))
        .map(|clock| clock.count);
    println!(
        "in {:?}, sent {}, lost {}, peaks {peaks:?}",
        began.elapsed(),
        sent.sum::<u64>(),
        report.spans_lost
    );
    assert!(began.elapsed().as_secs() < minutes * MINUTE + 20, "it did not keep its rate");
    let (early, late) = peaks.split_at(peaks.len() / 2);
    for (at, slack) in [8 << 10, 1, 4, 1000].into_iter().enumerate() {
        let most = |peaks: &[[u64; 4]]| peaks.iter().map(|peak| peak[at]).max().unwrap();
        assert!(most(late) <= most(early) + slack, "figure {at} grows");
    }
}

#[test]
#[ignore = "takes 10 minutes, and needs --release; CONTRIBUTING.md has the command"]
fn ten_minutes_of_faults_leave_memory_threads_descriptors_and_events_flat() {
    let began = Instant::now();
    let policy = move |_: &Seen| match began.elapsed().as_secs() % MINUTE {
        10..14 => Answer::Busy,
        22..24 => Answer::Reject,
        28 => Answer::ComeBack { status: 429, seconds: 2 },
        36 => Answer::Never,
        _ => Answer::Count,
    };
    let program = Program::new().receiver(Receiver::judging(policy)).env("RUST_LOG", "warn");
    let outcome = program.patience(Duration::from_secs(24 * 3600)).run(soak);
    let figure = |name| {
        outcome
            .stdout
            .split(name)
            .nth(1)
            .unwrap()
            .split(',')
            .next()
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };
    println!("acknowledged {}", outcome.counted);
    assert_eq!(outcome.counted + figure("lost "), figure("sent "));
}

#[test]
#[ignore = "takes minutes; .ci/run runs it"]
fn a_million_steps_that_log_under_one_root_take_no_more_memory_than_the_first_tenth() {
    let program =
        Program::new().receiver(Receiver::answering(|_, _| Answer::Count)).env("RUST_LOG", "warn");
    let outcome = program.patience(Duration::from_secs(1800)).run(|| {
        let telemetry = tracing_gpu::builder().reclaim_every(0).init().unwrap();
        let (root, mut early) = (info_span!("run").entered(), 0);
        for n in 1..=1_000_000 {
            info_span!("step").in_scope(|| tracing::info!(n, "inside"));
            tracing::info!(n, "on the root");
            if n % 2000 == 0 {
                assert!(telemetry.flush(AMPLE));
                early = if n == 100_000 { status("VmHWM") } else { early };
            }
        }
        assert!(status("VmHWM") < early + (4 << 10), "from {early} KiB to {}", status("VmHWM"));
        std::mem::forget(root);
    });
    // The root is exported too, as unfinished.
    assert_eq!(outcome.counted, 1_000_001);
}
