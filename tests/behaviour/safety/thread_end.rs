//! Tracing from a thread-local's destructor, where any panic aborts the process.

use std::cell::Cell;

use tracing::info;
use tracing_gpu::opentelemetry::Context;
use tracing_gpu::{Handle, Telemetry};

use crate::support::*;

struct OnDrop(Option<Box<dyn FnOnce()>>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.take().unwrap()();
    }
}

thread_local!(static LAST: Cell<Option<OnDrop>> = const { Cell::new(None) });

/// What a thread may have done since it made its thread-local, which decides which of ours and of
/// OpenTelemetry's are gone by the time that one is dropped.
const EARLIER: [&str; 6] = ["nothing", "span", "GPU span", "step", "event", "context"];

fn act(action: &str, telemetry: &Handle, stream: &Stream) {
    match action {
        "span" => drop(info_span!("host").entered()),
        "GPU span" => drop(info_span!("device", gpu.stream = stream.id()).entered()),
        "step" => drop(telemetry.step(1)),
        "event" => info!("hello"),
        "context" => drop(Context::current()),
        _ => {}
    }
}

/// On a thread that has made a span, making one this late aborts in `tracing-subscriber`'s registry,
/// whatever the layers.
const NO_SPAN_EARLIER: [&str; 3] = ["nothing", "event", "context"];

fn end_threads_with(last: &str, histories: &[&'static str], telemetry: &Telemetry) {
    let gpu = Gpu::new();
    for &earlier in histories {
        let (handle, stream, last) = (telemetry.handle(), gpu.stream.clone(), last.to_owned());
        let thread = std::thread::spawn(move || {
            let for_the_end = (handle.clone(), stream.clone());
            LAST.set(Some(OnDrop(Some(Box::new(move || {
                act(&last, &for_the_end.0, &for_the_end.1)
            })))));
            act(earlier, &handle, &stream);
        });
        thread.join().unwrap();
    }
}

#[test]
fn an_event_as_a_thread_ends_aborts_nothing_and_reaches_the_console() {
    for program in [Program::new().without_export(), Program::new()] {
        let outcome = program.run(|| end_threads_with("event", &EARLIER, &init()));
        assert_eq!(outcome.stderr.matches(": hello").count(), EARLIER.len() + 1);
    }
}

#[test]
fn an_event_that_is_too_late_to_be_exported_is_counted() {
    let outcome = Program::new().run(|| {
        let telemetry = init();
        end_threads_with("event", &EARLIER, &telemetry);
        println!("lost {}.", telemetry.shutdown(AMPLE).logs_lost);
    });
    assert!(outcome.stdout.contains(&format!("lost {}.", EARLIER.len() + 1 - outcome.logs.len())));
}

#[test]
fn a_span_that_is_left_as_its_thread_ends_aborts_nothing_and_frees_its_entry() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        let work = move || {
            info!("first");
            LAST.set(None);
            let entered = gpu.span("open").entered();
            LAST.set(Some(OnDrop(Some(Box::new(|| drop(entered))))));
        };
        std::thread::spawn(work).join().unwrap();
    });
    assert_eq!(outcome.span("open").untimed(), "timeout");
    assert_eq!(outcome.value("tracing_gpu.pending", &[]), Some(0.0));
}

#[test]
fn a_span_or_step_as_a_thread_ends_aborts_nothing_and_is_counted() {
    for action in ["span", "GPU span", "step"] {
        for program in [Program::new().without_export(), Program::new()] {
            let outcome = program.run_case(action, |action| {
                let telemetry = init();
                end_threads_with(action, &NO_SPAN_EARLIER, &telemetry);
                let name = match action {
                    "span" => "host",
                    "GPU span" => "device",
                    _ => "step",
                };
                let tracing_gpu::Report { summary, spans_lost, .. } = telemetry.shutdown(AMPLE);
                println!("lost {spans_lost}.");
                assert_eq!(
                    summary.timer(name).unwrap().host.unwrap().count,
                    NO_SPAN_EARLIER.len() as u64
                );
            });
            if !outcome.requests.is_empty() {
                let arrived = ["host", "device", "step"].map(|name| outcome.named(name).len());
                let lost = NO_SPAN_EARLIER.len() - arrived.iter().sum::<usize>();
                assert!(outcome.stdout.contains(&format!("lost {lost}.")));
            }
        }
    }
}
