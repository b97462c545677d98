//! Adds the exemplars of `timer.duration` to a collection, once it has left the SDK's types.

use std::time::UNIX_EPOCH;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{self as otlp, exemplar};

use super::counters::text_of;
use crate::base::names::{GPU_CLOCK, HOST_CLOCK, SCOPE, TIMER_CLOCK, TIMER_DURATION, TIMER_NAME};
use crate::consumers::{Exemplar, Exemplars};

pub fn attach(exemplars: &Exemplars, collection: &mut ExportMetricsServiceRequest) {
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
