//! Telemetry that keeps what it would export, for the checks to read.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use example_support::Result;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData, ResourceMetrics};
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{SdkMeterProvider, Temporality};
use opentelemetry_sdk::trace::{SdkTracerProvider, Span, SpanData, SpanProcessor};
use tracing::level_filters::LevelFilter;
use tracing_gpu::{Parts, Telemetry};
use tracing_subscriber::prelude::*;

#[derive(Clone, Debug)]
struct Kept<T>(Arc<Mutex<Vec<T>>>);

impl<T> Kept<T> {
    fn items(&self) -> MutexGuard<'_, Vec<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SpanProcessor for Kept<SpanData> {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        self.items().push(span);
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

/// A gauge's name, attributes and value.
type Reading = (String, Vec<KeyValue>, f64);

impl PushMetricExporter for Kept<Reading> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let mut readings = self.items();
        readings.clear();
        for metric in metrics.scope_metrics().flat_map(|scope| scope.metrics()) {
            macro_rules! keep {
                ($gauge:expr) => {
                    readings.extend($gauge.data_points().map(|point| {
                        let attributes = point.attributes().cloned().collect();
                        (metric.name().to_owned(), attributes, point.value() as f64)
                    }))
                };
            }
            match metric.data() {
                AggregatedMetrics::F64(MetricData::Gauge(gauge)) => keep!(gauge),
                AggregatedMetrics::I64(MetricData::Gauge(gauge)) => keep!(gauge),
                AggregatedMetrics::I64(MetricData::Sum(sum)) => keep!(sum),
                _ => {}
            }
        }
        Ok(())
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        Temporality::Cumulative
    }
}

/// Installs the global subscriber, which gives every span to `processor` and prints warnings.
pub fn subscribe(parts: &Parts, processor: impl SpanProcessor + 'static) -> Result {
    let traces = SdkTracerProvider::builder()
        .with_sampler(opentelemetry_sdk::trace::Sampler::AlwaysOn)
        .with_span_processor(parts.span_processor(processor))
        .build();
    let exported = tracing_opentelemetry::layer().with_tracer(traces.tracer("doctor"));
    Ok(tracing_subscriber::registry()
        .with(parts.layer())
        .with(exported.with_filter(parts.filter()))
        .with(tracing_subscriber::fmt::layer().with_ansi(false).with_filter(LevelFilter::WARN))
        .try_init()?)
}

pub struct Recording {
    pub telemetry: Telemetry,
    meters: SdkMeterProvider,
    spans: Kept<SpanData>,
    readings: Kept<Reading>,
}

impl Recording {
    pub fn start() -> Result<Self> {
        let (spans, readings) = (Kept(Arc::default()), Kept(Arc::default()));
        let (telemetry, parts) = tracing_gpu::builder().time_one_in(1).nvml(true).build_parts()?;
        let meters = SdkMeterProvider::builder().with_periodic_exporter(readings.clone()).build();
        parts.register_metrics(&meters);
        subscribe(&parts, spans.clone())?;
        Ok(Self { telemetry, meters, spans, readings })
    }

    /// Waits for the spans that have closed, and takes them.
    pub fn take_spans(&self) -> Result<Spans> {
        if !self.telemetry.flush(Duration::from_secs(20)) {
            return Err("the device had not finished after 20 s".into());
        }
        Ok(Spans(std::mem::take(&mut self.spans.items())))
    }

    pub fn gauge(&self, name: &str, hw_id: &Value) -> Result<Option<f64>> {
        self.meters.force_flush()?;
        let readings = self.readings.items();
        let is_wanted = |r: &&Reading| r.0 == name && r.1.iter().any(|label| label.value == *hw_id);
        let is_on_die = |r: &&Reading| r.1.iter().all(|label| label.value.as_str() != "memory");
        Ok(readings.iter().filter(is_on_die).find(is_wanted).map(|reading| reading.2))
    }

    /// The card of a MIG instance.
    pub fn parent_of(&self, hw_id: &Value) -> Result<Option<Value>> {
        self.meters.force_flush()?;
        let own = KeyValue::new("hw.id", hw_id.clone());
        let readings = self.readings.items();
        let mut labels = readings.iter().filter(|r| r.1.contains(&own)).flat_map(|r| &r.1);
        Ok(labels.find(|label| label.key.as_str() == "hw.parent").map(|label| label.value.clone()))
    }
}

pub struct Spans(Vec<SpanData>);

impl Spans {
    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a SpanData> {
        self.0.iter().filter(move |span| span.name == name)
    }

    pub fn first<'a>(&'a self, name: &'a str) -> Result<&'a SpanData> {
        Ok(self.named(name).next().ok_or_else(|| format!("the span {name:?} did not arrive"))?)
    }
}

pub fn attribute<'a>(span: &'a SpanData, key: &str) -> Option<&'a Value> {
    span.attributes.iter().find(|pair| pair.key.as_str() == key).map(|pair| &pair.value)
}

pub fn gpu_seconds(span: &SpanData) -> Result<f64> {
    match (attribute(span, "gpu.duration"), attribute(span, "gpu.untimed")) {
        (Some(Value::F64(seconds)), _) => Ok(*seconds),
        (_, reason) => Err(format!("{:?} has no GPU time: {reason:?}", span.name).into()),
    }
}
