//! A service on OpenTelemetry 0.23.

use opentelemetry::trace::{TraceContextExt, TracerProvider as _};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;
use tracing_subscriber::EnvFilter;

#[rustfmt::skip]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let exporter = opentelemetry_otlp::new_exporter().http().build_span_exporter()?;
    let provider = opentelemetry_sdk::trace::TracerProvider::builder();
    let provider = provider.with_simple_exporter(exporter).build();
    let builder = tracing_gpu::builder().label("tenant").trace_ids(|span| { // +
        let ids = span.context().span().span_context().clone(); // +
        ids.is_sampled().then(|| (ids.trace_id().to_bytes(), ids.span_id().to_bytes()))
        // +
    }); // +
    let (telemetry, layer) = builder.build_layer()?; // +
    let exported = tracing_opentelemetry::layer().with_tracer(provider.tracer("app"));
    let subscriber = tracing_subscriber::registry().with(EnvFilter::new("info")).with(exported);
    subscriber.with(layer).init(); // +

    let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    let gpu = tracing_gpu::Stream::new(&stream); // +
    for _ in 0..3 {
        let request = tracing::info_span!("request", tenant = "acme");
        let batch = tracing::info_span!(parent: None, "batch", gpu.stream = gpu.id());
        tracing_gpu::share_batch(&batch, [(&request, 1)]); // +
        let forward = request.in_scope(|| tracing::info_span!("forward", gpu.stream = gpu.id()));
        forward.in_scope(|| stream.synchronize())?;
        batch.in_scope(|| stream.synchronize())?;
    }
    drop(telemetry); // +
    provider.force_flush().into_iter().collect::<Result<(), _>>()?;
    Ok(())
}
