//! Nothing that is slow, stuck or panicking stops the timing: not the application's exporter, its
//! processor or its console, and not the driver of another context.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tracing_gpu::opentelemetry::Context;
use tracing_gpu::opentelemetry_sdk::error::OTelSdkResult;
use tracing_gpu::opentelemetry_sdk::metrics::SdkMeterProvider;
use tracing_gpu::opentelemetry_sdk::trace::{
    BatchSpanProcessor, SdkTracerProvider, Span, SpanData, SpanExporter, SpanProcessor,
};
use tracing_gpu::tracing_subscriber::{Layer, layer};
use tracing_gpu::{Handle, Telemetry};

use crate::support::*;

fn with_processor(processor: impl SpanProcessor + 'static) -> (Telemetry, SdkTracerProvider) {
    let (telemetry, parts) = tracing_gpu::builder().build_parts().unwrap();
    let provider = provider_of(parts.span_processor(processor));
    install(&parts, &provider);
    (telemetry, provider)
}

fn await_timed(telemetry: &Handle, name: &str, count: u64) {
    eventually("every GPU time", || telemetry.timer(name)?.gpu.filter(|gpu| gpu.count == count));
}

#[derive(Debug)]
struct Slow(Kept);

impl SpanExporter for Slow {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        sleep(ms(200));
        self.0.export(batch).await
    }
}

#[test]
fn a_slow_exporter_costs_no_gpu_time_and_is_blamed_for_what_it_cannot_take() {
    let outcome = Program::new().run(|| {
        let (kept, gpu, began) = (Kept::default(), Gpu::new(), Instant::now());
        let (telemetry, provider) =
            with_processor(BatchSpanProcessor::builder(Slow(kept.clone())).build());
        for millisecond in 1..=3000 {
            (0..5).for_each(|_| gpu.timed("work", Duration::from_micros(10)));
            sleep(ms(millisecond).saturating_sub(began.elapsed()));
        }
        let report = telemetry.shutdown(ms(2000));
        let work = report.summary.timer("work").unwrap();
        assert_eq!((work.gpu.unwrap().count, work.untimed), (15_000, 0));
        provider.shutdown().unwrap();
        let arrived = kept.0.lock().unwrap().len();
        assert!(report.spans_lost > 0 && kept.gpu_durations().len() * 2 == arrived);
        assert_eq!(arrived as u64 + report.spans_lost, 30_000);
    });
    outcome.assert_one_warning("its exporter is not keeping up");
}

/// Its first export takes longer than the batch processor waits for several flushes.
#[derive(Debug)]
struct HangsAtFirst(Kept);

impl SpanExporter for HangsAtFirst {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        sleep(ms(if self.0.having("gpu.stream") == 0 { 12_000 } else { 0 }));
        self.0.export(batch).await
    }
}

#[test]
#[ignore = "waits in real time; .ci/run runs it"]
fn spans_wait_with_us_while_the_exporter_hangs_and_none_is_dropped_unseen() {
    Program::new().run(|| {
        let (kept, gpu) = (Kept::default(), Gpu::new());
        let (telemetry, provider) =
            with_processor(BatchSpanProcessor::builder(HangsAtFirst(kept.clone())).build());
        (0..3000).for_each(|_| gpu.timed("work", ms(0)));
        assert_eq!(telemetry.shutdown(AMPLE * 2).spans_lost, 0);
        provider.shutdown().unwrap();
        assert_eq!(kept.having("gpu.stream"), 6000);
    });
}

/// Calls its function with the name of each method, and then does what a simple processor does.
struct Meddling<F>(Kept, F);

impl<F> std::fmt::Debug for Meddling<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Meddling")
    }
}

impl<F: Fn(&str) + Send + Sync> SpanProcessor for Meddling<F> {
    fn on_start(&self, _: &mut Span, _: &Context) {
        self.1("on_start");
    }

    fn on_end(&self, span: SpanData) {
        self.1(if span.name == "host" { "on_end of a host span" } else { "on_end" });
        self.0.0.lock().unwrap().push(span);
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.1("force_flush");
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

#[test]
fn a_processor_that_panics_costs_one_warning_and_at_most_that_span() {
    for method in ["on_end", "on_end of a host span", "on_start", "force_flush"] {
        let outcome = Program::new().run_case(method, |method| {
            let fatal_call = if method == "force_flush" { 0 } else { 1 };
            let (kept, calls, wanted) = (Kept::default(), AtomicUsize::new(0), method.to_owned());
            let (telemetry, _provider) =
                with_processor(Meddling(kept.clone(), move |called: &str| {
                    assert!(
                        called != wanted || calls.fetch_add(1, Ordering::Relaxed) != fatal_call,
                        "on purpose"
                    );
                }));
            let gpu = Gpu::new();
            for _ in 0..800 {
                info_span!("host").in_scope(|| gpu.timed("work", Duration::from_micros(100)));
            }
            let report = telemetry.shutdown(AMPLE);
            assert_eq!(report.summary.timer("work").unwrap().gpu.unwrap().count, 800);
            assert_eq!(report.spans_lost, u64::from(method.starts_with("on_end")));
            // A `host` span whose thread was preempted also has a child for its wait.
            let arrived =
                kept.0.lock().unwrap().iter().filter(|span| !span.name.starts_with("wait")).count();
            assert_eq!(arrived as u64 + report.spans_lost, 2400);
        });
        outcome.assert_one_warning("span processor panicked");
    }
}

#[test]
fn a_processor_that_never_returns_has_a_bounded_queue_and_delays_no_deadline() {
    let outcome = Program::new().run(|| {
        let (telemetry, provider) = with_processor(Meddling(Kept::default(), |called: &str| {
            if called == "on_end" {
                sleep(Duration::MAX);
            }
        }));
        let (gpu, prompt) = (Gpu::new(), "x".repeat(20_000));
        for count in 1..=20_000 {
            drop(info_span!("work", gpu.stream = gpu.id(), prompt).entered());
            if count % 500 == 0 {
                await_timed(&telemetry, "work", count);
            }
        }
        assert!(status("VmHWM") < 200 << 10, "{} KiB", status("VmHWM"));
        let began = Instant::now();
        assert!(!telemetry.flush(ms(200)));
        // The processor has been given one span, and that one's child is next.
        assert!((39_998..40_000).contains(&telemetry.shutdown(ms(500)).spans_lost));
        assert!(began.elapsed() < ms(2500), "{:?}", began.elapsed());
        std::mem::forget(provider);
    });
    outcome.assert_one_warning("its exporter is not keeping up");
}

/// Puts a full pipe, which nobody reads, in the place of standard error.
fn clog_standard_error() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: both descriptors are open.
    let size = unsafe {
        libc::dup2(writer.as_raw_fd(), libc::STDERR_FILENO);
        libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ)
    };
    writer.write_all(&vec![b'\n'; size as usize]).unwrap();
    std::mem::forget(reader);
}

struct PanicsAtWarnings;

impl<S: tracing::Subscriber> Layer<S> for PanicsAtWarnings {
    fn on_event(&self, event: &tracing::Event<'_>, _: layer::Context<'_, S>) {
        assert!(*event.metadata().level() != tracing::Level::WARN, "on purpose");
    }
}

#[test]
fn a_warning_that_cannot_be_written_stops_no_timing_no_gauge_and_no_shutdown() {
    for obstacle in ["lock", "pipe", "panic"] {
        let outcome = Program::new().patience(ms(90_000)).run_case(obstacle, |obstacle| {
            let builder = tracing_gpu::builder();
            let builder =
                if obstacle == "panic" { builder.layer(PanicsAtWarnings) } else { builder };
            let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
            let _lock = (obstacle == "lock").then(|| std::io::stderr().lock());
            if obstacle == "pipe" {
                clog_standard_error();
            }
            drop(info_span!("due a warning", gpu.stream = 5).entered());
            // Each of these is due a warning too.
            for celsius in [90, 91] {
                sim::set("temperature.0", celsius);
                await_gauge(&telemetry, "cuda0/hw.temperature/gpu", Some(celsius as f64));
            }
            (0..100).for_each(|_| gpu.timed("work", ms(1)));
            let began = Instant::now();
            assert!(telemetry.flush(AMPLE));
            let report = telemetry.shutdown(AMPLE);
            assert_eq!(report.summary.timer("work").unwrap().gpu.unwrap().count, 100);
            assert!(report.spans_lost == 0 && began.elapsed() < AMPLE / 2);
        });
        assert_eq!(outcome.named("work [gpu]").len(), 100, "{obstacle}");
    }
}

#[test]
fn a_context_whose_calls_block_delays_no_other_and_no_timeout() {
    for function in ["cuEventQuery", "cuEventElapsedTime", "cuStreamCreate"] {
        let outcome = Program::new().sim("devices=2").run_case(function, |function| {
            let telemetry = tracing_gpu::builder().pending_timeout(ms(2000)).init().unwrap();
            let [blocked, healthy] = [0, 1].map(Gpu::on_device);
            sim::block(function, 0, true);
            blocked.timed("blocked", ms(1));
            sim::await_a_blocked_call();
            (0..100).for_each(|_| healthy.timed("healthy", ms(1)));
            await_timed(&telemetry, "healthy", 100);
            eventually("the timeout", || (telemetry.timer("blocked")?.untimed == 1).then_some(()));
            assert!(telemetry.flush(AMPLE));

            // Its late answer is not counted a second time, and the context is timed again.
            sim::block(function, 0, false);
            blocked.timed("blocked", ms(1));
            let summary = telemetry.shutdown(AMPLE).summary;
            let timer = summary.timer("blocked").unwrap();
            assert_eq!(
                (timer.gpu.unwrap().count, timer.untimed, sim::get("events_live")),
                (1, 1, 0)
            );
        });
        assert_eq!(outcome.named("blocked")[0].untimed(), "timeout");
        assert_eq!(outcome.named("healthy [gpu]").len(), 100);
        outcome.assert_one_warning("the CUDA driver has not answered");
    }
}

#[test]
fn a_blocked_context_holds_only_so_many_events_and_does_not_delay_shutdown() {
    Program::new().without_export().run(|| {
        let builder = tracing_gpu::builder().max_pending(50).pending_timeout(ms(20));
        let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
        sim::block("cuEventQuery", 0, true);
        for _ in 0..20 {
            (0..50).for_each(|_| drop(gpu.span("work").entered()));
            assert!(telemetry.flush(AMPLE));
        }
        assert!(sim::get("events_peak") < 400, "{}", sim::get("events_peak"));
        let began = Instant::now();
        assert_eq!(telemetry.shutdown(ms(500)).summary.timer("work").unwrap().untimed, 1000);
        assert!(began.elapsed() < ms(2000), "{:?}", began.elapsed());
    });
}

#[test]
fn a_blocked_context_leaves_room_among_the_pending_entries_for_the_others() {
    Program::new().sim("devices=2").without_export().run(|| {
        let telemetry = tracing_gpu::builder().max_pending(1000).init().unwrap();
        let [blocked, healthy] = [0, 1].map(Gpu::on_device);
        sim::block("cuEventQuery", 0, true);
        blocked.timed("blocked", ms(0));
        sim::await_a_blocked_call();
        sleep(ms(500));
        for _ in 0..20 {
            (0..100).for_each(|_| blocked.timed("blocked", ms(0)));
            // This has the entries so far passed on to their poller.
            telemetry.flush(ms(1));
        }
        (0..300).for_each(|_| healthy.timed("healthy", ms(0)));
        await_timed(&telemetry, "healthy", 300);
        sim::block("cuEventQuery", 0, false);
    });
}

#[test]
fn host_statistics_are_exact_when_everything_else_is_overwhelmed() {
    let silent = Receiver::answering(|_, _| Answer::Never);
    Program::new().receiver(silent).env("OTEL_BSP_MAX_QUEUE_SIZE", "600").run(|| {
        let builder = tracing_gpu::builder().max_pending(100).reclaim_every(0);
        let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
        sim::block("cuEventQuery", 0, true);
        let steps = || {
            for n in 0..1000 {
                let _step = telemetry.step(n);
                (0..10).for_each(|_| drop(gpu.span("work").entered()));
            }
        };
        std::thread::scope(|threads| (0..4).for_each(|_| drop(threads.spawn(steps))));
        let summary = telemetry.summary();
        let [step, work] = ["step", "work"].map(|name| summary.timer(name).unwrap());
        assert_eq!((step.host.unwrap().count, work.host.unwrap().count), (4000, 40_000));
        assert_eq!(work.pending + work.untimed, 40_000);
        assert_eq!(telemetry.shutdown(ms(500)).spans_lost, 44_000);
    });
}

#[test]
fn a_flush_that_loses_a_span_to_the_processor_says_so_and_the_metric_counts_it() {
    let outcome = Program::new().run(|| {
        let (telemetry, parts) = tracing_gpu::builder().build_parts().unwrap();
        let fails = |called: &str| assert_ne!(called, "on_end", "on purpose");
        let provider = provider_of(parts.span_processor(Meddling(Kept::default(), fails)));
        let exporter = opentelemetry_otlp::MetricExporter::builder().with_http().build().unwrap();
        let meters = SdkMeterProvider::builder().with_periodic_exporter(exporter).build();
        parts.register_metrics(&meters);
        install(&parts, &provider);
        let gpu = Gpu::new();
        // It is still running when the flush begins.
        gpu.timed("work", ms(1000));
        assert!(!telemetry.flush(AMPLE) && telemetry.flush(AMPLE));
        meters.shutdown().unwrap();
    });
    assert_eq!(outcome.value("tracing_gpu.spans_lost", &[("error.type", "rejected")]), Some(2.0));
}
