//! A request's trace explains its length, with its runs of batches and its waits.

use std::time::Duration;

use opentelemetry_proto::tonic::trace::v1::Span as Exported;
use tracing::Span;
use tracing_gpu::opentelemetry::trace::{TraceContextExt, TracerProvider};
use tracing_gpu::tracing_opentelemetry::{self, OpenTelemetrySpanExt};
use tracing_gpu::tracing_subscriber::{prelude::*, registry};
use tracing_gpu::{ClockError, ClockReading, DeviceClock, builder, share_batch};

use super::Resolved;
use crate::support::*;

const WAIT: &str = "request.wait";
const LONGEST: &str = "request.longest_wait";
const BEHIND: &str = "request.longest_wait.behind";
/// The most by which placing marks on the host's clock may change a wait.
const PLACING: f64 = 1e-3;

fn batch_of<'a>(gpu: &Gpu, name: &str, requests: impl IntoIterator<Item = &'a Span>) -> Span {
    let batch = info_span!(parent: None, "batch", otel.name = name, gpu.stream = gpu.id());
    share_batch(&batch, requests.into_iter().map(|request| (request, 1)));
    batch
}

fn decode(gpu: &Gpu, request: &Span, times: usize, length: Duration) {
    (0..times).for_each(|_| batch_of(gpu, "decode", [request]).in_scope(|| gpu.launch(length)));
}

/// Another request's prefill, with layers inside it.
fn prefill_another(gpu: &Gpu, length: Duration) {
    let _other = info_span!(parent: None, "other").entered();
    let _prefill = gpu.span("prefill").entered();
    (0..4).for_each(|_| info_span!("layer").in_scope(|| gpu.launch(length / 4)));
}

/// Runs what `queue` launches with no gaps, for `N` requests. They open inside a batch named `first`
/// and close inside one named `last`, so they wait only behind those kernels, however slow the host is.
fn serve<const N: usize>(gpu: &Gpu, queue: impl FnOnce(&[Span; N])) {
    let first = batch_of(gpu, "first", []).entered();
    gpu.cuda.synchronize().unwrap();
    let requests = std::array::from_fn(|number| info_span!(parent: None, "request", number));
    share_batch(&first, requests.iter().map(|request| (request, 1)));
    gpu.hold();
    drop(first);
    queue(&requests);
    let _last = batch_of(gpu, "last", &requests).entered();
    sim::release();
    gpu.cuda.synchronize().unwrap();
    drop(requests);
}

/// The children that we have added to a request, in order.
fn explanation<'a>(outcome: &'a Outcome, request: &Exported) -> Vec<&'a Exported> {
    let mut children = outcome.children(request);
    let is_ours = |name: &str| name.starts_with("wait") || name.ends_with("[batches]");
    children.retain(|child| is_ours(&child.name));
    children.sort_by_key(|child| child.start_time_unix_nano);
    children
}

fn names<'a>(spans: &[&'a Exported]) -> Vec<&'a str> {
    spans.iter().map(|span| span.name.as_str()).collect()
}

fn links_to(from: &Exported, to: &Exported) -> bool {
    from.links.iter().any(|link| link.trace_id == to.trace_id && link.span_id == to.span_id)
}

fn wait_behind_a_prefill(gpu: &Gpu) {
    serve(gpu, |[request]| {
        decode(gpu, request, 30, ms(2));
        // A scheduler's turn holds the stream for longer, but it is the prefill that is named.
        gpu.span("turn").in_scope(|| {
            prefill_another(gpu, ms(420));
            gpu.launch(ms(4));
        });
        decode(gpu, request, 20, ms(2));
    });
}

#[test]
fn a_request_shows_its_runs_of_unsampled_batches_and_the_prefill_that_it_waited_behind() {
    let outcome = Program::new().run(|| {
        let builder = builder().sample_named("decode", 0.0);
        let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
        wait_behind_a_prefill(&gpu);
        println!("kernels ended {}", sim::kernel_end());
        assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
    });
    let (request, prefill) = (outcome.span("request"), outcome.span("prefill"));
    assert_near(request.double(WAIT), 0.424, PLACING);
    assert_near(request.double(LONGEST), 0.424, PLACING);
    assert_eq!(request.text(BEHIND), "prefill");
    assert!(links_to(request, prefill));
    assert_eq!(outcome.named("decode").len(), 0);

    let children = explanation(&outcome, request);
    let (run, wait) = ("decode [batches]", "wait behind prefill");
    assert_eq!(names(&children), ["first [batches]", run, wait, run, "last [batches]"]);
    assert_eq!([1, 3].map(|at| children[at].int("batch.count")), [30, 20]);
    let ended: f64 = outcome.printed("kernels ended ");
    for (at, began_before_end, seconds) in [(1, 0.524, 0.06), (2, 0.464, 0.424), (3, 0.04, 0.04)] {
        let start = children[at].start_time_unix_nano as f64 / 1e9;
        assert_near(start, ended - began_before_end, PLACING);
        assert_near(children[at].seconds(), seconds, PLACING);
    }
    assert!(links_to(children[2], prefill));
    let keys = children.iter().flat_map(|child| &child.attributes).map(|pair| pair.key.as_str());
    assert_eq!(Vec::from_iter(keys), ["batch.count"; 4]);
}

#[test]
fn an_application_with_its_own_provider_or_its_own_export_gets_the_same_children() {
    let body = |case: &str| {
        let (gpu, kept) = (Gpu::new(), Kept::default());
        if case == "parts" {
            let (telemetry, parts) = builder().build_parts().unwrap();
            let provider = provider_of(parts.span_processor(kept.batched()));
            install(&parts, &provider);
            wait_behind_a_prefill(&gpu);
            drop(telemetry);
            provider.shutdown().unwrap();
            assert_eq!([kept.having(WAIT), kept.having("batch.count")], [2, 4]);
        } else {
            let builder = builder().trace_ids(|span| {
                let ids = span.context().span().span_context().clone();
                Some((ids.trace_id().to_bytes(), ids.span_id().to_bytes()))
            });
            let (_telemetry, layer) = builder.build_layer().unwrap();
            let tracer = provider_of(kept.batched()).tracer("app");
            registry().with(tracing_opentelemetry::layer().with_tracer(tracer)).with(layer).init();
            wait_behind_a_prefill(&gpu);
        }
    };
    Program::new().run_case("parts", body);
    let outcome = Program::new().run_case("ids", body);
    let (request, wait) = (outcome.span("request [gpu]"), outcome.span("wait behind prefill"));
    assert_near(request.double(WAIT), 0.424, PLACING);
    assert_eq!(wait.parent_span_id, request.parent_span_id);
    assert_eq!(wait.links[0].span_id, outcome.span("prefill [gpu]").parent_span_id);
    assert_eq!(outcome.named("decode [batches]").len(), 2);
}

/// One kernel, with the requests that it is for and the name of its timer.
struct Kernel {
    timer: &'static str,
    requests: Vec<usize>,
    micros: u64,
}

fn random_kernels(seed: u64) -> Vec<Kernel> {
    let mut random = fastrand::Rng::with_seed(seed);
    let kernel = |_| {
        let timer = ["decode", "decode", "in a batch", "sample", "no span"][random.usize(..5)];
        let requests = match timer {
            "no span" => Vec::new(),
            "sample" => vec![random.usize(..3)],
            _ => (0..3).filter(|_| random.bool()).collect(),
        };
        let longest = if random.u8(..25) == 0 { 40_000 } else { 900 };
        Kernel { timer, requests, micros: random.u64(200..longest) }
    };
    (0..800).map(kernel).collect()
}

#[test]
fn the_waits_in_random_schedules_are_the_kernels_of_others_and_the_children_are_few() {
    side_by_side(&["1", "2", "3", "4"], |seed| {
        let outcome = Program::new().run_case(seed, |seed| {
            let (_telemetry, gpu) = (init(), Gpu::new());
            serve::<3>(&gpu, |all| {
                // These stay open, so nothing inside them reaches its request by closing.
                let handlers = all.each_ref().map(|own| info_span!(parent: own, "handler"));
                for Kernel { timer, requests, micros } in random_kernels(seed.parse().unwrap()) {
                    let length = Duration::from_micros(micros);
                    let members = requests.iter().map(|&number| &all[number]);
                    match timer {
                        "decode" => batch_of(&gpu, timer, members).in_scope(|| gpu.launch(length)),
                        "sample" => handlers[requests[0]].in_scope(|| gpu.timed(timer, length)),
                        "in a batch" => {
                            let batch = info_span!(parent: None, "on the host");
                            share_batch(&batch, members.map(|request| (request, 1)));
                            batch.in_scope(|| gpu.timed(timer, length));
                        }
                        _ => gpu.launch(length),
                    }
                }
            });
        });
        let kernels = random_kernels(seed.parse().unwrap());
        let seconds = |all: &[Kernel]| all.iter().map(|own| own.micros).sum::<u64>() as f64 / 1e6;
        assert_eq!(outcome.named("request").len(), 3);
        for request in outcome.named("request") {
            let is_own = |kernel: &Kernel| kernel.requests.contains(&(request.int("number") as _));
            let mut gaps = Vec::from_iter(kernels.split(is_own));
            gaps.sort_by(|a, b| seconds(b).total_cmp(&seconds(a)));
            assert_near(request.double(WAIT), gaps.iter().map(|gap| seconds(gap)).sum(), PLACING);
            assert_near(request.double(LONGEST), seconds(gaps[0]), PLACING);
            let held_most = |timer: &&str| {
                let own = gaps[0].iter().filter(|kernel| kernel.timer == *timer);
                own.map(|kernel| kernel.micros).sum::<u64>() as f64 / 1e6 > seconds(gaps[0]) / 2.0
            };
            let behind = ["decode", "in a batch", "sample"].into_iter().find(held_most);
            assert_eq!(request.has(BEHIND).then(|| request.text(BEHIND)), behind, "seed {seed}");

            let (runs, mut waits): (Vec<_>, Vec<_>) =
                explanation(&outcome, request).into_iter().partition(|own| own.has("batch.count"));
            waits.sort_by(|a, b| b.seconds().total_cmp(&a.seconds()));
            assert_eq!(waits.len(), 8);
            for (wait, gap) in waits.iter().zip(&gaps) {
                assert_near(wait.seconds(), seconds(gap), PLACING);
            }
            let batches = kernels.iter().filter(|own| is_own(own) && own.timer != "sample").count();
            let counted: i64 = runs.iter().map(|run| run.int("batch.count")).sum();
            assert_eq!(counted, batches as i64 + 2);
            assert!(runs.len() <= 2 * 9 + 2, "{:?}", names(&runs));
        }
    });
}

#[test]
fn a_wait_is_behind_what_held_its_stream_or_else_its_card_and_never_another_card() {
    for (case, behind) in [("stream", Some("prefill")), ("card", Some("copy")), ("other", None)] {
        let outcome = Program::new().sim("devices=2").run_case(case, |case| {
            let (telemetry, gpu) = (init(), Gpu::new());
            let beside = Gpu::on_device(usize::from(case == "other"));
            serve(&gpu, |[_]| {
                match case {
                    "stream" => prefill_another(&gpu, ms(800)),
                    _ => gpu.launch(ms(800)),
                }
                beside.hold();
                beside.timed("copy", ms(600));
            });
            drop(telemetry);
        });
        let request = outcome.span("request");
        assert_near(request.double(LONGEST), 0.8, PLACING);
        assert_eq!(request.has(BEHIND).then(|| request.text(BEHIND)), behind, "{case}");
    }
}

#[test]
fn a_wait_behind_thousands_of_short_batches_is_named_for_them() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) =
            (builder().sample_named("decode", 0.01).init().unwrap(), Gpu::new());
        let other = info_span!("other");
        serve(&gpu, |[_]| decode(&gpu, &other, 4000, Duration::from_micros(64)));
    });
    let (request, wait) = (outcome.span("request"), outcome.span("wait behind decode"));
    assert_near(request.double(WAIT), 0.256, PLACING);
    assert!(outcome.named("decode").iter().any(|batch| links_to(wait, batch)));
    assert_eq!(outcome.child(outcome.span("other"), "decode [batches]").int("batch.count"), 4000);
}

#[test]
fn a_request_waits_before_its_first_work_and_after_its_last_in_a_batch_or_not() {
    for case in ["batched", "alone"] {
        let outcome = Program::new().run_case(case, |case| {
            let (_telemetry, gpu) = (init(), Gpu::new());
            let ahead = gpu.span("prefill").entered();
            gpu.hold();
            drop(ahead);
            let before_opening = wall_seconds();
            let request = info_span!("request");
            let after_opening = wall_seconds();
            gpu.timed("prefill", ms(60));
            match case {
                "batched" => decode(&gpu, &request, 1, ms(30)),
                _ => info_span!(parent: &request, "own", gpu.stream = gpu.id())
                    .in_scope(|| gpu.launch(ms(30))),
            }
            sim::release();
            gpu.cuda.synchronize().unwrap();
            sleep(ms(20));
            let before_closing = wall_seconds();
            drop(request);
            let open = [before_closing - after_opening, wall_seconds() - before_opening];
            println!("waited {:?}", open.map(|seconds| seconds - 0.03));
        });
        let request = outcome.span("request");
        assert_between(request.double(WAIT), outcome.printed("waited "), PLACING);
        let wait = outcome.child(request, "wait behind prefill");
        assert!(wait.start_time_unix_nano >= request.start_time_unix_nano);
        assert!(wait.seconds() > 0.059, "{}", wait.seconds());
        let after = outcome.children_named(request, "after last GPU work");
        assert_eq!(after.len(), usize::from(case == "batched"));
    }
}

#[test]
fn a_request_that_waits_for_nothing_or_only_briefly_has_no_child_for_it() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        info_span!("tokenizing").in_scope(|| (sleep(ms(30)), gpu.timed("forward", ms(1))));
        let request = info_span!("brief");
        gpu.hold();
        decode(&gpu, &request, 2, ms(2));
        drop(request);
        sim::release();
    });
    let (tokenizing, brief) = (outcome.span("tokenizing"), outcome.span("brief"));
    assert!(tokenizing.double(LONGEST) > 0.029);
    assert!(!tokenizing.has(BEHIND));
    assert_eq!(names(&outcome.children(tokenizing)), ["forward"]);
    // Only a slow host can make this one long.
    if brief.double(WAIT) < 0.01 {
        assert_eq!(names(&outcome.children(brief)), [""; 0]);
    }
}

#[test]
fn a_request_with_any_work_that_we_cannot_place_has_no_waits() {
    for case in ["skipped", "untimed", "on the host", "inside"] {
        let outcome = Program::new().run_case(case, |case| {
            let (telemetry, gpu) = (init(), Gpu::new());
            serve(&gpu, |[request]| {
                prefill_another(&gpu, ms(40));
                match case {
                    "skipped" => {
                        telemetry.set_time_one_in(4);
                        decode(&gpu, request, 16, ms(1));
                        telemetry.set_time_one_in(1);
                    }
                    "untimed" => drop(info_span!(parent: request, "own", gpu.stream = 3).entered()),
                    "on the host" => share_batch(&info_span!("batch"), [(request, 1)]),
                    _ => decode(&gpu, &info_span!(parent: request, "generate"), 1, ms(50)),
                }
            });
        });
        let request = outcome.span("request");
        assert_eq!([WAIT, LONGEST, BEHIND].map(|key| request.has(key)), [false; 3], "{case}");
        assert_eq!(names(&explanation(&outcome, request)), [""; 0], "{case}");
        assert_eq!(request.has("request.gpu_time"), ["skipped", "inside"].contains(&case));
    }
}

#[test]
fn work_from_before_a_span_became_a_request_is_never_taken_for_a_wait() {
    for (case, is_known) in [("in a child", true), ("left to its parent", false)] {
        let outcome = Program::new().run_case(case, |case| {
            let (telemetry, gpu) = (init(), Gpu::new());
            let around = if case == "in a child" { Stream::host().id() } else { gpu.id() };
            let _around = info_span!("around", gpu.stream = around).entered();
            let before_opening = wall_seconds();
            let generate = info_span!("generate");
            generate.in_scope(|| gpu.timed("prefill", ms(200)));
            assert!(telemetry.flush(AMPLE));
            decode(&gpu, &generate, 1, ms(10));
            gpu.cuda.synchronize().unwrap();
            drop(generate);
            println!("at most {}", wall_seconds() - before_opening - 0.21);
        });
        let request = outcome.span("generate");
        assert_eq!(
            (request.has("request.gpu_time"), request.has(WAIT)),
            (true, is_known),
            "{case}"
        );
        if is_known {
            assert_between(request.double(WAIT), [0.0, outcome.printed("at most ")], PLACING);
        }
    }
}

/// Its readings come so late that a window could have run anywhere in half a second.
struct LateClock;

impl DeviceClock for LateClock {
    type Begun = ();
    type Ended = ();

    fn begin(&self) -> Result<(), ClockError> {
        Ok(())
    }

    fn end(&self, (): ()) -> Result<(), ClockError> {
        Ok(())
    }

    fn read(&self, (): ()) -> Result<ClockReading, ClockError> {
        sleep(ms(500));
        Ok(ClockReading::lasting(ms(20)))
    }
}

#[test]
fn work_that_is_placed_only_roughly_gives_a_run_but_no_wait() {
    let outcome = Program::new().without_driver().run(|| {
        let (_telemetry, npu) = (init(), Stream::from_clock(LateClock, 0, "NPU"));
        let (request, batch) = (info_span!("request"), info_span!("infer", gpu.stream = npu.id()));
        share_batch(&batch, [(&request, 1)]);
        sleep(ms(30));
        batch.in_scope(|| ());
    });
    let request = outcome.span("request");
    assert_eq!([WAIT, LONGEST].map(|key| request.has(key)), [false; 2]);
    assert_eq!(names(&outcome.children(request)), ["infer [batches]"]);
}

#[test]
fn children_that_a_full_queue_refuses_are_counted_as_lost() {
    let body = |_: &str| {
        let (telemetry, gpu) = (init(), Gpu::new());
        wait_behind_a_prefill(&gpu);
        println!("lost {}", telemetry.shutdown(AMPLE).spans_lost);
    };
    let count = |program: Program| {
        let outcome = program.run_case("", body);
        (outcome.spans.len() + outcome.printed::<usize>("lost "), outcome.named("request").len())
    };
    let (all, requests) = count(Program::new());
    assert_eq!(requests, 1);
    assert_eq!(count(Program::new().env("OTEL_BSP_MAX_QUEUE_SIZE", "5")), (all, 0));
}

#[test]
fn the_callback_has_the_ids_of_a_span_that_is_sampled() {
    let outcome = Program::new().run(|| {
        let (resolved, gpu) = (Resolved::default(), Gpu::new());
        let telemetry = resolved.builder().sample_named("decode", 0.0).init().unwrap();
        decode(&gpu, &info_span!("request"), 1, ms(1));
        info_span!("on the host").in_scope(|| ());
        drop(telemetry);
        for span in resolved.all() {
            println!("{} has {}", span.name, serde_json::json!([span.trace_id, span.span_id]));
        }
    });
    let ids = |name: &str| outcome.printed::<[Option<Vec<u8>>; 2]>(&format!("{name} has "));
    for span in ["request", "on the host"].map(|name| outcome.span(name)) {
        assert_eq!(ids(&span.name), [Some(span.trace_id.clone()), Some(span.span_id.clone())]);
    }
    assert_eq!(ids("decode"), [None, None]);
}
