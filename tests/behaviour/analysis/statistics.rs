//! The summary's figures, against an independent computation; and choosing what they cover.

use std::time::Duration;

use tracing_gpu::{Distribution, Summary};

use crate::support::*;

/// Two passes and a sort: nothing that the crate does.
#[track_caller]
fn assert_describes(figures: Distribution, samples: &[f64]) {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let (count, total) = (sorted.len() as f64, sorted.iter().sum::<f64>());
    let variance = sorted.iter().map(|x| (x - total / count).powi(2)).sum::<f64>() / (count - 1.0);
    assert_eq!((figures.count, figures.std_dev.is_some()), (sorted.len() as u64, count > 1.0));
    for (actual, exact) in [
        (figures.total, total),
        (figures.mean, total / count),
        (figures.min, sorted[0]),
        (figures.max, sorted[sorted.len() - 1]),
    ] {
        assert_near(actual, exact, exact * 1e-12);
    }
    figures.std_dev.inspect(|&sd| assert_near(sd, variance.sqrt(), 1e-6 * sd + 1e-13));
    for (actual, q) in [(figures.median, 0.5), (figures.p95, 0.95), (figures.p99, 0.99)] {
        let rank = q * (count - 1.0);
        let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
        let exact = below + (above - below) * rank.fract();
        assert_near(actual, exact, exact * 0.01);
    }
}

/// Twelve timers of different sizes and shapes, taken now and then, which merges their parts.
fn record_random_timers(telemetry: &tracing_gpu::Handle, seed: u64) {
    let (gpu, mut random) = (Gpu::new(), fastrand::Rng::with_seed(seed));
    for (timer, count) in [1, 2, 3, 5, 20, 21, 99, 100, 101, 250, 400, 400].into_iter().enumerate()
    {
        let name = format!("timer {timer}");
        for index in 0..count {
            let microseconds = match timer % 3 {
                0 => 10f64.powf(random.f64() * 2.5),
                1 => 50.0 + random.f64(),
                _ => {
                    if random.u8(..20) == 0 {
                        900.0
                    } else {
                        0.0
                    }
                }
            };
            gpu.timed(&name, Duration::from_secs_f64(microseconds / 1e6));
            if index % 97 == 3 {
                assert!(telemetry.flush(AMPLE));
                telemetry.take_timer(&name);
            }
        }
    }
    // Hours, and no time at all, in one timer.
    gpu.span("timer 9").in_scope(|| (sleep(ms(20)), sim::set("leap_ns", random.i64(1..9) << 40)));
    gpu.hold();
    drop(gpu.span("timer 9").entered());
    sim::release();
    assert!(telemetry.flush(AMPLE));
}

fn printed_summary(outcome: &Outcome) -> Summary {
    let json = outcome.stdout.lines().find_map(|line| line.split_once("summary: "));
    serde_json::from_str(json.unwrap().1).unwrap()
}

#[test]
fn statistics_agree_with_the_raw_samples_through_takes_and_restarts() {
    let state = scratch().join("state.json");
    let mut runs: Vec<Outcome> = Vec::new();
    for seed in ["1", "2", "3"] {
        runs.push(Program::new().env("STATE", &state).run_case(seed, |seed| {
            let (telemetry, state) = (init(), std::env::var("STATE").unwrap());
            if seed != "1" {
                telemetry.load_state(&state).unwrap();
            }
            record_random_timers(&telemetry, seed.parse().unwrap());
            telemetry.save_state(&state).unwrap();
            println!("summary: {}", serde_json::to_string(&telemetry.summary()).unwrap());
        }));
        let summary = printed_summary(runs.last().unwrap());
        assert_eq!(summary.timers.len(), 12);
        for timer in &summary.timers {
            let spans = runs.iter().flat_map(|run| run.named(&timer.name));
            let samples: Vec<f64> = spans.map(|span| span.double("gpu.duration")).collect();
            assert_describes(timer.gpu.unwrap(), &samples);
            assert_near(
                timer.gpu_share.unwrap() * summary.run_time,
                timer.gpu.unwrap().total,
                1e-6,
            );
            assert_eq!(timer.host.unwrap().count, samples.len() as u64);
        }
    }
}

#[test]
fn host_statistics_agree_with_the_steps_own_totals() {
    Program::new().without_export().run(|| {
        let (telemetry, mut random) = (init(), fastrand::Rng::with_seed(7));
        for n in 1..=200 {
            let _step = telemetry.step(n);
            info_span!("load").in_scope(|| sleep(Duration::from_micros(random.u64(..900))));
        }
        let samples: Vec<f64> =
            telemetry.take_steps().iter().map(|step| step.host["load"]).collect();
        assert_eq!(samples.len(), 200);
        assert_describes(telemetry.summary().timer("load").unwrap().host.unwrap(), &samples);
    });
}

#[test]
fn a_take_resets_one_timer_and_a_late_result_is_in_the_next() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        gpu.timed("forward", ms(10));
        gpu.timed("backward", ms(20));
        let first = telemetry.take_timer("forward").unwrap();
        assert_eq!((first.host.unwrap().count, first.gpu, first.pending), (1, None, 1));

        sim::release();
        assert!(telemetry.flush(AMPLE));
        assert_eq!(telemetry.timer("forward").unwrap().gpu.unwrap().count, 1, "reading keeps it");
        let second = telemetry.take_timer("forward").unwrap();
        assert_eq!((second.host, second.pending), (None, 0));
        assert_true_duration(second.gpu.unwrap().total, ms(10));
        assert_eq!(
            (telemetry.take_timer("forward"), telemetry.take_timer("misspelt")),
            (None, None)
        );

        assert_eq!(telemetry.timer("backward").unwrap().host.unwrap().count, 1);
        let whole = telemetry.summary().timer("forward").cloned().unwrap();
        assert_eq!((whole.host.unwrap().count, whole.gpu.unwrap().count), (1, 1));
    });
}

#[test]
fn a_running_timer_has_its_host_time_so_far() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu, began) = (init(), Gpu::new(), std::time::Instant::now());
        let open = [gpu.span("epoch").entered(), gpu.span("epoch").entered()];
        sleep(ms(30));
        let timer = telemetry.timer("epoch").unwrap();
        assert!((0.06..=2.0 * began.elapsed().as_secs_f64()).contains(&timer.running.unwrap()));
        assert_eq!((timer.host, timer.gpu), (None, None));
        assert!(telemetry.summary().to_string().contains("still running: "));

        open[0].record("otel.name", "renamed");
        drop(open);
        for name in ["epoch", "renamed"] {
            let timer = telemetry.timer(name).unwrap();
            assert_eq!((timer.running, timer.host.unwrap().count), (None, 1));
        }
    });
}

#[test]
fn a_step_has_totals_once_its_last_gpu_time_is_known_even_if_it_failed() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        for n in 1..=3 {
            let step = || {
                let _step = telemetry.step(n);
                (0..2).for_each(|_| gpu.timed("forward", ms(n)));
                drop(info_span!("lost", gpu.stream = 5).entered());
                assert!(n < 3, "on purpose");
            };
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(step));
        }
        assert_eq!(telemetry.take_steps(), []);
        sim::release();
        assert!(telemetry.flush(AMPLE));
        let steps = telemetry.take_steps();
        assert!(steps.iter().map(|step| step.number).eq(1..=3));
        for step in steps {
            assert_near(step.gpu["forward"], 0.002 * step.number as f64, 4e-6);
            assert!(step.host.keys().eq(["forward", "lost", "step"]) && step.gpu.len() == 1);
        }
        assert_eq!(telemetry.take_steps(), []);

        (4..=2000).for_each(|n| drop(telemetry.step(n)));
        assert!(telemetry.take_steps().iter().map(|step| step.number).eq(977..=2000));
    });
}

#[test]
fn a_pause_stops_the_summary_and_its_clock_but_not_the_traces() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let work = |n| {
            let _step = telemetry.step(n);
            gpu.timed("work", ms(1));
            telemetry.add_bytes("work", 10, 0);
        };
        work(1);
        (0..2).for_each(|_| telemetry.pause());
        let stopped = telemetry.summary().run_time;
        work(2);
        sleep(ms(20));
        assert_eq!(telemetry.summary().run_time, stopped);
        (0..2).for_each(|_| telemetry.resume());
        work(3);
        assert!(telemetry.flush(AMPLE));
        let summary = telemetry.summary();
        let work = summary.timer("work").unwrap();
        assert_eq!(
            (work.host.unwrap().count, work.gpu.unwrap().count, work.bytes_sent),
            (2, 2, 20)
        );
        assert!(summary.run_time > stopped && summary.throughput.unwrap().steps == 2);
        assert!(telemetry.take_steps().iter().map(|step| step.number).eq([1, 3]));
    });
    assert_eq!(
        (outcome.named("work [gpu]").len(), outcome.histogram("work", "gpu").unwrap().count),
        (3, 3)
    );
}

#[test]
fn a_reset_also_forgets_what_was_pending() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        let step = telemetry.step(1);
        gpu.timed("work", ms(50));
        drop(step);
        sleep(ms(20));
        let began = std::time::Instant::now();
        telemetry.reset();
        gpu.timed("work", ms(2));
        sim::release();
        assert!(telemetry.flush(AMPLE));
        let summary = telemetry.summary();
        assert_true_duration(summary.timer("work").unwrap().gpu.unwrap().total, ms(2));
        assert!(summary.run_time <= began.elapsed().as_secs_f64());
        assert_eq!(
            (summary.timers.len(), summary.throughput, telemetry.take_steps()),
            (1, None, vec![])
        );
    });
}

#[test]
fn bytes_give_a_bandwidth_on_the_clock_that_moved_them() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        for _ in 0..2 {
            let span = info_span!(
                "all_reduce",
                gpu.stream = gpu.id(),
                io.sent = 3_000_000usize,
                io.received = 0
            );
            span.in_scope(|| gpu.launch(ms(10)));
            span.record("io.received", 1_000_000);
        }
        info_span!("read", io.received = 500).in_scope(|| sleep(ms(2)));
        telemetry.add_bytes("no timer", 7, 0);
        drop(info_span!("wrong", io.sent = -1, io.received = "lots"));
        assert_eq!(telemetry.timer("all_reduce").unwrap().bandwidth, None, "not the launch's");
        sim::release();

        let summary = telemetry.shutdown(AMPLE).summary;
        let [reduce, read, loose] =
            ["all_reduce", "read", "no timer"].map(|name| summary.timer(name).unwrap());
        assert_eq!((reduce.bytes_sent, reduce.bytes_received), (6_000_000, 2_000_000));
        assert_near(reduce.bandwidth.unwrap(), 4e8, 1e5);
        assert_eq!(read.bandwidth, Some(500.0 / read.host.unwrap().total));
        assert_eq!((loose.bytes_sent, loose.host, loose.bandwidth), (7, None, None));
        let table = summary.to_string();
        assert!(
            table.contains("all_reduce: sent 5.72 MiB, received 1.91 MiB, 381 MiB/s"),
            "{table}"
        );
        assert!(table.contains("no timer: sent 7 B") && !table.contains("wrong: "), "{table}");
    });
    let bytes = |way| {
        outcome.value("timer.io", &[("timer.name", "all_reduce"), ("network.io.direction", way)])
    };
    assert_eq!([bytes("transmit"), bytes("receive")], [Some(6e6), Some(2e6)]);
    outcome.assert_one_warning("whole number of bytes");
}

#[test]
fn one_line_shows_the_chosen_timers_and_logging_it_resets_them() {
    let outcome = Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        (0..4).for_each(|_| gpu.timed("forward", ms(3)));
        sim::release();
        assert!(telemetry.flush(AMPLE));
        let summary = telemetry.summary();
        let host = summary.timer("forward").unwrap().host.unwrap().total * 500.0;
        let line = format!("time (ms) | forward: {host:.2} (gpu 6.00) | never: -");
        assert_eq!(summary.line(&["forward", "never"], 2), line);
        assert_eq!(summary.line(&["forward"], 0), "time (ms) | forward: -");
        (0..2).for_each(|_| telemetry.log_timers(&["forward"], 4));
    });
    let lines: Vec<_> = outcome.stderr.lines().collect();
    assert!(lines[0].ends_with("(gpu 3.00)") && lines[1].ends_with("time (ms) | forward: -"));
}
