//! Whose time a span's is, when its request is not simply the span around it.

use std::sync::{Arc, Mutex};

use tracing::{Span, debug_span, trace_span};
use tracing_gpu::{ResolvedSpan, builder, share_batch};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, registry};

use crate::support::*;

/// Runs 63 ms of work for one request, under six names and through spans that are no timers.
fn serve(gpu: &Gpu) {
    let stored = info_span!("load").in_scope(|| trace_span!("layer"));
    let (worker, request) = (info_span!("worker"), info_span!("request", tenant = "acme"));
    // With a quiet console these are disabled, and what is sent to the thread is the request.
    let detail = request.in_scope(|| {
        debug_span!("outer").in_scope(|| debug_span!("detail").in_scope(Span::current))
    });
    let run = |name, length| detail.in_scope(|| gpu.timed(name, ms(length)));
    on_thread("worker", || {
        run("alone", 1);
        worker.in_scope(|| run("in a worker", 2));
        info_span!(parent: &detail, "named", gpu.stream = gpu.id()).in_scope(|| gpu.launch(ms(4)));
    });
    request.in_scope(|| stored.in_scope(|| gpu.timed("stored", ms(8))));
    request.in_scope(|| run("in place", 16));
    let batch = gpu.span("batch");
    share_batch(&batch, [(&request, 1)]);
    batch.in_scope(|| gpu.launch(ms(32)));
}

#[test]
fn a_verbose_console_changes_no_bill() {
    for case in ["quiet", "verbose", "on fmt", "init", "no labels"] {
        let outcome = Program::new().env("RUST_LOG", "trace").run_case(case, |case| {
            let costs = Arc::new(Mutex::new(Vec::new()));
            let own = costs.clone();
            let keep = move |span: &ResolvedSpan| own.lock().unwrap().extend(span.request_gpu_time);
            let builder = builder().on_resolved(keep);
            let builder = if case == "no labels" { builder } else { builder.label("tenant") };
            let telemetry = if case == "init" {
                builder.init().unwrap()
            } else {
                let (telemetry, layer) = builder.build_layer().unwrap();
                let level = if case == "quiet" { LevelFilter::INFO } else { LevelFilter::TRACE };
                if case == "on fmt" {
                    fmt()
                        .with_writer(std::io::sink)
                        .with_max_level(level)
                        .finish()
                        .with(layer)
                        .init();
                } else {
                    let console = fmt::layer().with_writer(std::io::sink).with_filter(level);
                    registry().with(console).with(layer).init();
                }
                telemetry
            };
            let gpu = Gpu::new();
            gpu.hold();
            serve(&gpu);
            sim::release();
            drop(telemetry.shutdown(AMPLE));
            let [cost] = costs.lock().unwrap()[..] else { panic!("{costs:?}") };
            assert_near(cost, 0.063, 1e-4);
        });
        let payer: &[_] = if case == "no labels" { &[] } else { &[("tenant", "acme")] };
        let paid = outcome.points("gpu.time").iter().filter(|point| point.has_all(payer));
        assert_eq!(paid.count(), 6, "{case}");
    }
}

#[test]
fn a_tenant_outranks_the_span_that_a_worker_makes_for_each_job() {
    let outcome = Program::new().run(|| {
        let (telemetry, layer) = builder().label("tenant").build_layer().unwrap();
        registry().with(fmt::layer().with_writer(std::io::sink)).with(layer).init();
        let gpu = Gpu::new();
        gpu.hold();
        let detail = info_span!("request", tenant = "acme").in_scope(|| debug_span!("detail"));
        info_span!("job").in_scope(|| detail.in_scope(|| gpu.timed("work", ms(3))));
        sim::release();
        drop((detail, telemetry));
    });
    assert_true_duration(outcome.value("gpu.time", &[("tenant", "acme")]).unwrap(), ms(3));
}

#[test]
fn spans_that_were_made_in_a_batch_before_it_was_shared_are_its_requests_too() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (builder().label("tenant").init().unwrap(), Gpu::new());
        let requests = ["acme", "zeta"].map(|tenant| info_span!("request", tenant));
        let share = |batch: &Span| share_batch(batch, requests.iter().zip([1, 3]));
        gpu.hold();

        let batch = gpu.span("batch");
        let forward = info_span!(parent: &batch, "forward");
        let layer = info_span!(parent: &forward, "prepared");
        share(&batch);
        batch.in_scope(|| forward.in_scope(|| layer.in_scope(|| gpu.launch(ms(8)))));

        // This batch has its stream from the span around it, and is shared from inside.
        gpu.span("scheduler").in_scope(|| {
            let batch = info_span!("batch").entered();
            info_span!("run").in_scope(|| (share(&batch), gpu.launch(ms(16))));
        });
        sim::release();
    });
    for (name, tenant, length) in
        [("prepared", "acme", 2), ("prepared", "zeta", 6), ("run", "acme", 4), ("run", "zeta", 12)]
    {
        let paid = outcome.value("gpu.time", &[("timer.name", name), ("tenant", tenant)]);
        assert_true_duration(paid.expect(name), ms(length));
    }
    assert_eq!(outcome.warnings(), [""; 0]);
}
