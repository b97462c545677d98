//! An application with its own subscriber, providers or layers.

use std::sync::{Arc, Mutex};

use tracing_gpu::opentelemetry::Value;
use tracing_gpu::opentelemetry::trace::TracerProvider;
use tracing_gpu::opentelemetry_sdk::error::OTelSdkResult;
use tracing_gpu::opentelemetry_sdk::trace::{
    BatchSpanProcessor, SdkTracerProvider, SpanData, SpanExporter,
};
use tracing_gpu::tracing_subscriber::prelude::*;
use tracing_gpu::tracing_subscriber::{fmt, registry};

use crate::support::*;

#[derive(Clone, Debug, Default)]
struct Kept(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Kept {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

impl Kept {
    fn gpu_durations(&self) -> Vec<f64> {
        let spans = self.0.lock().unwrap();
        let durations =
            spans.iter().flat_map(|span| &span.attributes).filter_map(|pair| match pair.value {
                Value::F64(seconds) if pair.key.as_str() == "gpu.duration" => Some(seconds),
                _ => None,
            });
        durations.collect()
    }
}

fn own_pipeline(wraps_processor: bool) -> (tracing_gpu::Telemetry, SdkTracerProvider, Kept) {
    let (kept, (telemetry, parts)) =
        (Kept::default(), tracing_gpu::builder().build_parts().unwrap());
    let (batch, provider) =
        (BatchSpanProcessor::builder(kept.clone()).build(), SdkTracerProvider::builder());
    let provider = match wraps_processor {
        true => provider.with_span_processor(parts.span_processor(batch)).build(),
        false => provider.with_span_processor(batch).build(),
    };
    let exported = tracing_gpu::tracing_opentelemetry::layer().with_tracer(provider.tracer("app"));
    let console = fmt::layer().with_ansi(false).with_writer(std::io::stderr);
    registry().with(parts.layer()).with(exported.with_filter(parts.filter())).with(console).init();
    (telemetry, provider, kept)
}

#[test]
fn a_burst_of_late_results_reaches_the_applications_own_exporter() {
    let outcome = Program::new().run(|| {
        let ((_telemetry, provider, kept), gpu) = (own_pipeline(true), Gpu::new());
        gpu.hold();
        // More than the batch processor's queue holds.
        (0..3000).for_each(|_| gpu.timed("work", std::time::Duration::from_micros(10)));
        sim::release();
        provider.force_flush().unwrap();
        assert_eq!((kept.gpu_durations().len(), kept.0.lock().unwrap().len()), (3000, 6000));
        kept.gpu_durations().into_iter().for_each(|seconds| assert_near(seconds, 10e-6, 2e-6));
    });
    assert!(outcome.requests.is_empty(), "the parts export nothing themselves");
}

#[test]
fn a_provider_without_our_processor_is_told_so_once() {
    let outcome = Program::new().run(|| {
        let ((telemetry, provider, kept), gpu) = (own_pipeline(false), Gpu::new());
        (0..10).for_each(|_| gpu.timed("work", ms(1)));
        assert_eq!(telemetry.shutdown(AMPLE).summary.timer("work").unwrap().gpu.unwrap().count, 10);
        provider.shutdown().unwrap();
        assert_eq!((kept.gpu_durations().len(), kept.0.lock().unwrap().len()), (0, 10));
        assert_eq!(sim::get("events_live"), 0);
    });
    outcome.assert_one_warning("Parts::span_processor");
}

#[test]
fn init_takes_a_layer_that_sees_every_level() {
    let outcome = Program::new().run(|| {
        let _telemetry = tracing_gpu::builder().layer(fmt::layer()).init().unwrap();
        info_span!("work").in_scope(|| tracing::trace!("whisper"));
    });
    assert!(outcome.stdout.contains("whisper") && !outcome.stderr.contains("whisper"));
    assert!(outcome.logs.is_empty() && outcome.span("work").events.is_empty());
}
