//! Whose each moment of a stream is, and how much of it the GPU worked.

mod active_time;
mod cards;
mod cpu_streams;
mod long_waits;
mod properties;
mod request_traces;
mod requests;
mod shared_streams;

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use tracing_gpu::{Builder, ResolvedSpan};

use crate::support::*;

/// The sum of a counter's series that have these labels.
fn total(outcome: &Outcome, metric: &str, labels: &[(&str, &str)]) -> f64 {
    let points = outcome.points(metric).iter().filter(|point| point.has_all(labels));
    let seconds = |value| if let Some(Value::AsDouble(own)) = value { own } else { panic!() };
    points.map(|point| seconds(point.value)).sum()
}

/// What `on_resolved` has had.
#[derive(Clone, Default)]
struct Resolved(Arc<Mutex<Vec<ResolvedSpan>>>);

impl Resolved {
    fn builder(&self) -> Builder {
        let own = self.0.clone();
        let keep = move |span: &ResolvedSpan| own.lock().unwrap().push(span.clone());
        tracing_gpu::builder().label("tenant").on_resolved(keep)
    }

    fn all(&self) -> Vec<ResolvedSpan> {
        self.0.lock().unwrap().clone()
    }

    /// By the manual's rule.
    fn bill(&self, tenant: &str) -> f64 {
        let own = self.all().into_iter().filter(|span| span.label("tenant") == Some(tenant));
        own.filter_map(|span| span.request_gpu_time).sum()
    }
}
