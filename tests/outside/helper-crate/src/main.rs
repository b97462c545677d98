//! A service whose subscriber and provider are made by `init-tracing-opentelemetry`.

use init_tracing_opentelemetry::TracingConfig;
use opentelemetry::trace::TraceContextExt;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

#[rustfmt::skip]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = TracingConfig::production();
    let builder = tracing_gpu::builder().label("tenant").trace_ids(|span| { // +
        let ids = span.context().span().span_context().clone(); // +
        ids.is_sampled().then(|| (ids.trace_id().to_bytes(), ids.span_id().to_bytes()))
        // +
    }); // +
    let (telemetry, layer) = builder.build_layer()?; // +
    let guard = config.init_subscriber_ext(|registry| registry.with(layer))?; // +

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
    drop(guard);
    Ok(())
}
