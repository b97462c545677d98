//! Continuous batching: a request's length and whole cost, sampled batches, and the manual's recipe.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use example_support::simulator;
use tracing::debug_span;
use tracing_gpu::{builder, share_batch};

use crate::support::*;

const COST: &str = "request.gpu_time";

fn decode(gpu: &Gpu, request: &tracing::Span, length: Duration) {
    let batch = info_span!(parent: None, "decode", gpu.stream = gpu.id());
    share_batch(&batch, [(request, 1), (&info_span!(parent: None, "neighbour"), 1)]);
    batch.in_scope(|| info_span!("layer").in_scope(|| gpu.launch(length)));
}

#[test]
fn a_request_that_is_entered_once_and_then_held_covers_its_batches() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu, request) = (init(), Gpu::new(), info_span!("request"));
        drop(request.enter());
        for _ in 0..20 {
            decode(&gpu, &request, ms(10));
            gpu.cuda.synchronize().unwrap();
        }
        drop(request);
    });
    let request = outcome.span("request");
    assert!(request.end_time_unix_nano >= outcome.named("decode")[19].end_time_unix_nano);
    assert!(
        request.seconds() >= 0.2 && outcome.histogram("request", "host").unwrap().sum >= Some(0.2)
    );
}

#[test]
fn a_request_has_its_whole_cost_and_each_part_wherever_its_prefill_is() {
    for case in
        ["child", "grandchild", "in the scheduler", "timed long before", "timed last", "parts"]
    {
        let outcome = Program::new().run_case(case, |case| {
            let (gpu, other, kept) = (Gpu::new(), Gpu::new(), Kept::default());
            let mut provider = None;
            let telemetry = if case == "parts" {
                let (telemetry, parts) = builder().build_parts().unwrap();
                install(&parts, provider.insert(provider_of(parts.span_processor(kept.batched()))));
                telemetry
            } else {
                init()
            };
            let request = info_span!("request");
            let of_prefill = if case == "timed last" { &other } else { &gpu };
            let layers =
                || (0..4).for_each(|_| info_span!("layer").in_scope(|| of_prefill.launch(ms(25))));
            of_prefill.hold();
            match case {
                "grandchild" => request.in_scope(|| {
                    info_span!("handler").in_scope(|| gpu.span("prefill").in_scope(layers))
                }),
                "in the scheduler" => gpu
                    .span("turn")
                    .in_scope(|| info_span!(parent: &request, "prefill").in_scope(layers)),
                _ => request.in_scope(|| of_prefill.span("prefill").in_scope(layers)),
            }
            if case == "timed long before" {
                sim::release();
                assert!(telemetry.flush(AMPLE));
            }
            gpu.hold();
            (0..2).for_each(|_| decode(&gpu, &request, ms(10)));
            drop(request);
            sim::release();
            drop(telemetry);
            if let Some(provider) = provider {
                provider.shutdown().unwrap();
                assert_eq!([kept.having("request.gpu_time.prefill"), kept.having(COST)], [1, 3]);
            }
        });
        let Some(request) = outcome.named("request").pop() else {
            assert_eq!(case, "parts");
            continue;
        };
        for (part, seconds) in [("", 0.11), (".prefill", 0.1), (".decode", 0.01)] {
            assert_near(request.double(&format!("{COST}{part}")), seconds, 5e-6);
        }
        assert_eq!(request.attributes.iter().filter(|pair| pair.key.starts_with(COST)).count(), 3);
        assert_near(request.double("gpu.duration.estimated_share"), 0.01, 5e-6);
    }
}

#[test]
fn a_cost_with_a_part_missing_is_absent_and_the_share_stays() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu, request) = (init(), Gpu::new(), info_span!("request"));
        drop(info_span!(parent: &request, "prefill", gpu.stream = 3).entered());
        decode(&gpu, &request, ms(1));
    });
    let request = outcome.span("request");
    assert!(request.has("gpu.duration.estimated_share") && !request.has(COST));
}

#[test]
fn batches_are_sampled_by_name_with_all_inside_them_and_shares_and_metrics_stay_exact() {
    for sampler in ["parentbased_always_on", "always_on"] {
        let outcome = Program::new().env("OTEL_TRACES_SAMPLER", sampler).run(|| {
            let (_telemetry, gpu) =
                (builder().sample_named("decode", 0.1).init().unwrap(), Gpu::new());
            let request = info_span!("request");
            gpu.hold();
            (0..300).for_each(|_| decode(&gpu, &request, Duration::from_micros(512)));
            sim::release();
            drop(request);
        });
        let (request, batches) = (outcome.span("request"), outcome.named("decode"));
        assert!((5..70).contains(&batches.len()) && outcome.named("layer").len() == batches.len());
        assert!(
            request.links.iter().map(|link| &link.span_id).eq(batches.iter().map(|b| &b.span_id))
        );
        assert_near(request.double(COST), 150.0 * 512e-6, 1e-5);
        assert_eq!(outcome.histogram("decode", "gpu").unwrap().count, 300);
    }
}

#[test]
fn a_span_that_is_filtered_out_or_a_call_that_comes_late_gets_one_warning_with_the_fix() {
    for (case, said) in [
        ("request", "DefaultMakeSpan::new().level(Level::INFO)"),
        ("batch", "a batch span that is filtered out"),
        ("late", "call share_batch before the batch's work"),
    ] {
        let outcome = Program::new().run_case(case, |case| {
            let (_telemetry, gpu) = (builder().label("tenant").init().unwrap(), Gpu::new());
            for _ in 0..3 {
                let http = axum::http::Request::new(());
                let request = match case {
                    "request" => tower_http::trace::MakeSpan::make_span(
                        &mut tower_http::trace::DefaultMakeSpan::new(),
                        &http,
                    ),
                    _ => info_span!("request"),
                };
                let batch = if case == "batch" { debug_span!("batch") } else { gpu.span("batch") };
                if case == "late" {
                    batch.in_scope(|| gpu.launch(ms(1)));
                }
                share_batch(&batch, [(&request, 1)]);
            }
        });
        outcome.assert_one_warning(said);
    }
}

#[test]
fn the_manuals_recipe_is_the_examples_code() {
    let read = |path: &str| std::fs::read_to_string(repository().join(path)).unwrap();
    let code = read("examples/streaming/main.rs") + &read("examples/streaming/scheduler.rs");
    let manual = read("docs/services.md");
    let blocks =
        manual.split("```rust,ignore\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let lines =
        Vec::from_iter(blocks.flat_map(str::lines).map(str::trim).filter(|l| !l.starts_with("//")));
    assert!(lines.len() > 15);
    lines.into_iter().for_each(|line| assert!(code.contains(line), "{line}"));
}

/// Runs the example under a load of three tenants. Returns what each cost by the example's own
/// kernel lengths and the batch sizes in its answers, and how many requests there were.
fn serve_three_tenants(endpoint: &str) -> (BTreeMap<&'static str, f64>, usize) {
    let mut command = Command::new(example("streaming"));
    command.args(["--port=0", "--otlp-endpoint", endpoint]).env_clear();
    command.env("LD_LIBRARY_PATH", simulator::build(None).unwrap());
    command.envs([
        ("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"),
        ("OTEL_TRACES_SAMPLER_ARG", "0.2"),
    ]);
    let mut service = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(service.stdout.take().unwrap()).lines();
    let url = output.next().unwrap().unwrap().strip_prefix("Listening on ").unwrap().to_owned();

    let client = |seed: u64| {
        let (mut random, tenant) =
            (fastrand::Rng::with_seed(seed), ["acme", "beta", "zeta"][seed as usize % 3]);
        let cost = |_| {
            let (prompt, tokens) = (random.u32(5..60), random.usize(5..30));
            let request = ureq::post(format!("{url}/generate?prompt={prompt}&tokens={tokens}"));
            let request = request.config().proxy(None).build().header("x-tenant", tenant);
            let answer = request.send_empty().unwrap().into_body().read_to_string().unwrap();
            let sizes =
                answer.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
            assert_eq!(sizes.clone().count(), tokens);
            f64::from(prompt) * 0.002 + sizes.map(|size| 0.04 / size).sum::<f64>()
        };
        (tenant, (0..8).map(cost).sum::<f64>())
    };
    let costs = std::thread::scope(|threads| {
        Vec::from_iter(
            Vec::from_iter((0..10).map(|seed| threads.spawn(move || client(seed))))
                .into_iter()
                .map(|t| t.join()),
        )
    });
    // SAFETY: it has no preconditions, and the process is one that we started.
    assert_eq!(unsafe { libc::kill(service.id() as i32, libc::SIGINT) }, 0);
    output.for_each(|line| println!("{}", line.unwrap()));
    assert!(service.wait().unwrap().success());
    let mut truth = BTreeMap::new();
    costs
        .into_iter()
        .map(Result::unwrap)
        .for_each(|(tenant, cost)| *truth.entry(tenant).or_default() += cost);
    (truth, 80)
}

#[test]
#[ignore = "builds and starts the real Collector, Jaeger and Prometheus; .ci/run runs it"]
fn the_recipe_bills_each_tenant_within_one_percent_in_prometheus_with_a_fifth_sampled() {
    let backends = Backends::start();
    let (truth, requests) = serve_three_tenants(&backends.url("OTLP_HTTP_PORT"));
    for timer in ["request", "queue", "first_token"] {
        let count = format!(r#"timer_duration_seconds_count{{timer_name={timer:?}}}"#);
        eventually("the last collection", || {
            (backends.series(&count) == requests as f64).then_some(())
        });
    }
    let bills = backends.bills("max_over_time");
    for (tenant, seconds) in truth {
        let counted = bills[tenant];
        println!("{tenant}: {counted:.4} s counted, {seconds:.4} s true");
        assert_near(counted, seconds, seconds / 100.0);
    }
    let query = [("service", "streaming"), ("operation", "request"), ("limit", "200")];
    let found = backends.get("JAEGER_PORT", "/api/traces", &query).unwrap();
    let traces = found["data"].as_array().unwrap();
    assert!((2..requests / 2).contains(&traces.len()), "{} traces", traces.len());
    let (spans, request) = backends.trace_with(traces[0]["traceID"].as_str().unwrap(), "request");
    let length = |name| {
        spans.iter().find(|span| span["operationName"] == name).unwrap()["duration"].as_f64()
    };
    assert!(length("queue") < length("first_token") && length("first_token") < length("request"));
    let [whole, prefill, decode] = ["", ".prefill", ".decode"]
        .map(|part| tag(&request, &format!("{COST}{part}")).as_f64().unwrap());
    assert_near(whole, prefill + decode, 1e-6);
}

#[test]
fn a_span_that_is_entered_again_from_inside_is_in_its_requests_cost_once() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        let request = info_span!("request");
        gpu.hold();
        request.in_scope(|| {
            let _prefill = gpu.span("prefill").entered();
            let layer = info_span!("layer");
            layer.in_scope(|| layer.in_scope(|| gpu.launch(ms(20))));
        });
        decode(&gpu, &request, ms(10));
        sim::release();
    });
    assert_near(outcome.span("request").double(COST), 0.025, 4e-6);
}

#[test]
fn a_request_has_its_own_times_while_its_batch_is_still_open() {
    Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let (step, batch) = (telemetry.step(1), info_span!(parent: None, "batch"));
        let request = gpu.span("request");
        share_batch(&batch, [(&request, 1)]);
        request.in_scope(|| gpu.launch(ms(5)));
        drop((request, step));
        assert!(telemetry.flush(AMPLE));
        assert_eq!(telemetry.timer("request").unwrap().gpu.map(|gpu| gpu.count), Some(1));
        assert_eq!(telemetry.take_steps().len(), 1);
    });
}

#[test]
fn a_span_with_entries_inside_and_outside_its_parent_is_in_the_cost_once() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        let request = info_span!("request");
        gpu.hold();
        let layer = request.in_scope(|| {
            let _prefill = gpu.span("prefill").entered();
            let layer = gpu.span("layer");
            layer.in_scope(|| gpu.launch(ms(5)));
            layer
        });
        layer.in_scope(|| gpu.launch(ms(5)));
        decode(&gpu, &request, ms(10));
        sim::release();
    });
    assert_near(outcome.span("request").double(COST), 0.015, 4e-6);
}
