//! Says when each new series of a counter or histogram was last zero.
//!
//! A series appears with its first count, and Prometheus's `increase` and `rate` see only what is
//! added after its first sample. So a tenant's one burst would count as nothing. The remedy has two
//! parts, since backends differ:
//!
//! - The series starts at the last collection that lacked it. A scraper sees only the latest point,
//!   and makes a zero from this time. The SDK's start, when the instrument was made, can be too old
//!   for Prometheus to store, or lie outside the range of a query.
//! - A point of zero at that time goes first, for backends that keep every point and ignore starts.
//!   It is in the same request, so shutdown takes no longer.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, ExponentialHistogram, ExponentialHistogramDataPoint, Histogram,
    HistogramDataPoint, Metric, NumberDataPoint, ResourceMetrics, ScopeMetrics, Sum,
};
use opentelemetry_sdk::metrics::{Instrument, InstrumentKind, Stream};

use super::counters::{Series, series};
use crate::base::lock;
use crate::base::names::SCOPE;
use crate::gauges::CounterStarts;

const CUMULATIVE: i32 = AggregationTemporality::Cumulative as i32;

pub struct NewSeries {
    /// The SDK gives us observed counters as totals even then, but a delta needs no zero.
    as_deltas: bool,
    /// The scopes and names of the counters that may have counted before we first read them.
    kept_by_others: Arc<Mutex<HashSet<(String, String)>>>,
    /// The SDK's cardinality limits bound this, and it forgets no cumulative series either.
    starts: HashMap<Series, u64>,
    last_collection: u64,
}

impl NewSeries {
    pub fn new(as_deltas: bool) -> Self {
        let (kept_by_others, starts) = Default::default();
        Self { as_deltas, kept_by_others, starts, last_collection: 0 }
    }

    /// A view that changes nothing. Only a view is told which counters are observed, and one that
    /// the application observes may be the system's count since boot.
    pub fn view(&self, ours: CounterStarts) -> impl Fn(&Instrument) -> Option<Stream> + use<> {
        let kept_by_others = self.kept_by_others.clone();
        move |instrument: &Instrument| {
            let (owner, name) = (instrument.scope().name(), instrument.name());
            if instrument.kind() == InstrumentKind::ObservableCounter
                && (owner != SCOPE || ours.of(name, None).is_some())
            {
                lock(&kept_by_others).insert((owner.to_owned(), name.to_owned()));
            }
            None
        }
    }

    /// Corrects the start times, and returns the zeros that are to go before `collection`.
    pub fn start(&mut self, collection: &mut ExportMetricsServiceRequest) -> Vec<ResourceMetrics> {
        let (mut zeros, mut latest) = (Vec::new(), self.last_collection);
        for all in &mut collection.resource_metrics {
            let mut scope_metrics = Vec::new();
            for ScopeMetrics { scope, metrics, schema_url } in &mut all.scope_metrics {
                let owner = scope.as_ref().map_or("", |scope| &scope.name);
                latest = metrics.iter().filter_map(time_of).fold(latest, u64::max);
                let metrics = metrics.iter_mut().filter_map(|one| self.start_metric(owner, one));
                let metrics = Vec::from_iter(metrics);
                if !metrics.is_empty() {
                    let (scope, schema_url) = (scope.clone(), schema_url.clone());
                    scope_metrics.push(ScopeMetrics { scope, metrics, schema_url });
                }
            }
            if !scope_metrics.is_empty() && !self.as_deltas {
                let (resource, schema_url) = (all.resource.clone(), all.schema_url.clone());
                zeros.push(ResourceMetrics { resource, scope_metrics, schema_url });
            }
        }
        self.last_collection = latest;
        zeros
    }

    /// Returns the metric with only its zeros, if it needs any.
    fn start_metric(&mut self, owner: &str, metric: &mut Metric) -> Option<Metric> {
        let Metric { name, description, unit, metadata, data } = metric;
        if lock(&self.kept_by_others).contains(&(owner.to_owned(), name.clone())) {
            return None;
        }
        let aggregation_temporality = CUMULATIVE;
        let zeros = match data.as_mut()? {
            Data::Sum(Sum {
                data_points,
                aggregation_temporality: CUMULATIVE,
                is_monotonic: true,
            }) => {
                let data_points = self.start_points(owner, name, data_points)?;
                Data::Sum(Sum { data_points, aggregation_temporality, is_monotonic: true })
            }
            Data::Histogram(Histogram { data_points, aggregation_temporality: CUMULATIVE }) => {
                let data_points = self.start_points(owner, name, data_points)?;
                Data::Histogram(Histogram { data_points, aggregation_temporality })
            }
            Data::ExponentialHistogram(all) if all.aggregation_temporality == CUMULATIVE => {
                let data_points = self.start_points(owner, name, &mut all.data_points)?;
                let zeros = ExponentialHistogram { data_points, aggregation_temporality };
                Data::ExponentialHistogram(zeros)
            }
            _ => return None,
        };
        let [name, description, unit] = [name, description, unit].map(|text| text.clone());
        Some(Metric { name, description, unit, metadata: metadata.clone(), data: Some(zeros) })
    }

    fn start_points<P: DataPoint>(
        &mut self,
        owner: &str,
        name: &str,
        all: &mut [P],
    ) -> Option<Vec<P>> {
        let mut zeros = Vec::new();
        for point in all {
            let (attributes, &mut start, &mut time) = point.common_fields();
            let known = self.starts.entry(series(owner, name, attributes));
            *point.common_fields().1 = *known.or_insert_with(|| {
                // The wall clock may have been set back.
                let start = start.max(self.last_collection).min(time);
                if let Some(mut zero) = point.zero().filter(|_| start < time) {
                    let (attributes, own_start, own_time) = zero.common_fields();
                    attributes.clone_from(point.common_fields().0);
                    (*own_start, *own_time) = (start, start);
                    zeros.push(zero);
                }
                start
            });
        }
        (!zeros.is_empty()).then_some(zeros)
    }
}

/// All points of a metric are collected at one time.
fn time_of(metric: &Metric) -> Option<u64> {
    Some(match metric.data.as_ref()? {
        Data::Gauge(data) => data.data_points.first()?.time_unix_nano,
        Data::Sum(data) => data.data_points.first()?.time_unix_nano,
        Data::Histogram(data) => data.data_points.first()?.time_unix_nano,
        Data::ExponentialHistogram(data) => data.data_points.first()?.time_unix_nano,
        Data::Summary(data) => data.data_points.first()?.time_unix_nano,
    })
}

trait DataPoint: Sized {
    /// Its attributes, its start and its time.
    fn common_fields(&mut self) -> (&mut Vec<KeyValue>, &mut u64, &mut u64);

    /// A point of this shape that has counted nothing and has no common fields, unless this point is
    /// itself zero.
    fn zero(&self) -> Option<Self>;
}

impl DataPoint for NumberDataPoint {
    fn common_fields(&mut self) -> (&mut Vec<KeyValue>, &mut u64, &mut u64) {
        (&mut self.attributes, &mut self.start_time_unix_nano, &mut self.time_unix_nano)
    }

    fn zero(&self) -> Option<Self> {
        let value = Some(match self.value? {
            Value::AsInt(_) => Value::AsInt(0),
            Value::AsDouble(_) => Value::AsDouble(0.0),
        });
        (value != self.value).then(|| Self { value, ..Self::default() })
    }
}

impl DataPoint for HistogramDataPoint {
    fn common_fields(&mut self) -> (&mut Vec<KeyValue>, &mut u64, &mut u64) {
        (&mut self.attributes, &mut self.start_time_unix_nano, &mut self.time_unix_nano)
    }

    fn zero(&self) -> Option<Self> {
        (self.count > 0).then(|| Self {
            sum: self.sum.and(Some(0.0)),
            bucket_counts: vec![0; self.bucket_counts.len()],
            explicit_bounds: self.explicit_bounds.clone(),
            ..Self::default()
        })
    }
}

impl DataPoint for ExponentialHistogramDataPoint {
    fn common_fields(&mut self) -> (&mut Vec<KeyValue>, &mut u64, &mut u64) {
        (&mut self.attributes, &mut self.start_time_unix_nano, &mut self.time_unix_nano)
    }

    fn zero(&self) -> Option<Self> {
        (self.count > 0).then(|| Self {
            sum: self.sum.and(Some(0.0)),
            scale: self.scale,
            zero_threshold: self.zero_threshold,
            ..Self::default()
        })
    }
}
