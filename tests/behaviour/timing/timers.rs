//! Which spans get GPU time, and from which stream.

use std::future::poll_fn;
use std::panic::catch_unwind;
use std::task::{Context, Poll, Waker};
use std::thread::scope;
use std::time::Instant;

use example_support::open_device;
use tracing::{Instrument, debug_span};

use crate::support::*;

fn poll_once(future: std::pin::Pin<&mut impl Future>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

async fn yield_once() {
    let mut yielded = false;
    poll_fn(
        |_| if std::mem::replace(&mut yielded, true) { Poll::Ready(()) } else { Poll::Pending },
    )
    .await;
}

#[test]
fn overlapping_streams_each_get_the_time_of_their_work_and_not_of_its_launch() {
    let outcome = Program::new().run(|| {
        let _telemetry = init();
        let (a, b) = (Gpu::new(), Gpu::new());
        let _names = (a.stream.clone().named("compute"), b.stream.clone().named("all-reduce"));
        a.hold();
        b.hold();
        a.timed("a", ms(100));
        b.timed("b", ms(30));
        sim::release();
    });
    let (a, b) = (outcome.span("a"), outcome.span("b"));
    assert_true_duration(a.double("gpu.duration"), ms(100));
    assert_true_duration(b.double("gpu.duration"), ms(30));
    assert_eq!((a.text("gpu.stream.name"), b.text("gpu.stream.name")), ("compute", "all-reduce"));
    assert_ne!(a.int("gpu.stream"), b.int("gpu.stream"));
    assert_eq!((a.int("gpu.device"), a.text("hw.id")), (0, &*sim::uuid(0)));
    let (a_ran, b_ran) = (outcome.device_child(a), outcome.device_child(b));
    assert!(
        a.end_time_unix_nano < a_ran.start_time_unix_nano + 400_000,
        "the host span is the launch"
    );
    assert!(b_ran.end_time_unix_nano < a_ran.end_time_unix_nano);
    assert_eq!(outcome.warnings(), [""; 0]);
}

#[test]
fn nested_timers_inherit_the_stream_until_a_span_names_another() {
    #[tracing::instrument(skip_all, fields(gpu.stream = gpu.id()))]
    fn outer(gpu: &Gpu, other: &Gpu) {
        gpu.launch(ms(1));
        debug_span!("hidden").in_scope(|| info_span!("inner").in_scope(|| gpu.launch(ms(2))));
        debug_span!("other", gpu.stream = other.id()).in_scope(|| other.launch(ms(8)));
        let _host = info_span!("host", gpu.stream = Stream::host().id()).entered();
        info_span!("inside host").in_scope(|| gpu.launch(ms(4)));
    }
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu, other) = (init(), Gpu::new(), Gpu::new());
        gpu.hold();
        other.hold();
        outer(&gpu, &other);
        info_span!("after").in_scope(|| gpu.launch(ms(1)));
        sim::release();
    });
    for (name, milliseconds) in [("outer", 7), ("inner", 2), ("other", 8)] {
        assert_true_duration(outcome.span(name).double("gpu.duration"), ms(milliseconds));
    }
    assert_eq!(outcome.span("inner").int("gpu.stream"), outcome.span("outer").int("gpu.stream"));
    assert_eq!(outcome.span("inner").parent_span_id, outcome.span("outer").span_id);
    for name in ["host", "inside host", "after"] {
        assert_eq!(outcome.span(name).gpu_keys(), [""; 0], "{name}");
    }
    assert!(outcome.named("hidden").is_empty());
}

#[test]
fn many_threads_on_many_devices_and_kinds_of_stream_are_kept_apart() {
    let length = |device: usize, thread: usize| ms((1 + device * 10 + thread) as u64);
    let outcome = Program::new().sim("devices=3").run(|| {
        let _telemetry = init();
        let contexts = [0, 1, 2].map(|device| open_device(device).unwrap());
        let legacy = Gpu::on(contexts[0].default_stream());
        // One `Stream`, which is a different stream on each thread.
        let per_thread = Gpu::on(contexts[1].per_thread_stream());
        scope(|threads| {
            let mut work = vec![(legacy, 0, 0)];
            work.extend((0..4).map(|thread| (per_thread.clone(), 1, thread)));
            work.extend(
                (0..4).map(|thread| (Gpu::on(contexts[2].new_stream().unwrap()), 2, thread)),
            );
            for (gpu, device, thread) in work {
                threads.spawn(move || {
                    gpu.hold();
                    let span = || info_span!("work", gpu.stream = gpu.id(), device, thread);
                    (0..10).for_each(|_| span().in_scope(|| gpu.launch(length(device, thread))));
                });
            }
        });
        sim::release();
    });
    assert_eq!((outcome.named("work").len(), outcome.named("work [gpu]").len()), (90, 90));
    for span in outcome.named("work") {
        let (device, thread) = (span.int("device") as usize, span.int("thread") as usize);
        assert_true_duration(span.double("gpu.duration"), length(device, thread));
        assert_eq!(
            (span.int("gpu.device"), span.text("hw.id")),
            (device as i64, &*sim::uuid(device))
        );
    }
}

#[test]
fn a_future_that_moves_between_threads_gets_the_sum_of_its_polls() {
    let outcome = Program::new().run(|| {
        let _telemetry = init();
        let gpu = Gpu::on(open_device(0).unwrap().per_thread_stream());
        let work = async {
            for milliseconds in [10, 20] {
                gpu.launch(ms(milliseconds));
                yield_once().await;
            }
            gpu.launch(ms(40));
        };
        let mut future = Box::pin(work.instrument(gpu.span("task")));
        for is_last in [false, false, true] {
            let poll = || {
                gpu.hold();
                assert_eq!(poll_once(future.as_mut()), is_last);
                gpu.launch(ms(100));
            };
            scope(|threads| threads.spawn(poll).join().unwrap());
        }
        gpu.hold();
        drop(future);
        sim::release();
    });
    let span = outcome.span("task");
    assert_near(span.double("gpu.duration"), 0.070, 4.0 * 2e-6);
    // Dropping an instrumented future enters its span once more.
    assert_eq!(span.int("gpu.entries"), 4);
    assert_near(outcome.device_child(span).seconds(), 0.040, 800e-6);
}

#[test]
fn a_late_result_stretches_neither_the_span_nor_its_parent() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        let began = Instant::now();
        let handle = info_span!("parent").in_scope(|| {
            let span = gpu.span("child");
            span.in_scope(|| (gpu.launch(ms(20)), sleep(ms(5))));
            span
        });
        let at_most = began.elapsed().as_secs_f64();
        drop(info_span!("left").entered());
        sleep(ms(200));
        drop(handle);
        sim::release();
        let summary = telemetry.shutdown(AMPLE).summary;
        assert_between(summary.timer("child").unwrap().host.unwrap().total, [0.005, at_most], 0.0);
        println!("at most {at_most}");
    });
    let (child, left) = (outcome.span("child"), outcome.span("left"));
    assert_true_duration(child.double("gpu.duration"), ms(20));
    assert_between(child.seconds(), [0.005, outcome.printed("at most ")], 0.0);
    for span in [child, outcome.span("parent")] {
        assert!(
            span.end_time_unix_nano <= left.start_time_unix_nano,
            "{} was stretched",
            span.name
        );
    }
}

#[test]
fn every_way_of_leaving_a_span_closes_it_once() {
    fn returns_early(gpu: &Gpu) -> Option<()> {
        let _span = gpu.span("early").entered();
        gpu.launch(ms(1));
        None?
    }
    fn recurses(gpu: &Gpu, span: &tracing::Span, depth: u32) {
        let _entered = span.enter();
        gpu.launch(ms(1));
        (depth > 1).then(|| recurses(gpu, span, depth - 1));
    }
    let expected = [
        ("early", 1, 1),
        ("panic", 1, 2),
        ("recursion", 1, 3),
        ("twice", 2, 4),
        ("cancelled", 1, 5),
        ("first", 1, 6),
        ("second", 1, 13),
    ];
    let outcome = Program::new().run(|| {
        let (telemetry, gpu, other) = (init(), Gpu::new(), Gpu::new());
        gpu.hold();
        other.hold();
        returns_early(&gpu);
        let panics = || {
            let _span = gpu.span("panic").entered();
            gpu.launch(ms(2));
            panic!("on purpose")
        };
        catch_unwind(std::panic::AssertUnwindSafe(panics)).unwrap_err();
        recurses(&gpu, &gpu.span("recursion"), 3);
        scope(|threads| {
            [&gpu, &other].map(|gpu| drop(threads.spawn(|| gpu.timed("twice", ms(4)))))
        });
        let cancelled = async { (gpu.launch(ms(5)), yield_once().await, gpu.launch(ms(50))) };
        assert!(!poll_once(Box::pin(cancelled.instrument(gpu.span("cancelled"))).as_mut()));
        let (first, second) = (gpu.span("first").entered(), gpu.span("second").entered());
        gpu.launch(ms(6));
        drop(first);
        gpu.launch(ms(7));
        drop(second);
        sim::release();

        let summary = telemetry.shutdown(AMPLE).summary;
        for (name, count, _) in expected {
            let timer = summary.timer(name).unwrap();
            assert_eq!(
                (timer.host.unwrap().count, timer.gpu.unwrap().count),
                (count, count),
                "{name}"
            );
        }
    });
    for (name, count, milliseconds) in expected {
        assert_eq!(outcome.named(name).len() as u64, count, "{name}");
        for span in outcome.named(name) {
            assert_true_duration(span.double("gpu.duration"), ms(milliseconds));
        }
    }
    assert_eq!(outcome.stderr.matches("panicked").count(), 1);
}

#[test]
fn a_stream_may_be_recorded_later_and_the_span_keeps_it_alive() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        gpu.hold();
        let span = info_span!("late", gpu.stream = tracing::field::Empty).entered();
        gpu.launch(ms(1));
        span.record("gpu.stream", gpu.id());
        gpu.launch(ms(2));
        drop(gpu);
        drop(span);
        sim::release();
    });
    assert_true_duration(outcome.span("late").double("gpu.duration"), ms(2));
}

#[test]
fn ids_follow_the_live_stream_and_are_never_small_or_reused() {
    let outcome = Program::new().run(|| {
        let (telemetry, context) = (init(), open_device(0).unwrap());
        let first = context.new_stream().unwrap();
        let (id, handle) = (Stream::new(&first).id(), first.cu_stream());
        assert!(id > i64::from(u32::MAX));
        assert_eq!(Stream::new(&first).id(), id);
        assert_eq!(
            Stream::new(&context.default_stream()).id(),
            Stream::new(&context.default_stream()).id()
        );
        assert!(telemetry.flush(AMPLE));
        drop(first);

        let second = context.new_stream().unwrap();
        assert_eq!(second.cu_stream(), handle, "the driver reuses the handle");
        let second = Stream::new(&second);
        assert_ne!(second.id(), id);
        for wrong in [0, 1, id] {
            drop(info_span!("wrong", gpu.stream = wrong).entered());
        }
        drop(info_span!("wrong", gpu.stream = "compute").entered());
    });
    let reasons: Vec<_> = outcome.named("wrong").into_iter().map(|span| span.untimed()).collect();
    assert_eq!(reasons, ["unknown_stream"; 4]);
    outcome.assert_one_warning("must be the id() of a Stream");
}

#[test]
fn raw_streams_are_timed_like_cudarcs() {
    let outcome = Program::new().run(|| {
        let (telemetry, context) = (init(), open_device(0).unwrap());
        let spin = example_support::Spin::new(&context).unwrap();
        let (gate, created) = (Gpu::on(context.per_thread_stream()), context.new_stream().unwrap());
        gate.hold();
        created.join(&gate.cuda).unwrap();
        for cuda in [&created, &context.default_stream()] {
            // SAFETY: both streams outlive the shutdown below.
            let raw = unsafe { Stream::from_raw(cuda.cu_stream().cast()) };
            info_span!("raw", gpu.stream = raw.id()).in_scope(|| spin.launch(cuda, ms(3)).unwrap());
        }
        sim::release();
        telemetry.shutdown(AMPLE);
    });
    assert_eq!(outcome.named("raw").len(), 2);
    outcome
        .named("raw")
        .iter()
        .for_each(|span| assert_true_duration(span.double("gpu.duration"), ms(3)));
}

#[test]
fn a_callsite_and_a_stream_from_before_init_are_timed_after_it() {
    let outcome = Program::new().run(|| {
        let gpu = Gpu::new();
        gpu.timed("before", ms(1));
        let _telemetry = init();
        gpu.timed("after", ms(1));
    });
    assert!(outcome.span("after").has("gpu.duration") && outcome.named("before").is_empty());
    assert_eq!(outcome.histogram("after", "gpu").unwrap().count, 1);
}

#[test]
fn the_debugging_mode_puts_a_spans_gpu_work_into_its_host_time() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) =
            (tracing_gpu::builder().synchronize_spans(true).init().unwrap(), Gpu::new());
        gpu.launch(ms(300));
        let queued_until = sim::kernel_end();
        gpu.timed("work", ms(50));
        // It has its own kernel, and not the work that was queued before it.
        let bounds = [0.05, wall_seconds() - queued_until];
        gpu.begin_capture();
        gpu.timed("captured", ms(1));
        gpu.end_capture().unwrap();
        assert_between(telemetry.timer("work").unwrap().host.unwrap().total, bounds, 0.0);
        println!("bounds {bounds:?}");
    });
    assert_between(outcome.span("work").seconds(), outcome.printed("bounds "), 0.0);
    assert_eq!(outcome.span("captured").untimed(), "capturing");
}
