//! One batch that serves several requests.

use std::time::{Duration, Instant};

use tracing::Span;
use tracing_gpu::share_batch;

use crate::support::*;

const SHARE: &str = "gpu.duration.estimated_share";

fn request(weight: u64) -> (Span, u64) {
    (info_span!(parent: None, "request", weight), weight)
}

fn batch_of(gpu: &Gpu, requests: &[(Span, u64)]) -> Span {
    let batch = gpu.span("batch");
    share_batch(&batch, requests.iter().map(|(span, weight)| (span, *weight)));
    batch
}

fn serve(gpu: &Gpu, requests: &[(Span, u64)], length: Duration) {
    batch_of(gpu, requests).in_scope(|| gpu.launch(length));
}

#[test]
fn requests_that_end_before_their_batch_is_timed_get_their_weighted_share() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        let began = Instant::now();
        serve(&gpu, &[1, 2, 3].map(request), ms(30));
        println!("at most {}", began.elapsed().as_secs_f64());
        sleep(ms(200));
        sim::release();
    });
    let batch = outcome.span("batch");
    assert_eq!((batch.int("batch.requests"), batch.links.len()), (3, 3));
    for (request, link) in outcome.named("request").into_iter().zip(&batch.links) {
        assert_near(request.double(SHARE), request.int("weight") as f64 * 0.005, 2e-6);
        assert_eq!(request.gpu_keys(), [SHARE]);
        assert_between(request.seconds(), [0.0, outcome.printed("at most ")], 0.0);
        assert_eq!((&link.trace_id, &link.span_id), (&request.trace_id, &request.span_id));
        assert_eq!(link.int("batch.weight"), request.int("weight"));
        assert!(request.links.iter().map(|link| &link.span_id).eq([&batch.span_id]));
    }
    assert!(outcome.histogram("request", "gpu").is_none() && !batch.has(SHARE));
}

#[test]
fn past_the_cap_on_links_every_request_still_leads_to_its_batch() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        serve(&gpu, &[0; 200].map(request), ms(20));
        sim::release();
    });
    let (batch, requests) = (outcome.span("batch"), outcome.named("request"));
    assert_eq!((batch.links.len(), batch.dropped_links_count), (128, 72));
    assert_eq!((batch.int("batch.requests"), requests.len()), (200, 200));
    for request in requests {
        assert_near(request.double(SHARE), 100e-6, 1e-7);
        assert_eq!(request.links[0].span_id, batch.span_id);
    }
}

#[test]
fn shares_add_up_over_batches_and_count_requests_that_are_not_traced() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let requests = [request(1), (Span::none(), 3)];
        for length in [4, 8, 12] {
            gpu.hold();
            serve(&gpu, &requests, ms(length));
            sim::release();
            assert!(telemetry.flush(AMPLE));
        }
    });
    assert_near(outcome.span("request").double(SHARE), 0.006, 2e-6);
    assert!(outcome.named("batch").iter().all(|batch| batch.links.len() == 1));
}

#[test]
fn a_request_with_a_part_missing_arrives_with_no_share() {
    let body = |case: &str| {
        let builder =
            tracing_gpu::builder().pending_timeout(ms(if case == "late" { 50 } else { 60_000 }));
        let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
        let requests = [request(1)];
        serve(&gpu, &requests, ms(1));
        match case {
            "on the host" => share_batch(&info_span!("batch"), [(&requests[0].0, 1)]),
            "stalled" => (gpu.hold(), serve(&gpu, &requests, ms(1))).1,
            _ => std::mem::forget(batch_of(&gpu, &requests)),
        }
        drop(requests);
        if case == "late" {
            sleep(ms(100));
            assert!(telemetry.flush(AMPLE));
            end_abruptly();
        }
        assert_eq!(telemetry.shutdown(ms(3000)).spans_lost, 0);
    };
    for case in ["on the host", "stalled", "never closed", "late"] {
        assert!(!Program::new().run_case(case, body).span("request").has(SHARE), "{case}");
    }
}

#[test]
fn only_so_many_requests_wait_for_their_batches() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (tracing_gpu::builder().max_pending(5).init().unwrap(), Gpu::new());
        gpu.hold();
        serve(&gpu, &[1; 8].map(request), ms(8));
        sim::release();
    });
    let requests = outcome.named("request");
    assert_eq!((requests.len(), requests.iter().filter(|r| r.has(SHARE)).count()), (8, 5));
    outcome.assert_one_warning("5 are already waiting for their batches");
}

#[test]
fn a_request_that_ends_before_its_batch_is_not_held_up_by_an_idle_aggregator() {
    let outcome = Program::new().env("OTEL_BSP_SCHEDULE_DELAY", "1").run(|| {
        let telemetry = init();
        // The aggregator goes to sleep soon after this, and only a message wakes it.
        assert!(telemetry.flush(AMPLE));
        sleep(ms(300));
        let batch = info_span!("batch");
        share_batch(&batch, [(&info_span!("request"), 1)]);
        drop(batch);
        sleep(ms(1500));
        end_abruptly();
    });
    assert_eq!(["batch", "request"].map(|name| outcome.named(name).len()), [1, 1]);
}

#[test]
fn unfinished_batches_list_only_so_many_requests_and_a_finished_one_makes_room() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let (huge, many) = (gpu.span("huge"), info_span!("many"));
        share_batch(&huge, std::iter::repeat_n((&many, 1), 1 << 20));
        serve(&gpu, &[request(1)], ms(1));
        drop(huge);
        assert!(telemetry.flush(AMPLE));
        serve(&gpu, &[request(2)], ms(1));
    });
    assert!(outcome.named("request").iter().map(|request| request.has(SHARE)).eq([false, true]));
    outcome.assert_one_warning("already list 1048576");
}
