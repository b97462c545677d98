//! `build_layer` in the application's own subscriber, with and without its own OpenTelemetry layer.

use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_otlp::{Protocol, WithExportConfig};
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use tracing::field::Empty;
use tracing::{debug_span, trace_span};
use tracing_gpu::{Builder, builder, share_batch};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::{FilterExt, LevelFilter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{EnvFilter, Layer, fmt, registry, reload};

use crate::support::*;

pub fn console<S: tracing::Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    fmt::layer().with_ansi(false).with_writer(std::io::stderr).with_filter(LevelFilter::INFO)
}

/// The application's own, which sends to the same receiver.
fn their_provider(sampler: Sampler) -> SdkTracerProvider {
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http();
    let exporter = exporter.with_protocol(Protocol::HttpBinary).build().unwrap();
    SdkTracerProvider::builder().with_sampler(sampler).with_batch_exporter(exporter).build()
}

fn theirs<S>(provider: &SdkTracerProvider) -> impl Layer<S> + use<S>
where
    S: tracing::Subscriber + for<'a> LookupSpan<'a>,
{
    tracing_opentelemetry::layer().with_tracer(provider.tracer("app"))
}

fn with_their_ids() -> Builder {
    builder().trace_ids(|span| {
        let ids = span.context().span().span_context().clone();
        ids.is_sampled().then(|| (ids.trace_id().to_bytes(), ids.span_id().to_bytes()))
    })
}

fn a_step(telemetry: &tracing_gpu::Handle, gpu: &Gpu) {
    let _step = telemetry.step(150);
    gpu.hold();
    gpu.span("forward").in_scope(|| (tracing::info!("hello"), gpu.launch(ms(7))));
    drop(debug_span!("detail").entered());
    // This makes the queue delay longer than an anchor's error.
    sleep(ms(1));
    sim::release();
}

#[test]
fn alone_it_is_all_of_init_in_any_position_and_installs_nothing_global() {
    for case in ["first", "last", "scoped", "and_then", "in a list", "on fmt"] {
        let outcome = Program::new().run_case(case, |case| {
            let ((telemetry, layer), gpu) = (builder().build_layer().unwrap(), Gpu::new());
            let mut _scope = None;
            match case {
                "first" => registry().with(layer).with(console()).init(),
                "last" => {
                    registry().with(EnvFilter::new("info")).with(console()).with(layer).init()
                }
                "scoped" => _scope = Some(registry().with(console()).with(layer).set_default()),
                "and_then" => registry().with(console().and_then(layer)).init(),
                "in a list" => registry().with(vec![console().boxed(), Some(layer).boxed()]).init(),
                _ => {
                    fmt().with_ansi(false).with_writer(std::io::stderr).finish().with(layer).init()
                }
            }
            a_step(&telemetry, &gpu);
            let global = opentelemetry::global::tracer_provider().tracer("global");
            drop(opentelemetry::trace::Tracer::start(&global, "global"));
            let summary = telemetry.shutdown(AMPLE).summary;
            assert!(
                summary.timer("forward").unwrap().gpu.is_some()
                    && summary.timer("detail").is_none()
            );
        });
        let (step, forward) = (outcome.span("step"), outcome.span("forward"));
        assert_true_duration(forward.double("gpu.duration"), ms(7));
        assert_eq!(outcome.device_child(forward).int("step.number"), 150);
        assert_eq!(outcome.reclaim("step").parent_span_id, step.span_id);
        assert_eq!((outcome.logs.len(), &outcome.logs[0].span_id), (1, &forward.span_id), "{case}");
        assert!(
            outcome.histogram("forward", "gpu").is_some() && outcome.named("global").is_empty()
        );
        assert_eq!((outcome.stderr.matches("hello").count(), outcome.warnings().len()), (1, 0));
    }
}

#[test]
fn with_their_ids_the_child_carries_the_times_and_their_spans_and_logs_stay_theirs() {
    for case in ["before", "after", "scoped", "entered on a thread with no subscriber"] {
        let outcome = Program::new().run_case(case, |case| {
            let (provider, gpu) = (their_provider(Sampler::AlwaysOn), Gpu::new());
            let (telemetry, layer) = with_their_ids().build_layer().unwrap();
            let (base, mut _scope) = (registry().with(LevelFilter::INFO).with(console()), None);
            match case {
                "before" => base.with(layer).with(theirs(&provider)).init(),
                "after" => base.with(theirs(&provider)).with(layer).init(),
                _ => _scope = Some(base.with(theirs(&provider)).with(layer).set_default()),
            }
            a_step(&telemetry, &gpu);
            let late = info_span!("late", gpu.stream = Empty, otel.name = Empty);
            let work = || {
                let _inside = late.enter();
                late.record("gpu.stream", gpu.id()).record("otel.name", "renamed");
            };
            match case {
                "before" | "after" | "scoped" => work(),
                _ => std::thread::scope(|threads| drop(threads.spawn(work))),
            }
            drop(late);
            drop(info_span!("unknown", gpu.stream = 3).entered());
            assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
            provider.shutdown().unwrap();
        });
        let forward = outcome.span("forward");
        let child = outcome.device_child(forward);
        assert_true_duration(child.double("gpu.duration"), ms(7));
        assert_near(child.seconds(), 0.007, 1e-5);
        assert!(child.double("gpu.queue_delay") > 500e-6 && child.text("hw.id") == sim::uuid(0));
        assert!(child.int("step.number") == 150 && !forward.has("gpu.duration"));
        assert_eq!(outcome.device_child(outcome.span("unknown")).untimed(), "unknown_stream");
        assert!(outcome.child(outcome.span("late"), "renamed [gpu]").has("gpu.duration"));
        assert_eq!(outcome.reclaim("step").parent_span_id, outcome.span("step").span_id);
        assert!(outcome.logs.is_empty() && outcome.histogram("forward", "gpu").is_some());
        outcome.assert_one_warning("unknown_stream");
    }
}

#[test]
fn only_their_sampled_spans_get_a_child_and_metrics_count_all() {
    // Children come with no parents between them, and a large batch of them must still be split.
    let limit =
        |request: &Seen| if request.bytes > 30_000 { Answer::TooLarge } else { Answer::Accept };
    let outcome = Program::new().receiver(Receiver::judging(limit)).run(|| {
        let (provider, gpu) = (their_provider(Sampler::TraceIdRatioBased(0.3)), Gpu::new());
        let (telemetry, layer) = with_their_ids().build_layer().unwrap();
        registry().with(theirs(&provider).with_filter(LevelFilter::INFO)).with(layer).init();
        for _ in 0..20 {
            (0..50).for_each(|_| gpu.timed("work", ms(0)));
            provider.force_flush().unwrap();
        }
        assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
    });
    let sampled = outcome.named("work");
    assert!(
        (200..400).contains(&sampled.len()) && outcome.named("work [gpu]").len() == sampled.len()
    );
    assert!(sampled.into_iter().all(|span| outcome.device_child(span).has("gpu.duration")));
    assert_eq!(outcome.histogram("work", "gpu").unwrap().count, 1000);
}

#[test]
fn their_request_gets_a_child_that_covers_its_batches_and_has_its_cost() {
    let outcome = Program::new().run(|| {
        let (provider, gpu) = (their_provider(Sampler::AlwaysOn), Gpu::new());
        let (telemetry, layer) = with_their_ids().build_layer().unwrap();
        registry().with(LevelFilter::INFO).with(theirs(&provider)).with(layer).init();
        let request = info_span!("request");
        gpu.hold();
        request.in_scope(|| gpu.timed("prefill", ms(100)));
        gpu.span("scheduler").in_scope(|| {
            for _ in 0..5 {
                sleep(ms(30));
                let batch = info_span!(parent: None, "decode");
                share_batch(&batch, [(&request, 1)]);
                batch.in_scope(|| gpu.launch(ms(2)));
            }
        });
        sim::release();
        drop(request);
        assert!(telemetry.shutdown(AMPLE).summary.timer("request").unwrap().gpu.is_none());
        provider.shutdown().unwrap();
    });
    let request = outcome.span("request");
    let child = outcome.device_child(request);
    assert!(request.seconds() >= 0.15 && request.links.len() == 5 && !child.has("gpu.duration"));
    assert_near(child.seconds(), 0.01, 5e-4);
    for (part, seconds) in [("", 0.11), (".prefill", 0.1), (".decode", 0.01)] {
        assert_near(child.double(&format!("request.gpu_time{part}")), seconds, 1e-5);
    }
}

#[test]
fn adoption_works_alone_and_through_their_layer_with_our_filter() {
    for case in ["alone", "theirs"] {
        let outcome = Program::new().run_case(case, |case| {
            let (provider, gpu) = (their_provider(Sampler::AlwaysOn), Gpu::new());
            let builder = if case == "alone" { builder() } else { with_their_ids() };
            let (telemetry, layer) = builder.adopt("model").build_layer().unwrap();
            let filter = LevelFilter::INFO.or(telemetry.span_filter());
            let theirs = (case == "theirs").then(|| theirs(&provider).with_filter(filter));
            registry().with(theirs).with(console()).with(layer).init();
            let stored = trace_span!(target: "model", "layer");
            gpu.hold();
            (0..3)
                .for_each(|_| gpu.span("call").in_scope(|| stored.in_scope(|| gpu.launch(ms(2)))));
            sim::release();
            drop((stored, telemetry));
            provider.shutdown().unwrap();
        });
        assert_eq!((outcome.named("layer").len(), outcome.named("call").len()), (3, 3));
        for call in outcome.named("call") {
            assert_near(outcome.device_child(outcome.child(call, "layer")).seconds(), 0.002, 1e-5);
        }
        assert_eq!(outcome.warnings(), [""; 0]);
    }
}

#[test]
fn beside_their_layer_of_our_release_and_without_trace_ids_we_stand_back_and_say_so() {
    for case in ["before", "after", "list before", "list after", "and_then"] {
        let outcome = Program::new().run_case(case, |case| {
            let (provider, gpu) = (their_provider(Sampler::AlwaysOn), Gpu::new());
            let (telemetry, layer) = builder().build_layer().unwrap();
            let base = registry().with(LevelFilter::INFO).with(console());
            match case {
                "before" => base.with(layer).with(theirs(&provider)).init(),
                "after" => base.with(theirs(&provider)).with(layer).init(),
                "list before" => base.with(vec![layer.boxed(), theirs(&provider).boxed()]).init(),
                "list after" => base.with(vec![theirs(&provider).boxed(), layer.boxed()]).init(),
                _ => base.with(theirs(&provider).and_then(layer)).init(),
            }
            let open = info_span!("open").entered();
            a_step(&telemetry, &gpu);
            assert!(telemetry.shutdown(AMPLE).summary.timer("forward").unwrap().gpu.is_some());
            drop(open);
            provider.shutdown().unwrap();
        });
        assert!(!outcome.span("forward").has("gpu.duration"), "{case}");
        assert!(!outcome.span("open").has("timer.unfinished"));
        outcome.assert_one_warning("give the builder trace_ids");
    }
}

#[test]
fn a_filter_that_hides_the_spans_gets_one_warning_even_if_it_hides_warnings_too() {
    let cases = [
        ("plain warn", "no INFO span can get GPU time"),
        ("warn", "the span \"named\""),
        ("error", "the span \"named\""),
        ("warn,other=info", "the span \"named\" of behaviour::support::sim gets no GPU time"),
        ("last warn", "no INFO span can get GPU time"),
        ("last other=info", "no span with a gpu.stream was seen"),
        ("behaviour=info", "steps have no span"),
        ("debug span", "the span \"work\""),
        ("debug span, filter last", "no span with a gpu.stream was seen"),
    ];
    side_by_side(&cases.map(|(filter, _)| filter), |filter| {
        let outcome = Program::new().run_case(filter, |filter| {
            let ((telemetry, layer), gpu) = (builder().build_layer().unwrap(), Gpu::new());
            if filter.starts_with("debug span") {
                match filter.ends_with("last") {
                    true => registry().with(layer).with(console()).with(LevelFilter::INFO).init(),
                    false => registry().with(LevelFilter::INFO).with(console()).with(layer).init(),
                }
                return drop((debug_span!("work", gpu.stream = gpu.id()).entered(), telemetry));
            }
            match filter.strip_prefix("last ") {
                None if filter == "plain warn" => {
                    let console = tracing_subscriber::fmt().with_writer(std::io::stderr);
                    console
                        .with_ansi(false)
                        .with_max_level(LevelFilter::WARN)
                        .finish()
                        .with(layer)
                        .init()
                }
                Some(filter) => {
                    registry().with(layer).with(console()).with(EnvFilter::new(filter)).init()
                }
                None => registry().with(EnvFilter::new(filter)).with(console()).with(layer).init(),
            }
            a_step(&telemetry, &gpu);
            // A service never shuts down, and must be told all the same.
            sleep(ms(4500));
            end_abruptly();
        });
        outcome.assert_one_warning(cases.iter().find(|case| case.0 == filter).unwrap().1);
        outcome.assert_one_warning(".with_filter(");
    });
}

#[test]
#[ignore = "takes a minute; .ci/run runs it"]
fn a_service_is_told_of_a_filter_that_comes_after_the_layer_and_hides_every_callsite() {
    let outcome = Program::new().run(|| {
        let ((_telemetry, layer), gpu) = (builder().build_layer().unwrap(), Gpu::new());
        registry().with(layer).with(console()).with(EnvFilter::new("other=info")).init();
        gpu.timed("work", ms(1));
        sleep(ms(65_000));
        end_abruptly();
    });
    outcome.assert_one_warning("no span with a gpu.stream was seen");
}

#[test]
fn other_set_ups_that_lose_the_gpu_time_are_named_too() {
    for (case, said) in [
        ("never added", "was never added to a subscriber"),
        ("no endpoint", "trace_ids needs an endpoint"),
        ("zeros", "ids of all zeros"),
        ("panics", "\"trace_ids\" panicked"),
        ("parts", "use Builder::build_layer with trace_ids"),
    ] {
        let program =
            if case == "no endpoint" { Program::new().without_export() } else { Program::new() };
        let outcome = program.run_case(case, |case| {
            let (gpu, panics) = (Gpu::new(), case == "panics");
            let work = || (0..3).for_each(|_| gpu.timed("work", ms(1)));
            if case == "parts" {
                // A layer of another release is one that we cannot see, just as here.
                let (_telemetry, parts) = builder().build_parts().unwrap();
                registry().with(parts.layer()).with(console()).init();
                return work();
            }
            let ids =
                move |_: &_| if panics { panic!("as asked") } else { Some(([0; 16], [0; 8])) };
            let (_telemetry, layer) = builder().trace_ids(ids).build_layer().unwrap();
            registry().with(console()).with((case != "never added").then_some(layer)).init();
            work();
        });
        outcome.assert_one_warning(said);
    }
}

/// One request of a tenant's, in a batch.
fn a_request(gpu: &Gpu) {
    let (request, batch) = (info_span!("request", tenant = "a"), gpu.span("batch"));
    share_batch(&batch, [(&request, 1)]);
    batch.in_scope(|| gpu.launch(ms(2)));
}

#[test]
fn inside_a_reload_layer_bills_still_work_and_the_warning_names_the_reload() {
    let outcome = Program::new().run(|| {
        let (sender, shares) = std::sync::mpsc::channel();
        let builder =
            builder().label("tenant").on_resolved(move |span| _ = sender.send(span.share));
        let ((telemetry, layer), gpu) = (builder.build_layer().unwrap(), Gpu::new());
        registry().with(console()).with(reload::Layer::new(layer).0).init();
        a_request(&gpu);
        assert!(telemetry.shutdown(AMPLE).summary.timer("batch").unwrap().gpu.is_some());
        assert_eq!(shares.try_iter().flatten().count(), 1);
    });
    outcome.assert_one_warning("our layer is inside a reload::Layer");
    assert!(outcome.value("gpu.time", &[("tenant", "a")]).unwrap() >= 0.0019);
}

#[test]
fn a_layer_that_a_reload_puts_in_says_so() {
    let outcome = Program::new().run(|| {
        let ((_telemetry, layer), gpu) = (builder().build_layer().unwrap(), Gpu::new());
        let (place, handle) = reload::Layer::new(None::<tracing_gpu::GpuLayer>);
        registry().with(place).with(console()).init();
        handle.reload(Some(layer)).unwrap();
        gpu.timed("work", ms(1));
    });
    outcome.assert_one_warning("was put in by a reload");
}

#[test]
fn a_filter_that_is_reloaded_to_warn_is_named_and_one_that_hides_nothing_is_not() {
    let cases = [
        "first warn",
        "last warn",
        "first warn, in batches",
        "last warn, in batches",
        "first debug",
    ];
    side_by_side(&cases, |case| {
        let outcome = Program::new().run_case(case, |case| {
            let ((telemetry, layer), gpu) = (builder().build_layer().unwrap(), Gpu::new());
            let level = if case.contains("warn") { "warn" } else { "debug" };
            let change_filter: Box<dyn FnOnce()> = if case.starts_with("first") {
                let (filter, handle) = reload::Layer::new(EnvFilter::new("info"));
                registry().with(filter).with(console()).with(layer).init();
                Box::new(move || handle.reload(level).unwrap())
            } else {
                let (filter, handle) = reload::Layer::new(EnvFilter::new("info"));
                registry().with(layer).with(console()).with(filter).init();
                Box::new(move || handle.reload(level).unwrap())
            };
            a_request(&gpu);
            assert!(telemetry.flush(AMPLE));
            change_filter();
            if case.ends_with("batches") {
                a_request(&gpu);
            }
            if level == "warn" {
                // A service never shuts down, and must be told all the same.
                await_console("a filter on the whole subscriber");
            }
        });
        match case.contains("warn") {
            true => outcome.assert_one_warning(".with_filter("),
            false => assert_eq!(outcome.warnings(), [""; 0]),
        }
        assert!(!outcome.stderr.contains("tower-http"), "{case}");
    });
}

#[test]
fn asking_whether_a_hidden_log_is_enabled_does_not_hide_the_next_span() {
    let outcome = Program::new().env("TRACING_GPU_FILTER", "info,noisy=off").run(|| {
        let _telemetry = init();
        for _ in 0..3 {
            _ = log::log_enabled!(target: "noisy", log::Level::Info);
            drop(info_span!("work").entered());
        }
    });
    assert_eq!(outcome.named("work").len(), 3);
}
