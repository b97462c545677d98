//! Gives the counters that others keep the interval in which they really counted.
//!
//! The SDK takes an observed counter to have started with us, so a card's old errors would all fall
//! into our first second. As deltas, it would count them again after each gap in the readings.

use std::collections::HashMap;
use std::time::UNIX_EPOCH;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use opentelemetry_proto::tonic::metrics::v1::{AggregationTemporality, NumberDataPoint, metric};
use prost::Message;

use crate::base::names::{ERROR_TYPE, SCOPE};
use crate::gauges::CounterStarts;

/// Past this many series, those that the latest collection lacks are forgotten.
const MAX_SERIES: usize = 65_536;

/// A scope's name, a metric's, and the encoded attributes in order.
pub type Series = (String, String, Vec<Vec<u8>>);

pub fn series(owner: &str, name: &str, attributes: &[KeyValue]) -> Series {
    let mut attributes = Vec::from_iter(attributes.iter().map(Message::encode_to_vec));
    attributes.sort();
    (owner.to_owned(), name.to_owned(), attributes)
}

pub fn text_of<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a str> {
    match attributes.iter().find(|pair| pair.key == key)?.value.as_ref()?.value.as_ref()? {
        any_value::Value::StringValue(text) => Some(text),
        _ => None,
    }
}

struct Reading {
    start: u64,
    time: u64,
    value: Option<Value>,
    collection: u64,
}

pub struct Counters {
    /// The SDK gives us observed counters as totals even then, and we take the differences.
    as_deltas: bool,
    starts: CounterStarts,
    last: HashMap<Series, Reading>,
    collections: u64,
}

impl Counters {
    pub fn new(as_deltas: bool, starts: CounterStarts) -> Self {
        Self { as_deltas, starts, last: HashMap::new(), collections: 0 }
    }

    pub fn correct(&mut self, collection: &mut ExportMetricsServiceRequest) {
        self.collections += 1;
        for scope in collection.resource_metrics.iter_mut().flat_map(|all| &mut all.scope_metrics) {
            let owner = scope.scope.as_ref().map_or("", |scope| &scope.name);
            scope.metrics.retain_mut(|metric| {
                let Some(metric::Data::Sum(sum)) = &mut metric.data else { return true };
                let is_total = sum.aggregation_temporality() == AggregationTemporality::Cumulative;
                if !(sum.is_monotonic && is_total && (self.as_deltas || owner == SCOPE)) {
                    return true;
                }
                if self.as_deltas {
                    sum.set_aggregation_temporality(AggregationTemporality::Delta);
                }
                sum.data_points.retain_mut(|point| self.correct_point(owner, &metric.name, point));
                !sum.data_points.is_empty()
            });
        }
        if self.last.len() > MAX_SERIES {
            self.last.retain(|_, reading| reading.collection == self.collections);
        }
    }

    /// Returns whether the point is to be sent.
    fn correct_point(&mut self, owner: &str, name: &str, point: &mut NumberDataPoint) -> bool {
        let (series, total) = (series(owner, name, &point.attributes), point.value);
        let (start, since) = match self.last.get(&series) {
            Some(last) => match growth(last.value, total) {
                Some(growth) if self.as_deltas => {
                    point.value = Some(growth);
                    (last.start, last.time)
                }
                Some(_) => (last.start, last.start),
                // It has been reset since we last saw it.
                None => (last.time, last.time),
            },
            None => {
                let start = self.true_start(name, point).filter(|_| owner == SCOPE);
                [start.unwrap_or(point.start_time_unix_nano); 2].into()
            }
        };
        point.start_time_unix_nano = since;
        let (time, collection) = (point.time_unix_nano, self.collections);
        self.last.insert(series, Reading { start, time, value: total, collection });
        // A delta with no start would be taken for the last interval's.
        !(self.as_deltas && since == 0)
    }

    /// It is 0, which OTLP reads as unknown, for a counter whose start we cannot tell.
    fn true_start(&self, name: &str, point: &NumberDataPoint) -> Option<u64> {
        let start = self.starts.of(name, text_of(&point.attributes, ERROR_TYPE))?;
        Some(start.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64))
    }
}

/// Returns `None` if the counter has gone down.
fn growth(before: Option<Value>, now: Option<Value>) -> Option<Value> {
    match (before?, now?) {
        (Value::AsInt(before), Value::AsInt(now)) if now >= before => {
            Some(Value::AsInt(now.saturating_sub(before)))
        }
        (Value::AsDouble(before), Value::AsDouble(now)) if now >= before => {
            Some(Value::AsDouble(now - before))
        }
        _ => None,
    }
}
