//! The layers that feed the pipeline, which can be made only once their subscriber's type is known.

use std::sync::Arc;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Subscriber;
use tracing_subscriber::Layer;
use tracing_subscriber::registry::LookupSpan;

use super::logs::LogLayer;
use crate::base::Losses;
use crate::base::names::scope;
use crate::compat::{Conflict, GuardedOtelLayer, UnsignedEventFields};
use crate::export::spans::SpanQueue;

pub struct ExportLayers {
    pub(super) traces: Option<(SdkTracerProvider, Arc<Losses>)>,
    pub(super) logs: Option<(SdkLoggerProvider, Arc<Losses>)>,
    /// With `trace_ids` there is this, but no layer for spans.
    pub span_queue: Option<Arc<dyn SpanQueue>>,
    pub(super) unsigned: UnsignedEventFields,
}

impl ExportLayers {
    /// tracing-opentelemetry's layer, if we export spans.
    pub fn for_spans<S, F>(&self, on_conflict: F) -> Option<impl Layer<S> + Send + Sync + use<S, F>>
    where
        S: Subscriber + for<'a> LookupSpan<'a> + Send + Sync,
        F: Fn(Conflict) + Send + Sync + 'static,
    {
        let (provider, lost) = self.traces.clone()?;
        let tracer = provider.tracer_with_scope(scope());
        let layer =
            tracing_opentelemetry::layer().with_tracer(tracer).with_tracked_inactivity(false);
        Some(GuardedOtelLayer::new(self.unsigned.clone().and_then(layer), lost, on_conflict))
    }

    pub fn for_logs(&self) -> Option<LogLayer> {
        self.logs.as_ref().map(|(provider, lost)| LogLayer::new(provider, lost.clone()))
    }
}
