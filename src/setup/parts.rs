//! The pieces, for an application that owns its subscriber and providers.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::trace::SpanProcessor;
use tracing::Subscriber;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Filter;
use tracing_subscriber::registry::LookupSpan;

use super::handle::Handle;
use crate::base::Rank;
use crate::base::names::SCOPE;
use crate::export::spans::SpanSink;
use crate::layer::ExportMode;

/// The timers, for providers of your own; from [`Builder::build_parts`](crate::Builder::build_parts).
///
/// ```
/// use tracing_gpu::opentelemetry::trace::TracerProvider;
/// use tracing_gpu::opentelemetry_sdk::metrics::SdkMeterProvider;
/// use tracing_gpu::opentelemetry_sdk::trace::{BatchSpanProcessor, SdkTracerProvider};
/// use tracing_gpu::tracing_subscriber::prelude::*;
/// use tracing_gpu::{tracing_opentelemetry, tracing_subscriber};
/// # use tracing_gpu::opentelemetry_sdk::{error::OTelSdkResult, trace::{SpanData, SpanExporter}};
/// # #[derive(Debug)]
/// # struct Discard;
/// # impl SpanExporter for Discard {
/// #     async fn export(&self, _: Vec<SpanData>) -> OTelSdkResult { Ok(()) }
/// # }
/// # let (your_exporter, your_meters) = (Discard, SdkMeterProvider::default());
///
/// let (telemetry, parts) = tracing_gpu::builder().build_parts()?;
///
/// let batch = BatchSpanProcessor::builder(your_exporter).build();
/// let traces = SdkTracerProvider::builder().with_span_processor(parts.span_processor(batch)).build();
/// parts.register_metrics(&your_meters);
/// tracing_subscriber::registry()
///     .with(parts.layer())
///     .with(tracing_opentelemetry::layer().with_tracer(traces.tracer("app")).with_filter(parts.filter()))
///     .init();
///
/// // …and at the end, ours first, so that the last GPU times reach your providers:
/// drop(telemetry);
/// traces.shutdown()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Parts {
    pub(super) handle: Handle,
}

impl Parts {
    /// The layer that times spans, with its own filter. Add it before the OpenTelemetry layer.
    pub fn layer<S>(&self) -> impl Layer<S> + Send + Sync + use<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let timing = &self.handle.running().timing;
        timing.new_layer(ExportMode::Joined).with_filter(timing.shared.selection.for_timing(false))
    }

    /// A filter for your `tracing-opentelemetry` layer. It passes the spans that are timers, and
    /// the events that `TRACING_GPU_FILTER` selects. [Adoption](crate::Builder::adopt) needs it.
    pub fn filter<S>(&self) -> impl Filter<S> + Clone + Send + Sync + use<S> {
        self.handle.running().timing.shared.selection.clone()
    }

    /// Wraps your span processor. A span on a stream reaches `inner` late, once its GPU time is
    /// known, followed by its `[gpu]` child. Wrap only one: it is the only one that sees them.
    /// A timer whose OpenTelemetry span you end by hand reaches `inner` when the timer closes.
    ///
    /// Those spans come from a thread of ours, which also flushes `inner` after every 1,024, or
    /// half of `OTEL_BSP_MAX_QUEUE_SIZE`. If `inner` is slow, hangs or panics, timing goes on,
    /// and what it did not get is in [`Report::spans_lost`](crate::Report::spans_lost).
    ///
    /// The SDK's batch processor silently drops what its queue cannot take, and those flushes keep
    /// the backlog with us, where it is counted. If you give it a larger queue in code, set that
    /// variable too. Other spans reach `inner` on their own thread; if they alone fill its queue,
    /// only the SDK knows what it dropped.
    ///
    /// Spans that are open at shutdown are sent when your provider shuts down. They have their
    /// name, ids, times, step and stream, but not their fields, events or a remote parent, and one
    /// that was never entered is not sent.
    pub fn span_processor<P: SpanProcessor + 'static>(
        &self,
        inner: P,
    ) -> impl SpanProcessor + use<P> {
        self.handle.watch_for_ending();
        self.handle.running().timing.processors.sending_to(SpanSink::Processor(Arc::new(inner)))
    }

    /// `dl.rank`, `dl.local_rank` and `dl.world_size`, where known, for your providers' resource.
    pub fn resource_attributes(&self) -> Vec<KeyValue> {
        self.handle.rank().into_iter().flat_map(Rank::attributes).collect()
    }

    /// Reports the gauges, `timer.duration` and the other metrics to `provider`. Spans that closed
    /// before are only in the summary. Calls after the first do nothing.
    pub fn register_metrics(&self, provider: &(impl MeterProvider + ?Sized)) {
        self.handle.running().register_metrics(&provider.meter(SCOPE));
    }
}
