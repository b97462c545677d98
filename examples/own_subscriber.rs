//! An application that has its own subscriber and providers. Each line that ends in `// +` is one
//! that tracing-gpu added or changed.
//!
//! It sends to `OTEL_EXPORTER_OTLP_ENDPOINT`, or else to a collector on this machine, and uses a
//! GPU if there is one.

use std::time::Duration;

use example_support::{Result, Spin, open_device};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::{BatchSpanProcessor, SdkTracerProvider};
use tracing::info_span;
use tracing_gpu::Stream; // +
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

fn main() -> Result {
    let (telemetry, parts) = tracing_gpu::builder().build_parts()?; // +

    let batch = BatchSpanProcessor::builder(SpanExporter::builder().with_http().build()?).build();
    let batch = parts.span_processor(batch); // +
    let traces = SdkTracerProvider::builder().with_span_processor(batch).build();
    let exporter = MetricExporter::builder().with_http().build()?;
    let metrics = SdkMeterProvider::builder().with_periodic_exporter(exporter).build();
    parts.register_metrics(&metrics); // +

    let exported = tracing_opentelemetry::layer().with_tracer(traces.tracer("app"));
    tracing_subscriber::registry()
        .with(parts.layer()) // +
        .with(exported.with_filter(parts.filter())) // +
        .with(fmt::layer().with_filter(EnvFilter::new("info")))
        .init();

    work()?;

    drop(telemetry); // +
    Ok(traces.shutdown().and(metrics.shutdown())?)
}

fn work() -> Result {
    let cuda = open_device(0).ok().map(|context| context.default_stream());
    let gpu = cuda.as_ref().map_or_else(Stream::host, Stream::new); // +
    let _forward = info_span!("forward", gpu.stream = gpu.id()).entered(); // +
    match cuda {
        Some(stream) => Spin::new(stream.context())?.launch(&stream, Duration::from_millis(20))?,
        None => tracing::info!("there is no GPU, so this span has only its host time"),
    }
    Ok(())
}
