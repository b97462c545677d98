//! The subscriber and provider of an application that uses `build_parts`.

use std::sync::{Arc, Mutex};

use tracing_gpu::Parts;
use tracing_gpu::opentelemetry::Value;
use tracing_gpu::opentelemetry::trace::TracerProvider;
use tracing_gpu::opentelemetry_sdk::error::OTelSdkResult;
use tracing_gpu::opentelemetry_sdk::trace::{
    BatchSpanProcessor, SdkTracerProvider, SpanData, SpanExporter, SpanProcessor,
};
use tracing_gpu::tracing_subscriber::prelude::*;
use tracing_gpu::tracing_subscriber::{fmt, registry};

/// An exporter that keeps what it is given.
#[derive(Clone, Debug, Default)]
pub struct Kept(pub Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Kept {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

impl Kept {
    pub fn batched(&self) -> BatchSpanProcessor {
        BatchSpanProcessor::builder(self.clone()).build()
    }

    pub fn having(&self, key: &str) -> usize {
        let has_key = |span: &&SpanData| span.attributes.iter().any(|a| a.key.as_str() == key);
        self.0.lock().unwrap().iter().filter(has_key).count()
    }

    pub fn gpu_durations(&self) -> Vec<f64> {
        let spans = self.0.lock().unwrap();
        let durations =
            spans.iter().flat_map(|span| &span.attributes).filter_map(|pair| match pair.value {
                Value::F64(seconds) if pair.key.as_str() == "gpu.duration" => Some(seconds),
                _ => None,
            });
        durations.collect()
    }
}

pub fn provider_of(processor: impl SpanProcessor + 'static) -> SdkTracerProvider {
    SdkTracerProvider::builder().with_span_processor(processor).build()
}

/// Sets the global subscriber, with a console on standard error.
pub fn install(parts: &Parts, provider: &SdkTracerProvider) {
    let exported = tracing_gpu::tracing_opentelemetry::layer().with_tracer(provider.tracer("app"));
    let console = fmt::layer().with_ansi(false).with_writer(std::io::stderr);
    registry().with(parts.layer()).with(exported.with_filter(parts.filter())).with(console).init();
}
