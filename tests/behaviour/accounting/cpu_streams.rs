//! `Stream::cpu()`, whose device is the calling thread.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use tracing::Dispatch;
use tracing::subscriber::{NoSubscriber, with_default};
use tracing_gpu::tracing_subscriber::{prelude::*, registry};
use tracing_gpu::{Reason, share_batch};

use super::{Resolved, total};
use crate::support::*;

/// Runs `work` in the span. Returns the least and the most for which the thread was inside it.
fn bracket(span: tracing::Span, work: impl FnOnce()) -> [f64; 2] {
    let outside = Instant::now();
    let inside = span.in_scope(|| {
        let began = Instant::now();
        work();
        began.elapsed()
    });
    [inside, outside.elapsed()].map(|time| time.as_secs_f64())
}

#[test]
fn with_no_driver_its_spans_get_times_children_shares_and_waits() {
    let outcome = Program::new().without_driver().run(|| {
        let (_telemetry, cpu) = (init(), Stream::cpu());
        let request = info_span!("request");
        info_span!("prefill", gpu.stream = cpu.id()).in_scope(|| sleep(ms(600)));
        let batch = info_span!("decode", gpu.stream = cpu.id());
        share_batch(&batch, [(&request, 1), (&info_span!("other"), 3)]);
        let inside = bracket(batch, || {
            sleep(ms(5));
            println!("layer {:?}", bracket(info_span!("layer"), || sleep(ms(10))));
        });
        println!("decode {inside:?}");
    });
    let [request, decode, layer] = ["request", "decode", "layer"].map(|name| outcome.span(name));
    for span in [decode, layer] {
        let seconds = span.double("gpu.duration");
        assert_between(seconds, outcome.printed(&format!("{} ", span.name)), 1e-9);
        assert_near(outcome.device_child(span).seconds(), seconds, 1e-6);
        assert_eq!([span.double("gpu.queue_delay"), span.double("gpu.duration.queued")], [0.0; 2]);
        assert_eq!((span.text("hw.id"), span.has("gpu.device")), ("cpu", false));
    }
    let [whole, inner] = [decode, layer].map(|span| span.double("gpu.duration"));
    assert_near(request.double("request.gpu_time"), whole / 4.0, 1e-6);
    assert_near(total(&outcome, "gpu.time", &[("timer.name", "decode")]), whole - inner, 1e-6);
    assert_eq!(request.text("request.longest_wait.behind"), "prefill");
    assert_eq!(outcome.warnings(), [""; 0]);
}

#[test]
fn threads_on_one_or_several_are_no_rivals_and_do_not_wait_behind_each_other() {
    for case in ["one", "several"] {
        let outcome = Program::new().without_driver().run_case(case, |case| {
            let resolved = Resolved::default();
            let (telemetry, common) = (resolved.builder().init().unwrap(), Stream::cpu());
            let all_inside = Barrier::new(4);
            let work = |tenant: &'static str, idle| {
                let cpu = if case == "one" { common.clone() } else { Stream::cpu() };
                let _request = info_span!("request", tenant).entered();
                sleep(ms(idle));
                let forward = info_span!("forward", gpu.stream = cpu.id());
                (tenant, bracket(forward, || (all_inside.wait(), sleep(ms(10))).1))
            };
            let truths = std::thread::scope(|threads| {
                [("a", 0), ("b", 0), ("c", 0), ("late", 200)]
                    .map(|(tenant, idle)| threads.spawn(move || work(tenant, idle)))
                    .map(|thread| thread.join().unwrap())
            });
            drop(telemetry);
            truths.iter().for_each(|&(who, truth)| assert_between(resolved.bill(who), truth, 1e-6));
        });
        assert_eq!(outcome.named("request").len(), 4);
        for key in ["gpu.duration.shared", "request.longest_wait.behind"] {
            assert!(outcome.spans.iter().all(|span| !span.has(key)), "{case}: {key}");
        }
        assert_eq!(outcome.warnings(), [""; 0]);
    }
}

#[test]
fn it_is_not_taken_for_a_card_and_its_time_is_neither_active_nor_idle() {
    let outcome = Program::new().sim("devices=2").run(|| {
        let (telemetry, cpu) = (init(), Stream::cpu());
        let (first, second) = (Gpu::new(), Gpu::on_device(1));
        let _memory = first.allocate(1);
        for _ in 0..3 {
            // This teaches us that a `layer` under card 0 works on card 1.
            first.span("model").in_scope(|| info_span!("layer").in_scope(|| second.launch(ms(1))));
            info_span!("tokenize", gpu.stream = cpu.id(), gpu.memory.track = true).in_scope(|| {
                sleep(ms(5));
                info_span!("layer", is_on_cpu = true).in_scope(|| sleep(ms(5)));
            });
        }
        let summary = telemetry.shutdown(AMPLE).summary;
        let active = summary.timer("tokenize").unwrap().gpu_active.unwrap();
        assert_eq!((active.active, active.unknown), (0.0, active.held));
        println!("{summary}");
    });
    let on_cpu = outcome.spans.iter().filter(|span| span.flag("is_on_cpu"));
    assert_eq!(Vec::from_iter(on_cpu.map(|span| span.text("hw.id"))), ["cpu"; 3]);
    assert!(outcome.named("tokenize").iter().all(|span| !span.has("gpu.memory.before")));
    let mut rows = outcome.stdout.lines().skip_while(|line| !line.starts_with("tokenize"));
    assert_eq!(rows.nth(1).unwrap().split_whitespace().next(), Some("cpu"));
    assert!(outcome.stdout.lines().any(|line| line == "CPU"));
}

#[test]
fn the_verdict_takes_its_spans_for_the_hosts() {
    for case in ["steps", "service"] {
        Program::new().without_driver().without_export().run_case(case, |case| {
            let (telemetry, cpu) = (init(), Stream::cpu());
            for number in 0..40 {
                let _step = (case == "steps").then(|| telemetry.step(number));
                info_span!("forward", gpu.stream = cpu.id()).in_scope(|| sleep(ms(30)));
            }
            let verdict = telemetry.shutdown(AMPLE).summary.verdict;
            let found = verdict.map(|verdict| (verdict.reason, verdict.span));
            let of_steps = (Some(Reason::NoGpuSpans), Some("forward".into()));
            assert_eq!(found, (case == "steps").then_some(of_steps));
        });
    }
}

/// The manual's recipe, in many threads at once, beside one that has no subscriber.
#[test]
fn tests_with_a_telemetry_each_get_only_their_own_spans() {
    let serve = |cpu: &Stream, tenant: &str| {
        let _request = info_span!("request", tenant).entered();
        bracket(info_span!("forward", gpu.stream = cpu.id()), || sleep(Duration::from_micros(500)))
    };
    let test = |number: usize| {
        let (resolved, tenant) = (Resolved::default(), number.to_string());
        let (telemetry, layer) = resolved.builder().build_layer().unwrap();
        let _second = Dispatch::new(NoSubscriber::new());
        let truth = with_default(registry().with(layer), || {
            on_thread("with no subscriber", || _ = serve(&Stream::cpu(), "nobody"));
            serve(&Stream::cpu(), &tenant)
        });
        telemetry.shutdown(AMPLE);
        assert_eq!(resolved.all().len(), 2);
        assert_between(resolved.bill(&tenant), truth, 1e-6);
    };
    let outcome = Program::new().without_driver().without_export().run(|| {
        test(0);
        std::thread::scope(|threads| (1..=16).for_each(|n| drop(threads.spawn(move || test(n)))));
    });
    assert_eq!(outcome.stderr, "");
}
