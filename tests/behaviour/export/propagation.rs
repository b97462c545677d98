//! A GPU span is an ordinary OpenTelemetry span: it can be given a parent, and be one.

use std::collections::HashMap;

use tracing_gpu::opentelemetry::propagation::TextMapPropagator;
use tracing_gpu::opentelemetry::trace::{Span, TraceContextExt, Tracer};
use tracing_gpu::opentelemetry::{Context, global};
use tracing_gpu::opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing_gpu::tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::support::*;

const TRACE: u128 = 0x0af7651916cd43dd8448eb211c80319c;
const CALLER: u64 = 0xb7ad6b7169203331;

fn caller(flags: &str) -> Context {
    let headers = HashMap::from([
        ("traceparent".to_owned(), format!("00-{TRACE:032x}-{CALLER:016x}-{flags}")),
        ("tracestate".to_owned(), "vendor=7".to_owned()),
    ]);
    TraceContextPropagator::new().extract(&headers)
}

/// Returns the headers that a call made from inside the span would carry.
fn serve(gpu: &Gpu, flags: &str) -> HashMap<String, String> {
    let (span, mut headers) = (gpu.span("infer"), HashMap::new());
    span.set_parent(caller(flags)).unwrap();
    gpu.hold();
    span.in_scope(|| {
        info_span!("layer").in_scope(|| gpu.launch(ms(2)));
        TraceContextPropagator::new().inject(&mut headers);
    });
    assert_eq!(span.context().span().span_context().trace_id(), TRACE.into());
    drop(span);
    sim::release();
    headers
}

#[test]
fn a_gpu_span_and_its_children_continue_the_callers_trace_and_pass_it_on() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        println!("{:?}", serve(&gpu, "01"));
    });
    let infer = outcome.span("infer");
    assert_eq!(infer.parent_span_id, CALLER.to_be_bytes());
    assert_true_duration(infer.double("gpu.duration"), ms(2));
    let layer = outcome.child(infer, "layer");
    for span in [infer, layer, outcome.device_child(infer), outcome.device_child(layer)] {
        assert_eq!(
            (&span.trace_id[..], &*span.trace_state),
            (&TRACE.to_be_bytes()[..], "vendor=7")
        );
    }
    let id = u64::from_be_bytes(infer.span_id[..].try_into().unwrap());
    assert!(outcome.stdout.contains(&format!("00-{TRACE:032x}-{id:016x}-01")));
}

#[test]
fn a_caller_that_is_not_sampled_leaves_no_span_but_is_counted_and_passed_on() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        assert!(serve(&gpu, "00")["traceparent"].ends_with("-00"));
        let report = telemetry.shutdown(AMPLE);
        assert_true_duration(report.summary.timer("infer").unwrap().gpu.unwrap().total, ms(2));
        assert_eq!(report.spans_lost, 0);
    });
    assert!(outcome.spans.is_empty() && outcome.histogram("layer", "gpu").is_some());
}

#[test]
fn the_context_of_a_gpu_span_takes_attributes_and_children_from_the_opentelemetry_api() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        let span = gpu.span("infer");
        // Before the first entry, which starts the exported span early.
        let context = span.context();
        span.set_attribute("model", "small");
        span.in_scope(|| gpu.launch(ms(1)));
        drop(span);
        global::tracer("app").start_with_context("late", &context).end();
    });
    let infer = outcome.span("infer");
    assert!(infer.has("gpu.duration") && infer.text("model") == "small");
    assert!(outcome.child(infer, "late").pairs().is_empty());
}

#[test]
fn the_callers_trace_is_continued_in_the_applications_own_pipeline_too() {
    Program::new().run(|| {
        let (kept, (telemetry, parts)) =
            (Kept::default(), tracing_gpu::builder().build_parts().unwrap());
        let provider = provider_of(parts.span_processor(kept.batched()));
        install(&parts, &provider);
        let (gpu, header) = (Gpu::new(), |id| format!("00-{TRACE:032x}-{id}-01"));
        let (sent, _unsampled) = (serve(&gpu, "01"), serve(&gpu, "00"));
        assert_eq!(telemetry.shutdown(AMPLE).summary.timer("infer").unwrap().gpu.unwrap().count, 2);
        provider.shutdown().unwrap();

        assert_eq!(kept.having("gpu.duration"), 2);
        let spans = kept.0.lock().unwrap();
        assert!(spans.iter().map(|span| span.span_context.trace_id()).eq([TRACE.into(); 4]));
        let infer = spans.iter().find(|span| span.name == "infer").unwrap();
        assert_eq!(infer.parent_span_id, CALLER.into());
        assert_eq!(sent["traceparent"], header(infer.span_context.span_id()));
    });
}
