//! An adopted model's layers by name, self time, and how many of its calls are timed by default.

use std::collections::HashSet;
use std::time::Duration;

use tracing::{Span, trace_span};
use tracing_gpu::{LayerSummary, Summary, Telemetry};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::support::*;

/// Its spans are laid out as those of candle's llama, which has none around the whole model.
struct Llama {
    head: Span,
    blocks: Vec<Block>,
}

struct Block {
    parts: [(Span, Vec<Span>); 2],
    span: Span,
}

fn linear() -> Span {
    trace_span!(target: "llama", "linear")
}

impl Llama {
    fn load(blocks: usize) -> Self {
        let block = |_| Block {
            parts: [
                (trace_span!(target: "llama", "attn"), (0..4).map(|_| linear()).collect()),
                (trace_span!(target: "llama", "mlp"), (0..3).map(|_| linear()).collect()),
            ],
            span: trace_span!(target: "llama", "block"),
        };
        Self { head: linear(), blocks: (0..blocks).map(block).collect() }
    }

    /// Calls `work` in each block's linears, with the block's number and the linear's, from 0 to 6.
    fn forward(&self, work: impl Fn(usize, usize)) {
        for (number, block) in self.blocks.iter().enumerate() {
            let (_block, mut next) = (block.span.enter(), 0..);
            for (part, linears) in &block.parts {
                let _part = part.enter();
                linears.iter().for_each(|own| own.in_scope(|| work(number, next.next().unwrap())));
            }
        }
        drop(self.head.enter());
    }
}

fn adopting() -> Telemetry {
    tracing_gpu::builder().adopt("llama").init().unwrap()
}

fn marked(layers: &[LayerSummary]) -> Vec<String> {
    let of = |layer: &LayerSummary| {
        let inside = marked(&layer.layers).into_iter().map(|own| format!("{}/{own}", layer.name));
        Vec::from_iter(layer.slowdown.map(|_| layer.name.clone()).into_iter().chain(inside))
    };
    layers.iter().flat_map(of).collect()
}

fn tree_of(summary: &Summary) -> Vec<String> {
    let text = summary.to_string();
    let tree = text.split("\n\n").find(|part| part.starts_with("layer ")).expect(&text);
    assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
    tree.lines().skip(1).map(String::from).collect()
}

#[test]
fn the_slow_one_of_thirty_blocks_is_named_and_the_callsites_name_keeps_the_total() {
    let slow = fastrand::Rng::with_seed(142).usize(..30);
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (adopting(), Gpu::new());
        let model = Llama::load(30);
        for _ in 0..4 {
            gpu.hold();
            let length = |block| Duration::from_micros(if block == slow { 1000 } else { 100 });
            gpu.span("token").in_scope(|| model.forward(|block, _| gpu.launch(length(block))));
            sim::release();
            assert!(telemetry.flush(AMPLE));
        }
        let state = scratch().join("state.json");
        telemetry.save_state(&state).unwrap();
        let summary = telemetry.summary();
        println!("{summary}");
        assert_eq!(summary.timers.len(), 5);
        assert_near(summary.timer("block").unwrap().gpu.unwrap().total, 4.0 * 39.0 * 7e-4, 1e-4);
        let names = ["linear".into()].into_iter().chain((0..30).map(|n| format!("block.{n}")));
        assert!(summary.layers.iter().map(|layer| layer.name.clone()).eq(names));
        let (odd, name) = (&summary.layers[1 + slow], format!("block.{slow}"));
        assert_true_duration(odd.mean, ms(7));
        assert_near(odd.slowdown.unwrap(), 10.0, 0.1);
        assert_near(odd.self_time, 0.0, 1e-5);
        assert_true_duration(odd.layers[1].layers[2].self_time, ms(1));
        assert!(marked(&summary.layers).iter().all(|path| path.split('/').next() == Some(&name)));

        let tree = tree_of(&summary);
        assert!(tree.len() <= 10 && tree[1].starts_with("block ×30 "), "{tree:#?}");
        let is_marked = |row: &String| row.starts_with(&name) && row.contains("10.0 times");
        assert!(tree.iter().any(is_marked), "{tree:#?}");
        assert_eq!(tree_of(&Summary::read(&state).unwrap()), tree);
        telemetry.reset();
        assert_eq!(telemetry.summary().layers, []);
    });
    assert_eq!(outcome.histogram("block", "gpu").unwrap().count, 120);
    assert!(outcome.histogram("block.0", "gpu").is_none() && outcome.warnings().is_empty());
}

#[test]
fn a_slow_part_of_a_block_is_found_and_a_few_blocks_are_each_listed() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (adopting(), Gpu::new());
        gpu.hold();
        for _ in 0..4 {
            // A model that is loaded again keeps its layers' names.
            let model = Llama::load(6);
            let length = |block, linear| match (block, linear) {
                (_, 0) => ms(8),
                (2, 5) => ms(3),
                _ => ms(1),
            };
            gpu.span("token").in_scope(|| model.forward(|b, l| gpu.launch(length(b, l))));
        }
        sim::release();
        let summary = telemetry.shutdown(AMPLE).summary;
        assert_eq!(marked(&summary.layers), ["block.2/mlp", "block.2/mlp/linear.1"]);
        let tree = tree_of(&summary);
        let listed = tree.iter().filter_map(|row| row.strip_prefix("block.")?.chars().next());
        assert!(listed.eq('0'..='5'), "{tree:#?}");
    });
}

#[test]
fn layers_are_numbered_as_they_were_loaded_and_those_made_for_an_entry_are_not() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (adopting(), Gpu::new());
        let experts = Vec::from_iter((0..4).map(|_| trace_span!(target: "llama", "expert")));
        gpu.hold();
        for n in [2, 0, 3, 1, 3] {
            let _token = gpu.span("token").entered();
            experts[n].in_scope(|| gpu.launch(ms(n as u64 + 1)));
            (0..3).for_each(|_| drop(linear().entered()));
        }
        sim::release();
        let layers = telemetry.shutdown(AMPLE).summary.layers;
        let found = layers.iter().map(|own| (&*own.name, own.count, (own.mean * 1e3).round()));
        let experts = [("expert.0", 1, 1.0), ("expert.1", 1, 2.0), ("expert.2", 1, 3.0)];
        let expected = [&experts[..], &[("expert.3", 2, 4.0), ("linear", 15, 0.0)]].concat();
        assert_eq!(Vec::from_iter(found), expected);
    });
}

#[test]
fn a_call_with_no_span_around_it_is_one_trace() {
    let outcome = Program::new().run(|| {
        let _telemetry = adopting();
        let model = Llama::load(30);
        (0..11).for_each(|_| model.forward(|_, _| {}));
        on_thread("short-lived", || model.forward(|_, _| {}));
    });
    let traces = HashSet::<_>::from_iter(outcome.spans.iter().map(|span| &span.trace_id));
    assert_eq!((traces.len(), outcome.named("model_call").len()), (12, 12));
    for call in outcome.named("model_call") {
        assert_eq!(outcome.children_named(call, "block").len(), 30);
        assert!(call.parent_span_id.is_empty() && !call.has("unfinished"), "{call:?}");
        assert!(call.end_time_unix_nano >= outcome.child(call, "linear").end_time_unix_nano);
    }
}

#[test]
fn the_trace_of_an_idle_models_last_call_gets_its_root_without_a_shutdown() {
    let outcome = Program::new().run(|| {
        let (closed, has_closed) = std::sync::mpsc::channel();
        let tell = move |span: &tracing_gpu::ResolvedSpan| {
            (span.name == "model_call").then(|| closed.send(span.host));
        };
        let telemetry = tracing_gpu::builder().adopt("llama").on_resolved(tell).init().unwrap();
        let (model, began) = (Llama::load(2), std::time::Instant::now());
        model.forward(|_, _| {});
        let took = began.elapsed().as_secs_f64();
        assert!(has_closed.recv_timeout(AMPLE).unwrap() <= took);
        model.forward(|_, _| {});
        assert!(telemetry.flush(AMPLE));
        end_abruptly();
    });
    assert_eq!(outcome.named("model_call").len(), 2);
}

#[test]
fn self_time_leaves_out_the_timers_inside_on_both_clocks() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        let outer = gpu.span("outer");
        outer.in_scope(|| {
            gpu.launch(ms(3));
            sleep(ms(20));
            info_span!("inner").in_scope(|| {
                gpu.launch(ms(5));
                sleep(ms(30));
                outer.in_scope(|| sleep(ms(10)));
            });
        });
        drop(outer);
        sim::release();
        let summary = telemetry.shutdown(AMPLE).summary;
        let [outer, inner] = ["outer", "inner"].map(|name| summary.timer(name).unwrap());
        assert_true_duration(outer.gpu_self_time.unwrap(), ms(3));
        assert_true_duration(inner.gpu_self_time.unwrap(), ms(5));
        let [of_outer, of_inner] = [outer, inner].map(|timer| timer.host_self_time.unwrap());
        assert!(of_outer >= 0.03 && of_inner >= 0.03, "{summary}");
        assert!(of_inner <= inner.host.unwrap().total - 0.01, "{summary}");
        assert_near(of_outer + of_inner, outer.host.unwrap().total, 0.015);
        let text = summary.to_string();
        let row = text.lines().skip_while(|line| !line.starts_with("outer")).nth(1).unwrap();
        assert_eq!(
            Vec::from_iter(row.split_whitespace().take(4)),
            ["gpu", "1", "8.00ms", "3.00ms"]
        );
    });
}

#[test]
fn calls_that_timing_would_slow_are_timed_at_first_and_then_rarely() {
    let outcome = Program::new().sim("record_ns=10000").run(|| {
        let (telemetry, gpu) = (adopting(), Gpu::new());
        let model = Llama::load(3);
        for token in 1..=1000 {
            let _token = info_span!("token", token, gpu.stream = gpu.id()).entered();
            model.forward(|block, linear| _ = (block + linear == 0).then(|| sleep(ms(4))));
        }
        let summary = telemetry.shutdown(AMPLE).summary;
        let [token, block] = ["token", "block"].map(|name| summary.timer(name).unwrap());
        assert_eq!(block.host.unwrap().count + block.left_out, 3000);
        assert!(block.sampled_one_in.unwrap() > 40 && token.sampled_one_in.is_none());
        let verdict = summary.verdict.as_ref().unwrap();
        let of = |name| verdict.shares.iter().find(|share| share.span.as_deref() == Some(name));
        assert!(of("linear").is_some_and(|own| own.gpu + own.host + own.either > 0.3), "{summary}");
    });
    let tokens = outcome.named("token").into_iter();
    let timed = tokens.filter(|token| !outcome.children_named(token, "block").is_empty());
    let timed = Vec::from_iter(timed.map(|token| token.int("token")));
    assert!(timed.iter().copied().take(16).eq(1..=16) && timed.len() > 16, "{timed:?}");
    assert!(timed[15..].windows(2).all(|pair| pair[1] - pair[0] > 200), "{timed:?}");
    assert_eq!(outcome.named("linear").len(), timed.len() * 22);
    assert_eq!(outcome.histogram("block", "gpu").unwrap().count, timed.len() as u64 * 3);
}

#[test]
fn shares_are_those_of_all_calls_though_timing_makes_the_timed_ones_host_bound() {
    Program::new().without_export().sim("record_ns=100000").run(|| {
        let (telemetry, gpu) = (adopting(), Gpu::new());
        let model = Llama::load(3);
        for _ in 0..300 {
            // A block's kernel takes half as long as its twenty events.
            gpu.span("token").in_scope(|| {
                model.forward(|_, linear| _ = (linear == 0).then(|| gpu.launch(ms(1))));
            });
            gpu.cuda.synchronize().unwrap();
        }
        let summary = telemetry.shutdown(AMPLE).summary;
        let seconds = |name| summary.timer(name).unwrap().gpu_share.unwrap() * summary.run_time;
        assert!(summary.timer("block").unwrap().left_out > 800, "{summary}");
        assert_between(seconds("block"), [0.9, seconds("token")], 0.05);
    });
}

#[test]
fn every_call_is_timed_where_that_costs_nothing_beside_its_gpu_time() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (adopting(), Gpu::new());
        let layer = linear();
        for _ in 0..24 {
            // The device's clock leaps a minute inside each call.
            let leap = || (sleep(ms(1)), sim::set("leap_ns", 60_000_000_000));
            gpu.span("step").in_scope(|| layer.in_scope(leap));
            assert!(telemetry.flush(AMPLE));
        }
        let layer = telemetry.summary().timer("linear").cloned().unwrap();
        assert_eq!((layer.gpu.unwrap().count, layer.sampled_one_in), (24, None));
    });
}

#[test]
fn spans_that_are_made_for_each_call_are_within_the_budget_too() {
    Program::new().without_export().run(|| {
        let telemetry = adopting();
        for _ in 0..1000 {
            info_span!("request").in_scope(|| Llama::load(2).forward(|_, _| {}));
        }
        let block = telemetry.summary().timer("block").cloned().unwrap();
        let timed = block.host.unwrap().count;
        assert!((32..=40).contains(&timed) && timed + block.left_out == 2000, "{block:?}");
    });
}

#[test]
fn a_model_too_large_for_the_tree_gets_one_warning_and_its_timers_count_every_layer() {
    let outcome = Program::new().without_export().run(|| {
        let (telemetry, model) = (adopting(), Llama::load(250));
        (0..2).for_each(|_| model.forward(|_, _| {}));
        let summary = telemetry.summary();
        assert_eq!(summary.timer("linear").unwrap().host.unwrap().count, 2 * (250 * 7 + 1));
        assert_eq!(summary.layers.len(), 251);
        assert_eq!(summary.layers[250].layers, []);
    });
    outcome.assert_one_warning("holds up to 2000 layers");
}

fn warns_of_a_hidden_model(filter: Targets) {
    let outcome = Program::new().patience(AMPLE * 4).run(|| {
        let (_telemetry, layer) = tracing_gpu::builder().adopt("llama").build_layer().unwrap();
        let console =
            tracing_subscriber::fmt::layer().with_ansi(false).with_writer(std::io::stderr);
        tracing_subscriber::registry().with(console).with(layer).with(filter).init();
        let (model, gpu) = (Llama::load(2), Gpu::new());
        gpu.span("token").in_scope(|| model.forward(|_, _| {}));
        let began = std::time::Instant::now();
        sleep(Duration::from_secs(if LevelFilter::current() == LevelFilter::INFO {
            0
        } else {
            28
        }));
        await_console("was adopted from");
        assert!(began.elapsed().as_secs() < 60);
        end_abruptly();
    });
    outcome.assert_one_warning(r#"no DEBUG or TRACE span was adopted from "llama""#);
}

#[test]
fn a_filter_that_hides_every_trace_span_is_warned_of_while_the_service_runs() {
    warns_of_a_hidden_model(Targets::new().with_default(LevelFilter::INFO));
}

#[test]
#[ignore = "waits for 30 s; .ci/run runs it"]
fn a_filter_that_hides_only_the_model_is_warned_of_within_a_minute() {
    let all_but_the_model = Targets::new().with_target("llama", LevelFilter::INFO);
    warns_of_a_hidden_model(all_but_the_model.with_default(LevelFilter::TRACE));
}
