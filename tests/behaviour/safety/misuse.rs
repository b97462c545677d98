//! Whatever the application does, there is no panic and no deadlock.

use std::cell::Cell;
use std::fmt;

use tracing::field::Empty;
use tracing::level_filters::LevelFilter;
use tracing::{Span, debug_span, info};
use tracing_gpu::tracing_subscriber::layer::Identity;
use tracing_gpu::tracing_subscriber::prelude::*;
use tracing_gpu::{Error, Telemetry, tracing_subscriber};

use crate::support::*;

/// `init` puts its layers together in another way once any layer has a filter of its own.
const COMPOSITIONS: [&str; 2] = ["alone", "beside another layer"];

fn start(composition: &str) -> Telemetry {
    match composition {
        "alone" => init(),
        _ => tracing_gpu::builder()
            .layer(Identity::new().with_filter(LevelFilter::TRACE))
            .init()
            .unwrap(),
    }
}

#[test]
fn init_beside_another_subscriber_fails_and_leaves_nothing_running() {
    let outcome = Program::new().run(|| {
        tracing_subscriber::fmt().init();
        let threads = status("Threads");
        assert!(matches!(tracing_gpu::init(), Err(Error::SubscriberAlreadySet)));
        info!("still theirs");
        eventually("our threads to end", || (status("Threads") == threads).then_some(()));
    });
    assert!(outcome.stdout.contains("still theirs") && outcome.spans.is_empty());
}

#[test]
fn leaked_guards_cost_only_their_own_spans() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let leak = || std::mem::forget((telemetry.step(1), gpu.span("leaked").entered()));
        std::thread::scope(|threads| threads.spawn(leak).join().unwrap());
        leak();
        let step = telemetry.step(2);
        gpu.timed("after", ms(1));
        drop(step);
        assert!(telemetry.flush(AMPLE));
        assert!(telemetry.shutdown(AMPLE).summary.timer("leaked").unwrap().running.is_some());
    });
    let steps = outcome.named("step");
    assert!(steps.iter().map(|step| step.flag("timer.unfinished")).eq([true, true, false]));
    let after = outcome.child(steps[2], "after");
    assert!(after.has("gpu.duration") && after.int("step.number") == 2);
}

#[test]
fn spans_and_steps_may_exit_in_any_order() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        let (step, first) = (telemetry.step(1), gpu.span("first").entered());
        gpu.launch(ms(1));
        let second = info_span!("second").entered();
        gpu.launch(ms(2));
        drop((step, first));
        gpu.launch(ms(4));
        drop(second);
        drop(info_span!("after").entered());
        sim::release();
    });
    assert_true_duration(outcome.span("first").double("gpu.duration"), ms(3));
    assert_true_duration(outcome.span("second").double("gpu.duration"), ms(6));
    assert!(
        outcome.span("after").gpu_keys().is_empty() && !outcome.span("after").has("step.number")
    );
}

#[test]
fn a_stream_that_is_made_up_or_of_the_wrong_type_is_unknown() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        gpu.timed("real", ms(1));
        macro_rules! each {
            ($($value:expr),*) => { $(drop(info_span!("work", gpu.stream = $value).entered());)* };
        }
        each!(0, -1, i64::MIN, u64::MAX, gpu.id() + 16, gpu.id() as f64, true, "compute");
        each!(tracing::field::debug(&gpu.stream), gpu.id().to_string());
    });
    assert!(outcome.named("work").iter().map(|span| span.untimed()).eq(["unknown_stream"; 10]));
    outcome.assert_one_warning("the id() of a Stream");
}

struct Traces(i64);

impl fmt::Debug for Traces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        info_span!("formatting", gpu.stream = self.0).in_scope(|| info!("formatting"));
        tracing::Span::current().record("other", 1);
        f.write_str("formatted")
    }
}

#[test]
fn a_field_may_trace_while_it_is_formatted() {
    for composition in COMPOSITIONS {
        let outcome = Program::new().run_case(composition, |composition| {
            let (_telemetry, gpu) = (start(composition), Gpu::new());
            let value = tracing::field::debug(Traces(gpu.id()));
            let span = info_span!(
                "work",
                gpu.stream = gpu.id(),
                early = value,
                late = Empty,
                other = Empty
            );
            span.in_scope(|| {
                span.record("late", &value);
                info!(value, "event");
            });
        });
        let work = outcome.span("work");
        assert!(
            work.has("gpu.duration") && [work.text("early"), work.text("late")] == ["formatted"; 2]
        );
        assert!(outcome.named("formatting").iter().all(|span| span.has("gpu.duration")));
    }
}

#[test]
fn a_parent_that_the_filter_hides_passes_on_its_own_parent_stream_and_step() {
    for composition in COMPOSITIONS {
        let outcome = Program::new().run_case(composition, |composition| {
            let (telemetry, gpu) = (start(composition), Gpu::new());
            let (_step, _outer) = (telemetry.step(3), gpu.span("outer").entered());
            let hidden = debug_span!("hidden").entered();
            info_span!("inner").in_scope(|| info!("hello"));
            drop(info_span!(parent: &hidden, "explicit").entered());
        });
        let inner = outcome.child(outcome.span("outer"), "inner");
        assert!(
            inner.has("gpu.duration") && inner.int("step.number") == 3 && inner.events.len() == 1
        );
        assert!(outcome.span("explicit").has("gpu.duration") && outcome.named("hidden").is_empty());
    }
}

#[test]
fn spans_that_close_on_another_thread_are_never_taken_for_each_other() {
    let outcome = Program::new().run(|| {
        let _telemetry = init();
        for number in 0..200u64 {
            let span = info_span!("work", number, step.number = number);
            span.in_scope(|| ());
            std::thread::spawn(move || span.in_scope(|| drop(info_span!("inner")))).join().unwrap();
        }
    });
    assert!(
        outcome
            .named("work")
            .iter()
            .map(|work| outcome.child(work, "inner").int("step.number"))
            .eq(0..200)
    );
    assert!(outcome.named("work").iter().map(|work| work.int("number")).eq(0..200));
}

#[test]
fn a_span_that_closes_as_its_thread_ends_has_its_gpu_time() {
    thread_local!(static KEPT: Cell<Option<Span>> = const { Cell::new(None) });
    for composition in COMPOSITIONS {
        let outcome = Program::new().run_case(composition, |composition| {
            let (_telemetry, gpu) = (start(composition), Gpu::new());
            let work = || {
                // Made before ours, so destroyed after them.
                KEPT.set(None);
                let span = gpu.span("kept");
                span.in_scope(|| gpu.launch(ms(1)));
                KEPT.set(Some(span));
            };
            std::thread::scope(|threads| threads.spawn(work).join().unwrap());
        });
        assert!(outcome.span("kept").has("gpu.duration"), "{composition}");
    }
}

struct Calls<F>(F);

impl<F: Fn()> fmt::Debug for Calls<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0();
        f.write_str("formatted")
    }
}

/// That console holds the lock on a span's extensions while it formats a field of it.
fn beside_the_stock_console() -> tracing_gpu::Telemetry {
    use tracing_subscriber::prelude::*;
    let (telemetry, layer) = tracing_gpu::builder().build_layer().unwrap();
    tracing_subscriber::registry().with(tracing_subscriber::fmt::layer()).with(layer).init();
    telemetry
}

#[test]
fn a_field_may_open_spans_while_the_stock_console_formats_it() {
    Program::new().without_export().run(|| {
        let telemetry = beside_the_stock_console();
        let span = info_span!("work", late = Empty);
        let inside = || drop([info_span!("inner"), info_span!(parent: &span, "inner")]);
        let record = || _ = span.record("late", tracing::field::debug(Calls(inside)));
        span.in_scope(|| {
            record();
            tracing::debug_span!("not_a_timer").in_scope(record);
        });
        assert!(telemetry.timer("inner").unwrap().host.unwrap().count >= 4);
    });
}

#[test]
fn a_field_that_panics_in_the_stock_console_unwinds_as_it_does_without_us() {
    let timeline = scratch().join("timeline.json");
    Program::new().without_export().env("TRACING_GPU_TIMELINE", timeline).run(|| {
        let telemetry = beside_the_stock_console();
        let result = std::panic::catch_unwind(|| {
            let span = info_span!("work", late = Empty).entered();
            span.record("late", tracing::field::debug(Calls(|| panic!("in Debug"))));
        });
        assert!(result.is_err());
        assert_eq!(telemetry.timer("work").unwrap().host.unwrap().count, 1);
    });
}

#[test]
fn a_field_that_is_stuck_in_its_formatting_at_shutdown_holds_up_no_other_thread() {
    Program::new().run(|| {
        let (telemetry, (is_stuck, stuck)) = (init(), std::sync::mpsc::channel());
        std::thread::spawn(move || {
            // OpenTelemetry's layer is the second to format it, and holds the span's lock meanwhile.
            let calls = std::cell::Cell::new(0);
            let hang = || {
                if calls.replace(calls.get() + 1) == 1 {
                    is_stuck.send(()).unwrap();
                    sleep(AMPLE * 100);
                }
            };
            drop(info_span!("stuck", field = ?Calls(hang)));
        });
        stuck.recv().unwrap();
        let handle = telemetry.handle();
        telemetry.shutdown(AMPLE);
        drop(info_span!("later"));
        assert!(handle.timer("later").is_some());
    });
}

#[test]
fn an_event_whose_field_traces_while_it_is_evaluated_still_obeys_rust_log() {
    let outcome = Program::new().env("RUST_LOG", "warn").run(|| {
        let _telemetry = init();
        info!(accuracy = info_span!("evaluate").in_scope(|| 0.9), "hidden");
        tracing::warn!(accuracy = info_span!("evaluate").in_scope(|| 0.9), "shown");
    });
    assert!(outcome.stderr.contains("shown"), "{}", outcome.stderr);
    assert!(!outcome.stderr.contains("hidden"), "{}", outcome.stderr);
}
