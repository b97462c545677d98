//! What a receiver got, as it was on the wire.

use hyper::HeaderMap;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{
    ExponentialHistogramDataPoint, HistogramDataPoint, Metric, NumberDataPoint, number_data_point,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::{Event, Link};

#[derive(Default)]
pub struct Received {
    /// The path and headers of each.
    pub requests: Vec<(String, HeaderMap)>,
    pub resources: Vec<Resource>,
    pub schema_urls: Vec<String>,
    pub spans: Vec<Span>,
    /// Spans that were only counted, and spans that are kept though they were rejected.
    pub counted: usize,
    pub rejected: usize,
    pub logs: Vec<LogRecord>,
    pub collections: Vec<Vec<Metric>>,
}

impl Received {
    /// In the order in which they started.
    pub fn named(&self, name: &str) -> Vec<&Span> {
        let mut found: Vec<_> = self.spans.iter().filter(|span| span.name == name).collect();
        found.sort_by_key(|span| span.start_time_unix_nano);
        found
    }

    #[track_caller]
    pub fn span(&self, name: &str) -> &Span {
        let found = self.named(name);
        assert_eq!(found.len(), 1, "spans named {name:?}");
        found[0]
    }

    pub fn children(&self, parent: &Span) -> Vec<&Span> {
        let is_child =
            |s: &&Span| s.parent_span_id == parent.span_id && s.trace_id == parent.trace_id;
        self.spans.iter().filter(is_child).collect()
    }

    /// In the order in which they started.
    pub fn children_named(&self, parent: &Span, name: &str) -> Vec<&Span> {
        let mut found = self.children(parent);
        found.retain(|span| span.name == name);
        found.sort_by_key(|span| span.start_time_unix_nano);
        found
    }

    #[track_caller]
    pub fn child(&self, parent: &Span, name: &str) -> &Span {
        let [only] = self.children_named(parent, name)[..] else {
            panic!("{:?} has not one child named {name:?}", parent.name)
        };
        only
    }

    #[track_caller]
    pub fn device_child(&self, parent: &Span) -> &Span {
        self.child(parent, &format!("{} [gpu]", parent.name))
    }

    /// From the last collection.
    pub fn metric(&self, name: &str) -> Option<&Metric> {
        self.collections.last()?.iter().find(|metric| metric.name == name)
    }

    pub fn points(&self, name: &str) -> &[NumberDataPoint] {
        points_of(self.metric(name))
    }

    /// The value of the one series that has all these labels.
    #[track_caller]
    pub fn value(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        value_of(self.metric(name), labels)
    }

    /// Likewise, in each collection.
    pub fn history(&self, name: &str, labels: &[(&str, &str)]) -> Vec<Option<f64>> {
        let value = |all: &Vec<Metric>| value_of(all.iter().find(|m| m.name == name), labels);
        self.collections.iter().map(value).collect()
    }

    /// That of the die.
    pub fn temperature(&self, id: &str) -> Option<f64> {
        self.value("hw.temperature", &[("hw.id", id), ("hw.sensor_location", "gpu")])
    }

    /// The `garbage_collection` spans that have this reason.
    pub fn reclaims(&self, reason: &str) -> Vec<&Span> {
        let mut all = self.named("garbage_collection");
        all.retain(|span| span.text("reclaim.reason") == reason);
        all
    }

    #[track_caller]
    pub fn reclaim(&self, reason: &str) -> &Span {
        let [only] = self.reclaims(reason)[..] else { panic!("not one {reason} reclaim") };
        only
    }

    pub fn histogram(&self, timer: &str, clock: &str) -> Option<&HistogramDataPoint> {
        let Some(Data::Histogram(histogram)) = &self.metric("timer.duration")?.data else {
            return None;
        };
        histogram
            .data_points
            .iter()
            .find(|p| p.has_all(&[("timer.name", timer), ("timer.clock", clock)]))
    }
}

fn points_of(metric: Option<&Metric>) -> &[NumberDataPoint] {
    match metric.and_then(|metric| metric.data.as_ref()) {
        Some(Data::Gauge(gauge)) => &gauge.data_points,
        Some(Data::Sum(sum)) => &sum.data_points,
        _ => &[],
    }
}

#[track_caller]
fn value_of(metric: Option<&Metric>, labels: &[(&str, &str)]) -> Option<f64> {
    let found: Vec<_> = points_of(metric).iter().filter(|point| point.has_all(labels)).collect();
    assert!(found.len() <= 1, "several series of {} have {labels:?}", metric?.name);
    Some(match found.first()?.value? {
        number_data_point::Value::AsDouble(value) => value,
        number_data_point::Value::AsInt(value) => value as f64,
    })
}

/// Each getter insists on its own wire type.
pub trait Attributes {
    fn pairs(&self) -> &[KeyValue];

    #[track_caller]
    fn get(&self, key: &str) -> Option<&Value> {
        let mut found = self.pairs().iter().filter(|pair| pair.key == key);
        let first = found.next()?;
        assert!(found.next().is_none(), "{key} is there twice");
        first.value.as_ref()?.value.as_ref()
    }

    fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    fn has_all(&self, labels: &[(&str, &str)]) -> bool {
        labels.iter().all(|&(key, value)| self.has(key) && self.text(key) == value)
    }

    fn flag(&self, key: &str) -> bool {
        self.get(key) == Some(&Value::BoolValue(true))
    }

    #[track_caller]
    fn int(&self, key: &str) -> i64 {
        let Some(&Value::IntValue(value)) = self.get(key) else {
            panic!("no int {key} in {:?}", self.pairs())
        };
        value
    }

    #[track_caller]
    fn double(&self, key: &str) -> f64 {
        let Some(&Value::DoubleValue(value)) = self.get(key) else {
            panic!("no double {key} in {:?}", self.pairs())
        };
        value
    }

    #[track_caller]
    fn text(&self, key: &str) -> &str {
        let Some(Value::StringValue(value)) = self.get(key) else {
            panic!("no text {key} in {:?}", self.pairs())
        };
        value
    }

    /// Empty if absent.
    #[track_caller]
    fn texts(&self, key: &str) -> Vec<&str> {
        let Some(value) = self.get(key) else { return Vec::new() };
        let Value::ArrayValue(array) = value else { panic!("{key} is no array: {value:?}") };
        let texts = array.values.iter().map(|item| match &item.value {
            Some(Value::StringValue(text)) => text.as_str(),
            other => panic!("{other:?} is no text"),
        });
        texts.collect()
    }

    fn gpu_keys(&self) -> Vec<&str> {
        let keys = self.pairs().iter().map(|pair| pair.key.as_str());
        keys.filter(|key| key.starts_with("gpu.") || *key == "hw.id").collect()
    }
}

macro_rules! have_attributes {
    ($($message:ty),*) => {$(
        impl Attributes for $message {
            fn pairs(&self) -> &[KeyValue] {
                &self.attributes
            }
        }
    )*};
}

have_attributes!(Span, Event, Link, LogRecord, Resource, NumberDataPoint, HistogramDataPoint);
have_attributes!(ExponentialHistogramDataPoint);

pub trait SpanTimes {
    fn seconds(&self) -> f64;

    /// Its `gpu.untimed`, after checking that it has no GPU time as well.
    fn untimed(&self) -> &str;
}

impl SpanTimes for Span {
    fn seconds(&self) -> f64 {
        (self.end_time_unix_nano - self.start_time_unix_nano) as f64 / 1e9
    }

    #[track_caller]
    fn untimed(&self) -> &str {
        assert!(!self.has("gpu.duration") && !self.has("gpu.queue_delay"), "{self:?}");
        self.text("gpu.untimed")
    }
}
