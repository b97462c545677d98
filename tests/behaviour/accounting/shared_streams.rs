//! Several threads on one stream, and several streams in one series.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use super::{Resolved, total};
use crate::support::*;

#[test]
fn a_small_tenant_never_pays_for_a_large_ones_kernels() {
    for case in ["one stream", "a stream each"] {
        let outcome = Program::new().run_case(case, |case| {
            let (resolved, first) = (Resolved::default(), Gpu::new());
            let telemetry = resolved.builder().init().unwrap();
            let second = if case == "one stream" { first.clone() } else { Gpu::new() };
            let serve = |tenant, gpu: &Gpu, length| {
                for _ in 0..20 {
                    let _request = info_span!("request", tenant).entered();
                    let _work = gpu.span(tenant).entered();
                    (0..5).for_each(|_| _ = (gpu.launch(length), sleep(ms(1))));
                }
            };
            // With no gaps, whatever a tenant pays beyond its own kernels is another's.
            first.hold();
            second.hold();
            std::thread::scope(|threads| {
                threads.spawn(|| serve("large", &first, ms(10)));
                threads.spawn(|| serve("small", &second, Duration::from_micros(200)));
            });
            sim::release();
            let summary = telemetry.shutdown(AMPLE).summary;
            let in_summary = summary.timer("small").unwrap().gpu_share.unwrap() * summary.run_time;
            println!("paid {:?}", [resolved.bill("large"), resolved.bill("small"), in_summary]);
        });
        let [large, small, in_summary]: [f64; 3] = outcome.printed("paid ");
        let of = |tenant| total(&outcome, "gpu.time", &[("tenant", tenant)]);
        assert!(small < 0.0201 && large < 1.0001, "{small}, {large}");
        for (one, other) in [(small, of("small")), (large, of("large")), (small, in_summary)] {
            assert_near(one, other, 1e-4);
        }
        assert_near(small + large + of("(shared)"), 1.02, 1e-4);
        let shared = outcome.named("small").into_iter().filter(|s| s.has("gpu.duration.shared"));
        if case == "one stream" {
            let others = shared.map(|span| span.double("gpu.duration.shared")).sum();
            assert_near(others, of("(shared)"), 1e-4);
            assert_near(total(&outcome, "gpu.time", &[("timer.name", "(shared)")]), others, 1e-4);
            outcome.assert_one_warning("A stream for each worker would divide it");
        } else {
            assert_near(small, 0.02, 1e-4);
            assert_eq!((shared.count(), outcome.warnings()), (0, vec![]));
        }
    }
}

#[test]
fn a_span_that_only_awaits_another_threads_work_is_no_rival() {
    let outcome = Program::new().run(|| {
        let (resolved, gpu) = (Resolved::default(), Gpu::new());
        let telemetry = resolved.builder().init().unwrap();
        gpu.hold();
        let parent = info_span!("request", tenant = "parent", gpu.stream = gpu.id());
        let child = parent.in_scope(|| gpu.span("child"));
        parent.in_scope(|| on_thread("worker", || child.in_scope(|| gpu.launch(ms(30)))));

        let requests =
            ["a", "b"].map(|tenant| info_span!("request", tenant, gpu.stream = gpu.id()));
        let batch = gpu.span("batch");
        tracing_gpu::share_batch(&batch, requests.iter().zip([1, 3]));
        requests[0].in_scope(|| on_thread("scheduler", || batch.in_scope(|| gpu.launch(ms(40)))));
        drop((parent, child, requests, batch));
        sim::release();
        drop(telemetry);
        for (tenant, truth) in [("parent", 30), ("a", 10), ("b", 30)] {
            assert_true_duration(resolved.bill(tenant), ms(truth));
        }
    });
    for (timer, truth) in [("child", 30), ("batch", 40), ("request", 0), ("(shared)", 0)] {
        assert_true_duration(total(&outcome, "gpu.time", &[("timer.name", timer)]), ms(truth));
    }
    assert_eq!(outcome.warnings(), [""; 0]);
}

#[test]
fn streams_of_one_series_count_their_overlaps_once() {
    for case in ["unnamed", "per-thread"] {
        let outcome = Program::new().run_case(case, |case| {
            let (_telemetry, first, together) = (init(), Gpu::new(), Barrier::new(4));
            let per_thread = Gpu::on(first.cuda.context().per_thread_stream());
            let work = |gpu: Gpu| {
                for _ in 0..5 {
                    together.wait();
                    gpu.timed("work", ms(100));
                    gpu.cuda.synchronize().unwrap();
                }
            };
            let gpus =
                [(); 4].map(|()| if case == "unnamed" { Gpu::new() } else { per_thread.clone() });
            let began = Instant::now();
            std::thread::scope(|threads| gpus.map(|gpu| drop(threads.spawn(|| work(gpu)))));
            println!("took {}", began.elapsed().as_secs_f64());
        });
        let busy = outcome.value("gpu.stream.busy", &[]).unwrap();
        assert_between(busy, [0.5, outcome.printed("took ")], 1e-3);
        assert!(total(&outcome, "gpu.time", &[("timer.name", "work")]) >= 2.0 - 1e-4);
    }
}
