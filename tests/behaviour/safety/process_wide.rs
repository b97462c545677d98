//! What belongs to the whole process stays the program's. `endings.rs` has its handlers,
//! `host_gauges.rs` its limits, and `outside.rs` the features of the crates that we share.

use std::collections::HashMap;

use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::propagation::BaggagePropagator;
use tracing_gpu::opentelemetry::global;
use tracing_gpu::opentelemetry::trace::Tracer;

use crate::support::*;

#[test]
fn init_sets_only_the_globals_of_opentelemetry_that_the_program_has_not() {
    for case in ["its own", "none"] {
        let outcome = Program::new().run_case(case, |case| {
            let (kept, has_own) = (Kept::default(), case == "its own");
            let provider = provider_of(kept.batched());
            if has_own {
                global::set_tracer_provider(provider.clone());
                global::set_meter_provider(SdkMeterProvider::default());
                global::set_text_map_propagator(BaggagePropagator::new());
            }
            let _telemetry = init();
            global::meter("app").u64_counter("orders").build().add(1, &[]);
            let mut headers = HashMap::new();
            global::tracer("app").in_span("direct", |_| {
                global::get_text_map_propagator(|propagator| propagator.inject(&mut headers));
            });
            provider.force_flush().unwrap();
            assert_eq!(kept.0.lock().unwrap().len(), usize::from(has_own));
            assert_eq!(headers.contains_key("traceparent"), !has_own);
        });
        let arrived = [outcome.spans.len() == 1, outcome.metric("orders").is_some()];
        assert_eq!(arrived, [case == "none"; 2]);
    }
}

#[test]
fn a_seeded_fastrand_gives_the_program_the_same_numbers() {
    Program::new().run(|| {
        let state = scratch().join("state.json");
        fastrand::seed(7);
        let builder =
            tracing_gpu::builder().adopt("model").adopt_one_in(3).sample_named("forward", 0.5);
        let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
        for n in 1..=10 {
            let _step = telemetry.step(n);
            let _forward = gpu.span("forward").entered();
            drop(tracing::trace_span!(target: "model", "layer").entered());
            let (request, batch) =
                (info_span!("request"), info_span!(parent: None, "batch", gpu.stream = gpu.id()));
            tracing_gpu::share_batch(&batch, [(&request, 1)]);
            batch.in_scope(|| gpu.launch(ms(1)));
        }
        telemetry.save_state(state).unwrap();
        drop(telemetry);
        assert_eq!(fastrand::u64(..), fastrand::Rng::with_seed(7).u64(..));
    });
}

/// The signals that a thread blocks, as a mask.
fn blocked_by(task: &std::path::Path) -> Option<u64> {
    let status = std::fs::read_to_string(task.join("status")).ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}

/// A program that waits with `sigwait` blocks the signal on its own threads. Any of ours that did
/// not would get it in their place, and the process would die.
#[test]
fn no_thread_of_ours_takes_the_programs_signals_and_its_own_keep_their_mask() {
    let tasks = || std::fs::read_dir("/proc/self/task").unwrap().flatten().map(|task| task.path());
    for protocol in PROTOCOLS {
        let timeline = scratch().join("timeline.json");
        Program::new().protocol(protocol).env("TRACING_GPU_TIMELINE", timeline).run(|| {
            let (own, this) = (Vec::from_iter(tasks()), std::path::Path::new("/proc/thread-self"));
            let before = blocked_by(this);
            let telemetry = tracing_gpu::builder().reclaim_interval(AMPLE).init().unwrap();
            let gpu = Gpu::new();
            gpu.timed("work", ms(1));
            assert!(telemetry.flush(AMPLE));

            let signals = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGPIPE];
            let wanted = signals.iter().fold(0, |mask, signal| mask | 1 << (signal - 1));
            let ours = Vec::from_iter(tasks().filter(|task| !own.contains(task)));
            assert!(ours.len() > 5, "{ours:?}");
            for task in ours {
                let name = std::fs::read_to_string(task.join("comm"));
                assert!(blocked_by(&task).is_none_or(|mask| mask & wanted == wanted), "{name:?}");
            }
            assert_eq!(blocked_by(this), before);
        });
    }
}

#[test]
fn nvml_is_left_alone_under_wsl_unless_it_is_asked_for() {
    for setting in ["", "on"] {
        let outcome = Program::new()
            .env("WSL_DISTRO_NAME", "Ubuntu")
            .env("TRACING_GPU_NVML", setting)
            .run(one_span);
        assert_eq!(outcome.temperature(&sim::uuid(0)).is_some(), setting == "on");
        assert_eq!(outcome.warnings().len(), usize::from(setting.is_empty()));
        assert!(outcome.value("gpu.memory.total", &[]).is_some());
    }
}
