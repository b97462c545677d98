//! Our metrics in Prometheus's text format, for `Handle::prometheus_text`.
//!
//! They have a meter provider of their own, so that the settings of OTLP, such as deltas or
//! exponential histograms, do not change them. The `prometheus` crate writes the text. We do not use
//! `opentelemetry-prometheus` between the two, since it turns on OpenTelemetry's internal logs for the
//! whole program.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, Metric, MetricData, ResourceMetrics};
use opentelemetry_sdk::metrics::reader::MetricReader;
use opentelemetry_sdk::metrics::{
    InstrumentKind, ManualReader, Pipeline, SdkMeterProvider, Temporality,
};
use prometheus::TextEncoder;
use prometheus::proto::{self, MetricFamily, MetricType};

use super::cardinality::gpu_time_view;
use crate::base::Rank;
use crate::base::names::SCOPE;

pub struct PrometheusText {
    provider: SdkMeterProvider,
    reader: SharedReader,
    /// Every series has these, as it does behind the shipped Collector, since the alerts need them.
    resource: Vec<KeyValue>,
}

impl PrometheusText {
    pub fn new(rank: Option<Rank>) -> Self {
        let reader = SharedReader(Arc::default());
        let provider = SdkMeterProvider::builder()
            .with_resource(Resource::builder_empty().build())
            .with_view(gpu_time_view)
            .with_reader(reader.clone());
        let host = gethostname::gethostname().to_string_lossy().into_owned();
        let mut resource = vec![KeyValue::new("host.name", host)];
        resource.extend(rank.into_iter().flat_map(Rank::attributes));
        Self { provider: provider.build(), reader, resource }
    }

    pub fn meter(&self) -> Meter {
        self.provider.meter(SCOPE)
    }

    pub fn collect(&self) -> String {
        let mut all = ResourceMetrics::default();
        // It fails only after a callback has panicked, and then there are no metrics to give.
        _ = self.reader.collect(&mut all);
        let metrics = all.scope_metrics().flat_map(|scope| scope.metrics());
        let families = Vec::from_iter(metrics.filter_map(|metric| self.family(metric)));
        TextEncoder::new().encode_to_string(&families).unwrap_or_default()
    }

    fn family(&self, metric: &Metric) -> Option<MetricFamily> {
        let (kind, series) = match metric.data() {
            AggregatedMetrics::F64(data) => self.all_series(data, |value| value),
            AggregatedMetrics::U64(data) => self.all_series(data, |value| value as f64),
            AggregatedMetrics::I64(data) => self.all_series(data, |value| value as f64),
        }?;
        let mut family = MetricFamily::default();
        family.set_name(name_of(metric, kind));
        family.set_help(metric.description().into());
        family.set_field_type(kind);
        family.set_metric(series);
        Some(family)
    }

    fn all_series<T: Copy>(
        &self,
        data: &MetricData<T>,
        as_f64: fn(T) -> f64,
    ) -> Option<(MetricType, Vec<proto::Metric>)> {
        Some(match data {
            MetricData::Gauge(gauge) => {
                let series = gauge.data_points().map(|point| {
                    with_value(self.series(point.attributes()), as_f64(point.value()))
                });
                (MetricType::GAUGE, series.collect())
            }
            MetricData::Sum(sum) => {
                let series = sum.data_points().map(|point| {
                    with_value(self.series(point.attributes()), as_f64(point.value()))
                });
                let kind = if sum.is_monotonic() { MetricType::COUNTER } else { MetricType::GAUGE };
                (kind, series.collect())
            }
            MetricData::Histogram(all) => {
                let series = all.data_points().map(|point| {
                    let mut histogram = proto::Histogram::default();
                    histogram.set_sample_count(point.count());
                    histogram.set_sample_sum(as_f64(point.sum()));
                    histogram.set_bucket(cumulative(point.bounds().zip(point.bucket_counts())));
                    let mut series = self.series(point.attributes());
                    series.set_histogram(histogram);
                    series
                });
                (MetricType::HISTOGRAM, series.collect())
            }
            MetricData::ExponentialHistogram(_) => return None,
        })
    }

    fn series<'a>(&'a self, attributes: impl Iterator<Item = &'a KeyValue>) -> proto::Metric {
        // The application's labels may differ only in punctuation, and one name twice fails a scrape.
        let unique: BTreeMap<_, _> = (attributes.chain(&self.resource))
            .map(|pair| (spelling(pair.key.as_str()), pair.value.to_string()))
            .collect();
        let label = |(name, value)| {
            let mut label = proto::LabelPair::default();
            label.set_name(name);
            label.set_value(value);
            label
        };
        proto::Metric::from_label(unique.into_iter().map(label).collect())
    }
}

/// The family's type decides which of the two is written.
fn with_value(mut series: proto::Metric, value: f64) -> proto::Metric {
    let (mut gauge, mut counter) = (proto::Gauge::default(), proto::Counter::default());
    gauge.set_value(value);
    counter.set_value(value);
    series.set_gauge(gauge);
    series.set_counter(counter);
    series
}

fn cumulative(bounds_and_counts: impl Iterator<Item = (f64, u64)>) -> Vec<proto::Bucket> {
    let mut total = 0;
    let bucket = |(bound, count)| {
        total += count;
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(total);
        bucket
    };
    bounds_and_counts.map(bucket).collect()
}

/// The name that the Collector gives it, which docs/reference.md lists.
fn name_of(metric: &Metric, kind: MetricType) -> String {
    let unit = match metric.unit() {
        "s" => "_seconds",
        "By" => "_bytes",
        "By/s" => "_bytes_per_second",
        "{item}/s" => "_per_second",
        "Cel" => "_celsius",
        "Hz" => "_hertz",
        "J" => "_joules",
        "W" => "_watts",
        // An up-down counter with this unit is a count, and no fraction.
        "1" if matches!(metric.data(), AggregatedMetrics::F64(MetricData::Gauge(_))) => "_ratio",
        _ => "",
    };
    let total = if kind == MetricType::COUNTER { "_total" } else { "" };
    format!("{}{unit}{total}", spelling(metric.name()))
}

fn spelling(name: &str) -> String {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if name.starts_with(|c: char| c.is_ascii_digit()) { format!("key_{name}") } else { name }
}

/// The provider takes its reader, and we must still be able to ask that for a collection.
#[derive(Clone, Debug)]
struct SharedReader(Arc<ManualReader>);

impl MetricReader for SharedReader {
    fn register_pipeline(&self, pipeline: Weak<Pipeline>) {
        self.0.register_pipeline(pipeline);
    }

    fn collect(&self, into: &mut ResourceMetrics) -> OTelSdkResult {
        self.0.collect(into)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self, _: InstrumentKind) -> Temporality {
        Temporality::Cumulative
    }
}
