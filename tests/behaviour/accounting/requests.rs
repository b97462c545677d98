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
