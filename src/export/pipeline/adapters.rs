//! From the SDK's data into a queue.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use opentelemetry::InstrumentationScope;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::logs::{LogProcessor, SdkLogRecord};
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;

use super::counters::Counters;
use super::exemplars;
use super::items::{Collection, Log};
use super::new_series::NewSeries;
use super::queue::ExportQueue;
use crate::base::lock;
use crate::consumers::Exemplars;
use crate::export::spans::{Outgoing, SpanQueue};

/// Only enqueues. The pipeline flushes and closes the queues itself, under one deadline.
pub struct Enqueue<T>(pub Arc<ExportQueue<T>>);

impl<T> fmt::Debug for Enqueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Enqueue")
    }
}

macro_rules! nothing_to_flush {
    () => {
        fn force_flush(&self) -> OTelSdkResult {
            Ok(())
        }

        fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
            Ok(())
        }
    };
}

impl SpanQueue for Enqueue<Outgoing> {
    fn push(&self, span: Outgoing) {
        // A sampler may have a span recorded and yet not sampled.
        if span.span.span_context.is_sampled() {
            self.0.push(span);
        }
    }
}

impl LogProcessor for Enqueue<Log> {
    fn emit(&self, record: &mut SdkLogRecord, scope: &InstrumentationScope) {
        super::logs::describe_event(record);
        self.0.push(Log(record.clone(), scope.clone()));
    }

    nothing_to_flush!();
}

pub struct EnqueueMetrics {
    pub queue: Arc<ExportQueue<Collection>>,
    pub temporality: Temporality,
    pub new_series: Mutex<NewSeries>,
    pub counters: Mutex<Counters>,
    pub exemplars: Arc<Exemplars>,
}

impl PushMetricExporter for EnqueueMetrics {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let mut collection = metrics.into();
        let zeros = lock(&self.new_series).start(&mut collection);
        lock(&self.counters).correct(&mut collection);
        exemplars::attach(&self.exemplars, &mut collection);
        collection.resource_metrics.splice(..0, zeros);
        self.queue.push(Collection(collection));
        Ok(())
    }

    /// `LowMemory` leaves observed counters as totals, from which `counters` makes the deltas.
    fn temporality(&self) -> Temporality {
        match self.temporality {
            Temporality::Delta => Temporality::LowMemory,
            other => other,
        }
    }

    nothing_to_flush!();
}
