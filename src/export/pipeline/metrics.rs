//! The meter provider, and what happens to each of its collections on the way into the queue.

use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{self as otlp, exemplar};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{
    Aggregation, Instrument, InstrumentKind, PeriodicReader, SdkMeterProvider, Stream, Temporality,
};

use super::counters::{Counters, text_of};
use super::new_series::NewSeries;
use super::queue::ExportQueue;
use super::settings::milliseconds;
use crate::base::names::{GPU_CLOCK, HOST_CLOCK, SCOPE, TIMER_CLOCK, TIMER_DURATION, TIMER_NAME};
use crate::base::{Notices, Setting, Weigh, lock};
use crate::consumers::{Exemplar, Exemplars};
use crate::export::cardinality::gpu_time_view;
use crate::export::otlp::{ExportRequest, Metrics};
use crate::gauges::CounterStarts;

/// The specification's minute would miss most of what a GPU's memory does.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);

pub fn provider(
    queue: Arc<ExportQueue<Metrics>>,
    resource: Resource,
    exemplars: Arc<Exemplars>,
    notices: &Notices,
) -> SdkMeterProvider {
    let temporality = temporality(notices);
    let as_deltas = temporality == Temporality::Delta;
    let new_series = NewSeries::new(as_deltas);
    let observed_view = new_series.view(CounterStarts::find());
    let counters = Counters::new(as_deltas, CounterStarts::find()).into();
    exemplars.start();
    let exporter =
        EnqueueMetrics { queue, temporality, new_series: new_series.into(), counters, exemplars };
    let interval = Setting::shared("OTEL_METRIC_EXPORT_INTERVAL", notices, milliseconds);
    let reader =
        PeriodicReader::builder(exporter).with_interval(interval.unwrap_or(DEFAULT_INTERVAL));
    SdkMeterProvider::builder()
        .with_view(histogram_view(notices))
        .with_view(gpu_time_view)
        .with_view(observed_view)
        .with_reader(reader.build())
        .with_resource(resource)
        .build()
}

fn temporality(notices: &Notices) -> Temporality {
    let choices = [
        ("cumulative", Temporality::Cumulative),
        ("delta", Temporality::Delta),
        ("lowmemory", Temporality::LowMemory),
    ];
    let name = "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE";
    Setting::shared(name, notices, |setting| setting.one_of(&choices)).unwrap_or_default()
}

/// A view for every instrument, which changes nothing unless exponential histograms are asked for.
fn histogram_view(notices: &Notices) -> impl Fn(&Instrument) -> Option<Stream> + use<> {
    let choices =
        [("explicit_bucket_histogram", false), ("base2_exponential_bucket_histogram", true)];
    let name = "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION";
    let is_exponential = Setting::shared(name, notices, |s| s.one_of(&choices)) == Some(true);
    move |instrument: &Instrument| {
        // The specification's 160 buckets grow wider than 5% once a timer's spans differ a
        // thousandfold. Ours stay 4.4% wide from a microsecond to days.
        let (max_size, max_scale) =
            if instrument.scope().name() == SCOPE { (640, 4) } else { (160, 20) };
        let buckets =
            Aggregation::Base2ExponentialHistogram { max_size, max_scale, record_min_max: true };
        let stream = || Stream::builder().with_aggregation(buckets).build().ok();
        (is_exponential && instrument.kind() == InstrumentKind::Histogram).then(stream)?
    }
}

/// A whole collection is one item. Its queue holds only a few, so it needs no weight.
impl Weigh for Metrics {
    fn losses(&self) -> u64 {
        let scopes = self.resource_metrics.iter().flat_map(|all| &all.scope_metrics);
        scopes.flat_map(|scope| &scope.metrics).map(<Self as ExportRequest>::count).sum::<usize>()
            as u64
    }
}

/// It only enqueues. The pipeline flushes and closes the queue itself, under one deadline.
struct EnqueueMetrics {
    queue: Arc<ExportQueue<Metrics>>,
    temporality: Temporality,
    new_series: Mutex<NewSeries>,
    counters: Mutex<Counters>,
    exemplars: Arc<Exemplars>,
}

impl PushMetricExporter for EnqueueMetrics {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let mut collection = metrics.into();
        let zeros = lock(&self.new_series).start(&mut collection);
        lock(&self.counters).correct(&mut collection);
        attach_exemplars(&self.exemplars, &mut collection);
        collection.resource_metrics.splice(..0, zeros);
        self.queue.add(collection);
        Ok(())
    }

    /// `LowMemory` leaves observed counters as totals, from which `counters` makes the deltas.
    fn temporality(&self) -> Temporality {
        match self.temporality {
            Temporality::Delta => Temporality::LowMemory,
            other => other,
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

/// Those of `timer.duration` can be added only once the collection has left the SDK's types.
fn attach_exemplars(exemplars: &Exemplars, collection: &mut Metrics) {
    let scopes = collection.resource_metrics.iter_mut().flat_map(|all| &mut all.scope_metrics);
    let ours = scopes.filter(|all| all.scope.as_ref().is_some_and(|scope| scope.name == SCOPE));
    let duration = ours.flat_map(|all| &mut all.metrics).find(|one| one.name == TIMER_DURATION);
    let take = |attributes: &[KeyValue]| {
        let is_gpu = text_of(attributes, TIMER_CLOCK) == Some(GPU_CLOCK);
        let clock = if is_gpu { GPU_CLOCK } else { HOST_CLOCK };
        let taken = text_of(attributes, TIMER_NAME).map(|name| exemplars.take(name, clock));
        taken.into_iter().flatten().map(encode).collect()
    };
    match duration.and_then(|metric| metric.data.as_mut()) {
        Some(Data::Histogram(all)) => {
            all.data_points.iter_mut().for_each(|point| point.exemplars = take(&point.attributes));
        }
        Some(Data::ExponentialHistogram(all)) => {
            all.data_points.iter_mut().for_each(|point| point.exemplars = take(&point.attributes));
        }
        _ => {}
    }
}

fn encode(Exemplar { seconds, ids: (trace, span), time, .. }: Exemplar) -> otlp::Exemplar {
    otlp::Exemplar {
        filtered_attributes: Vec::new(),
        time_unix_nano: time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64),
        span_id: span.to_bytes().into(),
        trace_id: trace.to_bytes().into(),
        value: Some(exemplar::Value::AsDouble(seconds)),
    }
}
