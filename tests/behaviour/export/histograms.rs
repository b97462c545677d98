//! The bounds and exemplars of `timer.duration`.

use std::time::Duration;

use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{Exemplar, Metric, exemplar};

use crate::support::*;

const AGGREGATION: &str = "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION";

/// Those of the last point of this series in a collection, which may have a zero before it.
fn exemplars(collection: &[Metric], timer: &str, clock: &str) -> Vec<Exemplar> {
    let labels = [("timer.name", timer), ("timer.clock", clock)];
    let of_metric = |metric: &Metric| match metric.data.as_ref()? {
        Data::Histogram(all) => {
            Some(all.data_points.iter().find(|point| point.has_all(&labels))?.exemplars.clone())
        }
        Data::ExponentialHistogram(all) => {
            Some(all.data_points.iter().find(|point| point.has_all(&labels))?.exemplars.clone())
        }
        _ => None,
    };
    let durations = collection.iter().filter(|metric| metric.name == "timer.duration");
    durations.rev().find_map(of_metric).unwrap_or_default()
}

fn seconds(exemplar: &Exemplar) -> f64 {
    let Some(exemplar::Value::AsDouble(seconds)) = exemplar.value else { panic!("{exemplar:?}") };
    seconds
}

#[test]
fn exemplars_are_the_slowest_spans_of_the_highest_buckets_since_the_last_export() {
    for (protocol, kind) in [
        ("http/protobuf", "explicit_bucket_histogram"),
        ("http/json", "explicit_bucket_histogram"),
        ("grpc", "base2_exponential_bucket_histogram"),
    ] {
        let program = Program::new().protocol(protocol).env(AGGREGATION, kind);
        let outcome = program.env("OTEL_METRIC_EXPORT_INTERVAL", "3600000").run(|| {
            let (telemetry, gpu) = (init(), Gpu::new());
            for lengths in [&[3, 11, 105, 7, 120, 45, 110, 22, 12, 3][..], &[9]] {
                gpu.hold();
                lengths.iter().for_each(|&length| gpu.timed("work", ms(length)));
                sim::release();
                assert!(telemetry.flush(AMPLE));
            }
        });
        let of_each = outcome.collections.iter().map(|all| exemplars(all, "work", "gpu"));
        let of_each = Vec::from_iter(of_each.filter(|found| !found.is_empty()));
        let in_ms = |found: &Vec<Exemplar>| {
            Vec::from_iter(found.iter().map(|one| (seconds(one) * 1e3).round() as u64))
        };
        assert_eq!(Vec::from_iter(of_each.iter().map(in_ms)), [&[120, 45, 22, 12][..], &[9]]);
        for exemplar in of_each.iter().flatten() {
            let span = outcome.spans.iter().find(|span| span.span_id == exemplar.span_id).unwrap();
            assert_eq!(span.trace_id, exemplar.trace_id);
            assert_eq!(span.double("gpu.duration"), seconds(exemplar));
            assert_between(
                exemplar.time_unix_nano as f64 / 1e9,
                [span.start_time_unix_nano as f64 / 1e9, wall_seconds()],
                0.0,
            );
        }
    }
}

#[test]
fn only_a_span_that_was_exported_is_an_exemplar() {
    let outcome = Program::new().env("OTEL_METRIC_EXPORT_INTERVAL", "3600000").run(|| {
        let _telemetry = tracing_gpu::builder().sample_named("dropped", 0.0).init().unwrap();
        info_span!("dropped").in_scope(|| info_span!("work").in_scope(|| sleep(ms(50))));
        // It is never entered, like the span of a queue.
        drop(info_span!("work"));
    });
    let [exemplar] = &exemplars(outcome.collections.last().unwrap(), "work", "host")[..] else {
        panic!("not one exemplar: {:?}", outcome.histogram("work", "host"))
    };
    assert_eq!(outcome.histogram("work", "host").unwrap().count, 2);
    assert_eq!(exemplar.span_id, outcome.span("work").span_id);
}

#[test]
fn a_token_that_timing_its_layers_made_slow_is_no_exemplar() {
    let program = Program::new().sim("record_ns=200000");
    let outcome = program.env("OTEL_METRIC_EXPORT_INTERVAL", "3600000").run(|| {
        let (_telemetry, gpu) = (tracing_gpu::builder().adopt("model").init().unwrap(), Gpu::new());
        let layers = [(); 50].map(|()| tracing::trace_span!(target: "model", "layer"));
        for _ in 0..60 {
            let _token = gpu.span("token").entered();
            layers.iter().for_each(|layer| drop(layer.enter()));
            sleep(ms(1));
        }
    });
    let has_layers =
        |id: &[u8]| outcome.named("layer").iter().any(|layer| layer.parent_span_id == id);
    assert!(has_layers(&outcome.named("token")[0].span_id));
    for clock in ["host", "gpu"] {
        let found = exemplars(outcome.collections.last().unwrap(), "token", clock);
        assert_ne!(found.len(), 0, "{clock}");
        assert!(!found.iter().any(|one| has_layers(&one.span_id)), "{clock}: {found:?}");
    }
}

#[test]
fn the_released_bounds_remain_and_a_buckets_middle_is_within_15_percent_up_to_a_minute() {
    let outcome = Program::new().run(one_span);
    let bounds = &outcome.histogram("work", "gpu").unwrap().explicit_bounds;
    for released in (-6..=2).flat_map(|power| [1, 2, 5].map(|digit| format!("{digit}e{power}"))) {
        assert!(bounds.contains(&released.parse().unwrap()), "{released} is not in {bounds:?}");
    }
    for length in (1001..=60_000_000).step_by(97).map(Duration::from_micros) {
        let above = bounds.iter().position(|&bound| length.as_secs_f64() <= bound).unwrap();
        let middle = (bounds[above - 1] + bounds[above]) / 2.0;
        assert_near(middle, length.as_secs_f64(), length.as_secs_f64() * 0.15);
    }
}
