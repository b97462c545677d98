//! One rule bills every request, and agrees with `gpu.time`.

use std::time::Duration;

use tracing_gpu::share_batch;

use super::{Resolved, total};
use crate::support::*;

const COST: &str = "request.gpu_time";

#[test]
fn every_request_has_its_cost_batched_or_not_and_finished_or_not() {
    let costs =
        [("gone", 7), ("leader", 10), ("follower", 20), ("open", 13), ("plain", 3), ("inner", 2)];
    let outcome = Program::new().run(|| {
        let (resolved, gpu) = (Resolved::default(), Gpu::new());
        let telemetry = resolved.builder().init().unwrap();
        let request = |tenant| info_span!(parent: None, "generate", tenant);
        gpu.hold();
        request("gone").in_scope(|| gpu.timed("prefill", ms(7)));

        let leader = info_span!("generate", tenant = "leader", gpu.stream = gpu.id());
        leader.in_scope(|| {
            let batch = info_span!("decode");
            share_batch(&batch, [(&leader, 1), (&request("follower"), 2)]);
            batch.in_scope(|| gpu.launch(ms(30)));
        });
        drop(leader);

        let (open, batch) = (request("open"), gpu.span("decode"));
        open.in_scope(|| gpu.timed("prefill", ms(5)));
        share_batch(&batch, [(&open, 1)]);
        batch.in_scope(|| gpu.launch(ms(8)));
        drop(batch);

        info_span!("connection").in_scope(|| {
            let _request = info_span!("call", otel.kind = "server", tenant = "plain").entered();
            gpu.timed("forward", ms(3));
            let inner = info_span!("generate", tenant = "inner");
            share_batch(&gpu.span("decode").entered(), [(&inner, 1)]);
            inner.in_scope(|| gpu.timed("forward", ms(2)));
        });
        gpu.timed("warm-up", ms(50));
        sim::release();
        drop(telemetry);

        costs.iter().for_each(|&(who, truth)| assert_true_duration(resolved.bill(who), ms(truth)));
        let all = resolved.all();
        assert_near(all.iter().filter_map(|span| span.request_gpu_time).sum(), 0.055, 1e-5);
        assert!(
            all.iter().filter(|s| s.is_unfinished).map(|s| s.label("tenant")).eq([Some("open")])
        );
    });
    for (tenant, truth) in costs {
        let labels = [("tenant", tenant)];
        let span = outcome.spans.iter().find(|span| span.has_all(&labels)).unwrap();
        assert_true_duration(span.double(COST), ms(truth));
        assert_true_duration(total(&outcome, "gpu.time", &labels), ms(truth));
    }
    assert_near(total(&outcome, "gpu.time", &[]), 0.105, 1e-5);
}

#[test]
fn a_request_of_which_a_tenth_is_timed_has_an_estimate() {
    let outcome = Program::new().run(|| {
        let (resolved, gpu) = (Resolved::default(), Gpu::new());
        let telemetry = resolved.builder().time_one_in(10).init().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        gpu.hold();
        for _ in 0..12 {
            let requests = [(); 4].map(|()| info_span!("request", tenant = "acme"));
            requests.iter().for_each(|own| own.in_scope(|| gpu.timed("prefill", ms(5))));
            for _ in 0..25 {
                let batch = gpu.span("decode");
                share_batch(&batch, requests.iter().map(|request| (request, 1)));
                batch.in_scope(|| gpu.launch(Duration::from_micros(random.u64(3700..=4300))));
            }
        }
        sim::release();
        drop(telemetry);
        assert_near(resolved.bill("acme"), 48.0 * 0.03, 48.0 * 0.003);
        assert!(resolved.all().iter().all(|span| span.is_estimate == (span.name == "request")));
    });
    assert_eq!(outcome.named("request").len(), 48);
    for request in outcome.named("request") {
        assert_near(request.double(COST), 0.03, 0.003);
        assert!(request.flag("request.estimated"));
    }
}

#[test]
fn four_hundred_tenants_with_thirty_timers_each_keep_their_whole_bills() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (tracing_gpu::builder().label("tenant").init().unwrap(), Gpu::new());
        gpu.hold();
        for timer in 0..30 {
            for tenant in 0..400 {
                let _request = info_span!("request", tenant).entered();
                gpu.timed(&format!("t{timer}"), Duration::from_micros(64));
            }
        }
        sim::release();
        telemetry.shutdown(AMPLE);
    });
    for tenant in 0..400 {
        let paid = total(&outcome, "gpu.time", &[("tenant", &tenant.to_string())]);
        assert_near(paid, 30.0 * 64e-6, 2e-5);
    }
    outcome.assert_one_warning("(other) for its timer's name");
}

#[test]
fn a_cost_is_on_a_span_that_has_its_tenant_wherever_the_labels_are() {
    Program::new().run(|| {
        let (resolved, gpu) = (Resolved::default(), Gpu::new());
        let telemetry = resolved.builder().label("model").init().unwrap();
        let job = |tenant| {
            info_span!("job", tenant, gpu.stream = gpu.id()).in_scope(|| gpu.launch(ms(4)))
        };
        let forward = || info_span!("forward", model = "llama").in_scope(|| gpu.launch(ms(4)));
        gpu.hold();
        info_span!("serve").in_scope(|| job("under a root"));
        info_span!("worker", model = "llama").in_scope(|| job("under a worker"));
        info_span!("request").in_scope(|| job("under a request"));
        info_span!("request", tenant = "above").in_scope(|| gpu.span("prefill").in_scope(forward));
        let batch = gpu.span("batch");
        share_batch(&batch, [(&info_span!("generate", tenant = "in a batch"), 1)]);
        batch.in_scope(forward);
        drop(batch);
        sim::release();
        drop(telemetry);
        for tenant in ["under a root", "under a worker", "under a request", "above", "in a batch"] {
            assert_true_duration(resolved.bill(tenant), ms(4));
        }
        assert_eq!(resolved.all().iter().filter(|span| span.request_gpu_time.is_some()).count(), 5);
    });
}

#[test]
fn an_untimed_batch_inside_a_timed_span_leaves_its_request_with_no_cost() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        let (request, _turn) = (info_span!("request"), gpu.span("turn").entered());
        let batch = info_span!("batch");
        share_batch(&batch, [(&request, 1)]);
        gpu.begin_capture();
        batch.in_scope(|| gpu.launch(ms(1)));
        gpu.end_capture().unwrap();
    });
    assert!(outcome.span("batch").untimed() == "capturing" && !outcome.span("request").has(COST));
}

#[test]
fn a_request_has_its_cost_so_far_if_its_scheduler_runs_on_through_shutdown() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu, request) = (init(), Gpu::new(), info_span!("request"));
        let (decoded, has_decoded) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            loop {
                let batch = gpu.span("decode");
                share_batch(&batch, [(&request, 1)]);
                batch.in_scope(|| gpu.launch(ms(400)));
                drop(batch);
                sleep(ms(200));
                _ = decoded.send(());
            }
        });
        has_decoded.iter().take(2).for_each(drop);
        drop(telemetry);
    });
    let timed = outcome.named("decode").into_iter().filter(|batch| batch.has("gpu.duration"));
    let truth = timed.map(|batch| batch.double("gpu.duration")).sum();
    assert!(truth >= 0.8);
    assert_near(outcome.span("request").double(COST), truth, 1e-6);
}

#[test]
fn a_span_that_is_open_at_shutdown_keeps_the_time_between_those_inside_it() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        let _request = gpu.span("work").entered();
        gpu.launch(ms(6));
        gpu.timed("inner", ms(1));
        sim::release();
        drop(telemetry);
    });
    assert_true_duration(total(&outcome, "gpu.time", &[("timer.name", "work")]), ms(6));
}
