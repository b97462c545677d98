//! Spans that a model makes once and enters on every call, as candle's do.

use std::collections::HashSet;
use std::sync::Barrier;

use tracing::field::Empty;
use tracing::{Instrument, Span, debug_span, trace_span};
use tracing_gpu::opentelemetry::Context;
use tracing_gpu::opentelemetry::trace::{SpanContext, TraceContextExt, TraceFlags};
use tracing_gpu::{Builder, Telemetry};

use crate::support::*;

struct Model {
    span: Span,
    layers: Vec<Span>,
}

impl Model {
    fn load() -> Self {
        let layer = |index: u64| debug_span!(target: "some_model::layers", "layer", index);
        Self {
            span: trace_span!(target: "some_model", "model"),
            layers: (1..=3).map(layer).collect(),
        }
    }

    /// Calls `work` in each layer, with its number.
    fn forward(&self, work: impl Fn(u64)) {
        let _model = self.span.enter();
        (1..).zip(&self.layers).for_each(|(index, layer)| layer.in_scope(|| work(index)));
    }
}

fn adopting() -> Builder {
    tracing_gpu::builder().adopt("some_model")
}

fn loaded() -> (Telemetry, Model) {
    (adopting().init().unwrap(), Model::load())
}

#[test]
fn each_entry_is_a_span_under_its_caller_on_the_inherited_stream() {
    let outcome = Program::new().run(|| {
        let ((telemetry, model), gpu) = (loaded(), Gpu::new());
        gpu.hold();
        for n in 1..=2 {
            let _step = telemetry.step(n);
            gpu.span("request").in_scope(|| model.forward(|index| gpu.launch(ms(index * n))));
        }
        sim::release();
        drop(model);
        let summary = telemetry.shutdown(AMPLE).summary;
        let layer = summary.timer("layer").unwrap();
        assert_eq!((layer.gpu.unwrap().count, layer.sampled_one_in), (6, None));
        assert_eq!(sim::get("synchronisations"), 0);
    });
    assert_eq!((outcome.named("model").len(), outcome.named("layer").len()), (2, 6));
    for (n, request) in (1..).zip(outcome.named("request")) {
        let model = outcome.child(request, "model");
        assert_true_duration(model.double("gpu.duration"), ms(6 * n));
        let layers = outcome.children_named(model, "layer");
        assert!(layers.iter().map(|layer| layer.int("index")).eq(1..=3));
        for (index, layer) in (1..).zip(layers) {
            assert_true_duration(layer.double("gpu.duration"), ms(index * n));
            assert_eq!(layer.int("step.number"), n as i64);
            assert_eq!(layer.text("target"), "some_model::layers");
            outcome.device_child(layer);
        }
    }
    assert!(outcome.warnings().is_empty());
}

#[test]
fn threads_inside_one_stored_span_at_once_each_have_their_own() {
    let outcome = Program::new().run(|| {
        let ((_telemetry, model), together) = (loaded(), Barrier::new(4));
        std::thread::scope(|threads| {
            for thread in 1..=4 {
                let (model, together, gpu) = (&model, &together, Gpu::new());
                threads.spawn(move || {
                    gpu.hold();
                    let _request = info_span!("request", thread, gpu.stream = gpu.id()).entered();
                    model.forward(|_| {
                        together.wait();
                        gpu.launch(ms(thread));
                    });
                });
            }
        });
        sim::release();
    });
    assert_eq!(outcome.named("request").len(), 4);
    for request in outcome.named("request") {
        let layers = outcome.children_named(outcome.child(request, "model"), "layer");
        assert_eq!(layers.len(), 3);
        for layer in layers {
            assert_eq!(layer.int("gpu.stream"), request.int("gpu.stream"));
            assert_true_duration(layer.double("gpu.duration"), ms(request.int("thread") as u64));
        }
    }
}

#[test]
fn recursion_nests_and_exits_may_come_out_of_order_or_in_a_panic() {
    let outcome = Program::new().run(|| {
        let (_telemetry, model) = loaded();
        info_span!("recursive").in_scope(|| model.span.in_scope(|| model.forward(drop)));
        info_span!("crossed").in_scope(|| {
            let (first, second) = (model.span.enter(), model.layers[0].enter());
            drop(first);
            drop(info_span!("between").entered());
            drop(second);
        });
        let fails = || info_span!("failing").in_scope(|| model.forward(|_| panic!("in a layer")));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(fails)).is_err());
        drop(info_span!("after").entered());
    });
    let inner = outcome.child(outcome.child(outcome.span("recursive"), "model"), "model");
    assert_eq!(outcome.children_named(inner, "layer").len(), 3);
    let layer = outcome.child(outcome.child(outcome.span("crossed"), "model"), "layer");
    outcome.child(layer, "between");
    outcome.child(outcome.child(outcome.span("failing"), "model"), "layer");
    assert!(outcome.span("after").parent_span_id.is_empty());
}

#[test]
fn events_children_and_recorded_fields_belong_to_the_entry() {
    let outcome = Program::new().run(|| {
        let _telemetry = adopting().init().unwrap();
        let stored = trace_span!(target: "some_model", "block", shape = ?[2, 3], cached = Empty);
        for call in 0..3 {
            let _entered = (info_span!("request", call).entered(), stored.enter());
            tracing::info!(call, "inside");
            drop(info_span!("child").entered());
            if call == 1 {
                stored.record("cached", true);
            }
        }
    });
    assert_eq!((outcome.named("request").len(), outcome.logs.len()), (3, 3));
    for (request, log) in outcome.named("request").into_iter().zip(&outcome.logs) {
        let block = outcome.child(request, "block");
        outcome.child(block, "child");
        assert_eq!((block.events.len(), request.events.len()), (1, 0));
        assert_eq!((&log.span_id, log.int("call")), (&block.span_id, request.int("call")));
        assert_eq!((block.text("shape"), block.has("cached")), ("[2, 3]", request.int("call") > 0));
    }
}

#[test]
fn the_spans_open_at_load_are_not_inherited_from_and_are_warned_about() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (adopting().adopt_one_in(2).init().unwrap(), Gpu::new());
        let load = || (telemetry.step(7), gpu.span("load").in_scope(Model::load)).1;
        let model = load();
        for _ in 0..4 {
            info_span!("request").in_scope(|| {
                model.forward(|_| info_span!("child").in_scope(|| tracing::info!("inside")))
            });
        }
        model.forward(drop);
        model.forward(drop);
    });
    outcome.assert_one_warning(r#"the span "load" cannot close"#);
    let load = outcome.span("load");
    assert_eq!(outcome.named("child").len(), 12);
    for span in ["model", "layer", "child"].into_iter().flat_map(|name| outcome.named(name)) {
        assert!(span.trace_id != load.trace_id && !span.has("step.number"), "{span:?}");
        assert!(span.gpu_keys().is_empty());
    }
    let requests: HashSet<_> = outcome.named("request").iter().map(|r| &r.trace_id).collect();
    assert!(outcome.named("child").iter().all(|child| requests.contains(&child.trace_id)));
}

#[test]
fn a_span_made_for_each_call_is_adopted_without_a_warning() {
    let outcome = Program::new().run(|| {
        let _telemetry = adopting().init().unwrap();
        for _ in 0..5 {
            info_span!("request").in_scope(|| Model::load().forward(drop));
        }
    });
    assert_eq!((outcome.named("layer").len(), outcome.warnings().len()), (15, 0));
}

#[test]
fn an_entry_outside_any_span_continues_an_attached_context() {
    let outcome = Program::new().run(|| {
        let (_telemetry, model) = loaded();
        let remote =
            SpanContext::new(7.into(), 9.into(), TraceFlags::SAMPLED, true, Default::default());
        let _attached = Context::new().with_remote_span_context(remote).attach();
        model.forward(drop);
    });
    assert_eq!(outcome.span("model").parent_span_id, 9u64.to_be_bytes());
}

#[test]
fn a_target_that_never_matched_is_reported() {
    let outcome = Program::new().run(|| {
        let too_early = Model::load();
        let _telemetry = adopting().adopt("other-model").adopt("other").init().unwrap();
        too_early.forward(drop);
        drop(trace_span!(target: "other_model::inner", "found").entered());
    });
    outcome.assert_one_warning(r#"from "some_model", "other": "#);
    assert!(outcome.spans.iter().map(|span| &span.name).eq(["found"]));
}

#[test]
fn only_the_targets_quiet_spans_are_adopted_unless_it_is_turned_off() {
    let program = |filter: &str| {
        Program::new().env("TRACING_GPU_FILTER", filter).run(|| {
            let (_telemetry, model) = loaded();
            let loud = info_span!(target: "some_model", "loud");
            (0..2).for_each(|_| loud.in_scope(|| model.forward(drop)));
            drop(trace_span!(target: "some_model_zoo", "stranger").entered());
        })
    };
    for (filter, layers, strangers) in
        [("", 6, 0), ("trace", 6, 1), ("some_model::layers=off", 0, 0)]
    {
        let outcome = program(filter);
        let counts = ["loud", "model", "layer", "stranger"].map(|name| outcome.named(name).len());
        assert_eq!(counts, [1, 2, layers, strangers], "{filter}");
    }
}

#[test]
fn a_future_gets_a_span_for_each_poll() {
    let outcome = Program::new().run(|| {
        let (_telemetry, model) = loaded();
        let work = async {
            tokio::task::yield_now().await;
            tokio::task::yield_now().await;
        };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(work.instrument(model.span.clone()).instrument(info_span!("request")));
    });
    // Three polls, and the future's drop.
    assert_eq!(outcome.children_named(outcome.span("request"), "model").len(), 4);
}

#[test]
fn whole_trees_are_sampled_with_or_without_an_exporter() {
    let body = || {
        let (telemetry, gpu) = (adopting().adopt_one_in(10).init().unwrap(), Gpu::new());
        let model = Model::load();
        for _ in 0..100 {
            gpu.span("request").in_scope(|| model.forward(|_| gpu.launch(ms(0))));
        }
        assert!(telemetry.flush(AMPLE));
        let state = scratch().join("state.json");
        telemetry.save_state(&state).unwrap();
        telemetry.load_state(&state).unwrap();
        let summary = telemetry.summary();
        let row = |name| summary.timer(name).map(|t| (t.gpu.unwrap().count, t.sampled_one_in));
        // The first call is left to chance.
        let calls = row("model").unwrap().0;
        assert!(calls == 10 || calls == 11, "{calls}");
        assert_eq!(
            (row("layer"), row("request")),
            (Some((3 * calls, Some(10))), Some((100, None)))
        );
        let table = summary.to_string();
        assert!(table.contains("\nlayer * ") && table.contains("* sampled: only 1 call in 10"));
    };
    Program::new().without_export().run(body);
    let outcome = Program::new().run(body);
    assert!(outcome.named("model").len() >= 10);
    for model in outcome.named("model") {
        assert_eq!(outcome.children_named(model, "layer").len(), 3);
    }
}

#[test]
fn layers_with_no_span_around_them_are_sampled_in_whole_calls() {
    let outcome = Program::new().run(|| {
        let (_telemetry, model) = (adopting().adopt_one_in(3).init().unwrap(), Model::load());
        for call in 1..=9 {
            let _request = info_span!("request", call).entered();
            model.layers.iter().for_each(|layer| layer.in_scope(|| {}));
        }
    });
    let layers = outcome.named("request").into_iter().map(|r| outcome.children(r).len());
    assert_eq!(layers.skip(1).collect::<Vec<_>>(), [0, 3, 0, 0, 3, 0, 0, 3]);
}

#[test]
fn a_target_or_rate_that_cannot_work_fails_at_init() {
    for (builder, name) in [
        (adopting().adopt(" "), "Builder::adopt="),
        (adopting().adopt("a,b"), "Builder::adopt="),
        (adopting().adopt_one_in(0), "Builder::adopt_one_in="),
    ] {
        assert!(builder.build_parts().unwrap_err().to_string().starts_with(name));
    }
}

#[test]
fn the_console_shows_the_fields_of_an_entry_that_is_not_sampled() {
    let outcome = Program::new().env("RUST_LOG", "model=trace").run(|| {
        let builder = tracing_gpu::builder().adopt("model").adopt_one_in(u64::MAX);
        let _telemetry = builder.init().unwrap();
        let stored = tracing::trace_span!(target: "model", "layer", index = 4);
        stored.in_scope(|| tracing::info!(target: "model", "hello"));
    });
    assert!(outcome.stderr.contains("layer{index=4}: model"));
}
