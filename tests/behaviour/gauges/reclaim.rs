//! What a reclaim does, and what else starts one besides a step.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::support::*;

#[test]
fn a_queued_free_is_returned_only_with_the_opt_in_synchronise() {
    for (case, freed) in [("default", 0), ("synchronise", 256 << 20)] {
        let outcome = Program::new().run_case(case, |case| {
            let waits = case == "synchronise";
            let (telemetry, gpu) =
                (tracing_gpu::builder().synchronize_before_trim(waits).init().unwrap(), Gpu::new());
            gpu.launch(ms(100));
            drop(gpu.allocate(256));
            let before = sim::get("synchronisations");
            telemetry.reclaim().unwrap();
            assert_eq!(sim::get("synchronisations") - before, i64::from(waits));
        });
        let sizes = ["before", "after", "freed"]
            .map(|key| outcome.reclaim("manual").int(&format!("reclaim.gpu.{key}")));
        assert_eq!(sizes, [256 << 20, (256 << 20) - freed, freed]);
        assert_eq!(
            outcome.value("reclaim.freed", &[("reclaim.source", "gpu")]),
            Some(freed as f64)
        );
    }
}

#[test]
fn a_trim_that_does_not_run_says_why() {
    let cases = [
        ("unsupported", Program::new().without_pools()),
        ("no_stream", Program::new()),
        ("disabled", Program::new()),
    ];
    for (reason, program) in cases {
        let outcome = program.run_case(reason, |reason| {
            let on = reason != "disabled";
            let telemetry = tracing_gpu::builder().trim_pools(on).trim_host(on).init().unwrap();
            let _gpu = (reason != "no_stream").then(Gpu::new);
            assert_eq!(telemetry.reclaim().unwrap().gpu_freed, None);
            assert_eq!(sim::get("cuMemPoolTrimTo"), 0);
        });
        let span = outcome.reclaim("manual");
        assert!(span.text("reclaim.gpu.skipped") == reason && !span.has("reclaim.gpu.freed"));
        let host_is_skipped = reason == "disabled" || !cfg!(target_env = "gnu");
        assert_eq!(
            [span.has("reclaim.host.skipped"), !span.has("reclaim.host.freed")],
            [host_is_skipped; 2]
        );
    }
}

#[test]
fn the_cadence_goes_by_step_number_through_short_epochs_and_a_resume() {
    let outcome = Program::new().run(|| {
        let telemetry = init();
        for n in 140..=310 {
            telemetry.set_epoch(n / 100);
            let _step = telemetry.step(n);
            if n == 200 {
                telemetry.reclaim().unwrap();
            }
        }
    });
    let steps = |reason| {
        Vec::from_iter(outcome.reclaims(reason).iter().map(|span| span.int("step.number")))
    };
    assert_eq!([steps("step"), steps("manual")], [vec![150, 300], vec![200]]);
    assert!(!outcome.reclaim("shutdown").has("step.number"));
    assert_eq!(outcome.histogram("garbage_collection", "host").unwrap().count, 4);
}

#[test]
fn steps_that_restart_in_each_epoch_or_count_samples_get_one_reclaim_in_150() {
    for case in ["epochs", "samples"] {
        let outcome = Program::new().run_case(case, |case| {
            let telemetry = init();
            for n in 0..620 {
                drop(telemetry.step(if case == "epochs" { n % 100 + 1 } else { (n + 1) * 600 }));
            }
        });
        assert_between(outcome.reclaims("step").len() as f64, [4.0, 5.0], 0.0);
    }
}

#[test]
fn only_a_reclaim_that_was_asked_for_frees_what_the_programs_threshold_keeps() {
    for (case, is_kept) in [
        ("default", true),
        ("trim_host", true),
        ("called", false),
        ("reclaim_every", false),
        ("trim_pools", false),
        ("hold_memory", false),
    ] {
        let outcome = Program::new().run_case(case, |case| {
            let builder = tracing_gpu::builder();
            let builder = match case {
                "trim_host" => builder.trim_host(true),
                "reclaim_every" => builder.reclaim_every(150),
                "trim_pools" => builder.trim_pools(true),
                "hold_memory" => builder.hold_memory(true),
                _ => builder,
            };
            let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
            gpu.cache_in_pool(8 << 30);
            (case == "called").then(|| telemetry.reclaim());
            drop(telemetry.step(150));
            println!("after the step: {}", telemetry.memory(0).reserved.unwrap());
            drop(telemetry);
        });
        let kept = if is_kept { 8 << 30 } else { 0 };
        assert_eq!(outcome.printed::<i64>("after the step: "), kept, "{case}");
        assert_eq!(outcome.reclaim("shutdown").int("reclaim.gpu.after"), kept, "{case}");
    }
}

#[test]
fn shutdown_reclaims_when_reclaim_is_in_use_or_when_told() {
    for (case, count) in [("steps", 1), ("nothing", 0), ("told to", 1), ("steps, told not to", 0)] {
        let outcome = Program::new().run_case(case, |case| {
            let builder = tracing_gpu::builder().trim_pools(true);
            let builder = if case.contains("told") {
                builder.reclaim_at_shutdown(!case.contains("not"))
            } else {
                builder
            };
            let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
            gpu.cache_in_pool(64 << 20);
            case.contains("steps").then(|| telemetry.step(1));
            drop(telemetry);
        });
        let freed =
            outcome.reclaims("shutdown").into_iter().map(|span| span.int("reclaim.gpu.freed"));
        assert_eq!(freed.collect::<Vec<_>>(), vec![64 << 20; count], "{case}");
    }
}

#[test]
fn the_timer_reclaims_a_busy_service_but_never_during_a_capture() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) =
            (tracing_gpu::builder().reclaim_interval(ms(30)).init().unwrap(), Gpu::new());
        let runs = Arc::new(AtomicU64::new(0));
        let counted = runs.clone();
        telemetry.on_reclaim("count", move || Some(counted.fetch_add(1, Ordering::Relaxed)));
        let _request = info_span!("request").entered();
        gpu.cache_in_pool(64 << 20);
        eventually("the trim", || (telemetry.memory(0).reserved == Some(0)).then_some(()));

        gpu.begin_capture();
        let before = runs.load(Ordering::Relaxed);
        sleep(ms(200));
        assert!(runs.load(Ordering::Relaxed) <= before + 1, "only one that had already begun");
        gpu.end_capture().unwrap();

        drop(telemetry);
        let at_the_end = runs.load(Ordering::Relaxed);
        sleep(ms(100));
        assert_eq!((runs.load(Ordering::Relaxed), Arc::strong_count(&runs)), (at_the_end, 1));
    });
    let timed = outcome.reclaims("interval");
    assert!(!timed.is_empty() && timed.iter().all(|span| span.parent_span_id.is_empty()));
    assert_eq!(outcome.reclaims("shutdown").len(), 1);
}

#[test]
fn hooks_run_in_order_before_the_trim_each_in_its_own_span() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let cache = Mutex::new(Some(gpu.allocate(64)));
        let (cuda, handle) = (gpu.cuda.clone(), telemetry.handle());
        telemetry.on_reclaim("cache", || panic!("this one is replaced"));
        telemetry.on_reclaim("broken", || panic!("on purpose"));
        telemetry.on_reclaim("recursive", move || handle.reclaim().map(|_| 1));
        telemetry.on_reclaim("cache", move || {
            sleep(ms(20));
            drop(cache.lock().unwrap().take());
            cuda.synchronize().unwrap();
            Some(1000)
        });
        let reclaimed = telemetry.reclaim().unwrap();
        assert_eq!((reclaimed.hooks_freed, reclaimed.gpu_freed), (Some(1000), Some(64 << 20)));
        assert!(telemetry.timer("cache").unwrap().host.unwrap().total >= 0.02);
    });
    let reclaim = outcome.reclaim("manual");
    let [cache, broken, recursive] =
        ["cache", "broken", "recursive"].map(|name| outcome.span(name));
    assert_eq!(outcome.children(reclaim), [cache, broken, recursive]);
    assert_eq!([cache.int("reclaim.freed"), reclaim.int("reclaim.hooks.freed")], [1000; 2]);
    assert!(!recursive.has("reclaim.freed") && cache.gpu_keys().is_empty());
    assert_eq!([cache, broken].map(|span| span.status.as_ref().unwrap().code), [0, 2]);
    assert_eq!(outcome.value("reclaim.freed", &[("reclaim.source", "cache")]), Some(1000.0));
    outcome.assert_one_warning("hook \"broken\" panicked");
}

#[test]
fn a_hook_that_hangs_does_not_hold_up_shutdown_or_its_export() {
    let outcome = Program::new().run(|| {
        let telemetry = init();
        telemetry.on_reclaim("stuck", || (sleep(AMPLE), None).1);
        drop(telemetry.step(1));
        let began = Instant::now();
        assert_eq!(telemetry.shutdown(ms(4000)).spans_lost, 0);
        assert!(began.elapsed() < ms(6000));
    });
    assert_eq!(outcome.span("step").int("step.number"), 1);
}

#[test]
fn hold_mode_keeps_memory_until_a_reclaim_and_restores_the_threshold() {
    for case in ["stream first", "telemetry first", "stream dropped"] {
        Program::new().without_export().run_case(case, |case| {
            let early = (case == "stream first").then(Gpu::new);
            let telemetry = tracing_gpu::builder().hold_memory(true).init().unwrap();
            let (gpu, handle) = (early.unwrap_or_else(Gpu::new), telemetry.handle());
            let kept_after_a_synchronise = |gpu: &Gpu| {
                drop(gpu.allocate(256));
                gpu.cuda.synchronize().unwrap();
                handle.memory(0).reserved.unwrap()
            };
            assert_eq!(kept_after_a_synchronise(&gpu), 256 << 20);
            assert_eq!(telemetry.reclaim().unwrap().gpu_freed, Some(256 << 20));

            let cuda = gpu.cuda.clone();
            if case == "stream dropped" {
                drop(gpu);
                assert!(telemetry.flush(AMPLE));
            }
            drop(telemetry);
            assert_eq!(kept_after_a_synchronise(&Gpu::on(cuda)), 0);
        });
    }
}

#[test]
#[cfg(target_env = "gnu")]
fn a_manual_reclaim_returns_the_allocators_spare_memory() {
    let outcome = Program::new().run(|| {
        let telemetry = init();
        let mut blocks: Vec<_> = (0..200_000).map(|_| vec![1u8; 1000]).collect();
        // The survivors keep the allocator from giving the rest back by itself.
        let _survivors: Vec<_> = blocks.drain(..).step_by(10_000).collect();
        let reclaimed = telemetry.reclaim().unwrap();
        assert!(
            reclaimed.host_freed.unwrap() > 100 << 20 && reclaimed.gpu_freed.is_none(),
            "{reclaimed:?}"
        );
    });
    let span = outcome.span("garbage_collection");
    assert_eq!(span.text("reclaim.reason"), "manual");
    assert!(span.int("reclaim.host.freed") > 100 << 20);
    assert_eq!(
        span.int("reclaim.host.before") - span.int("reclaim.host.after"),
        span.int("reclaim.host.freed")
    );
    assert!(!span.has("reclaim.gpu.freed") && !span.has("step.tags"));
}

#[test]
#[cfg(target_env = "gnu")]
fn memory_that_grows_during_a_trim_is_not_counted_as_freed() {
    let outcome = Program::new().run(|| {
        let (telemetry, done) = (init(), std::sync::atomic::AtomicBool::new(false));
        std::thread::scope(|threads| {
            threads.spawn(|| {
                let grown: Vec<_> = (0..100).map(|_| vec![1u8; 4 << 20]).collect();
                done.store(true, Ordering::Relaxed);
                grown
            });
            while !done.load(Ordering::Relaxed) {
                assert!(telemetry.reclaim().unwrap().host_freed.unwrap() < 1 << 30);
            }
        });
    });
    for span in outcome.reclaims("manual") {
        let change = span.int("reclaim.host.before") - span.int("reclaim.host.after");
        assert_eq!(span.int("reclaim.host.freed"), change.max(0));
    }
}

#[test]
fn a_thread_reclaims_again_after_a_layer_has_panicked_in_a_reclaim() {
    use std::sync::atomic::{AtomicBool, Ordering};
    use tracing::span::{Attributes, Id};
    use tracing_subscriber::layer::{Context, Layer};

    struct PanicsOnce(AtomicBool);

    impl<S: tracing::Subscriber> Layer<S> for PanicsOnce {
        fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
            let is_reclaim = span.metadata().name() == "garbage_collection";
            assert!(!is_reclaim || self.0.swap(true, Ordering::Relaxed), "the layer fails");
        }
    }

    Program::new().without_export().run(|| {
        let telemetry = tracing_gpu::builder().layer(PanicsOnce(false.into())).init().unwrap();
        let reclaim = std::panic::AssertUnwindSafe(|| telemetry.reclaim());
        assert!(std::panic::catch_unwind(reclaim).is_err());
        assert!(telemetry.reclaim().is_some());
    });
}
