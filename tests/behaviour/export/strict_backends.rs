//! Data as backends that check it want it: unique keys, true times and declared types.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{AggregationTemporality, NumberDataPoint};
use tracing::field::Empty;
use tracing_gpu::opentelemetry::trace::{SpanContext, SpanId, TraceFlags, TraceId};
use tracing_gpu::opentelemetry::{Array, KeyValue, Value, global};
use tracing_gpu::tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::support::*;

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64
}

// The getters of `Attributes` fail if a key is there twice.
#[test]
fn keys_are_unique_the_last_value_wins_and_a_late_field_arrives() {
    for protocol in WITH_JSON {
        let outcome = Program::new().protocol(protocol).run(|| {
            let (_telemetry, gpu) = (init(), Gpu::new());
            let span = info_span!(
                "train",
                gpu.stream = gpu.id(),
                loss = Empty,
                outcome = Empty,
                is_best = Empty,
                target = "own"
            );
            let _inside = span.enter();
            (0..200).for_each(|step| _ = span.record("loss", f64::from(step)));
            span.record("outcome", "converged").record("is_best", true);
            let _failing = info_span!("failing").entered();
            for words in ["first", "second"] {
                let error = std::io::Error::other(words);
                tracing::error!(error = &error as &dyn std::error::Error, level = 9, level = 3);
            }
        });
        let (span, failing) = (outcome.span("train"), outcome.span("failing"));
        assert_eq!(
            (span.double("loss"), span.text("outcome"), span.text("target")),
            (199.0, "converged", "own")
        );
        assert!(span.flag("is_best") && span.has("gpu.duration") && span.has("code.file.path"));
        assert_eq!(span.dropped_attributes_count, 0);
        assert_eq!(
            (failing.text("exception.message"), failing.events[1].int("level")),
            ("second", 3)
        );
        assert_eq!(outcome.logs[1].int("level"), 3);
        for pairs in
            outcome.spans.iter().flat_map(|s| s.events.iter().map(|e| e.pairs()).chain([s.pairs()]))
        {
            assert!(pairs.iter().all(|a| pairs.iter().filter(|b| a.key == b.key).count() == 1));
        }
    }
}

#[test]
fn any_series_of_records_ends_as_a_map_would() {
    const KEYS: [&str; 4] = ["a", "b", "c", "d"];
    let records = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let count = random.usize(..400);
        // Later keys are rare, so that they often come after the SDK's limit.
        let mut record =
            move || (KEYS[random.usize(1..200).trailing_zeros() as usize / 2], random.u64(..1000));
        Vec::from_iter((0..count).map(|_| record()))
    };
    let outcome = Program::new().run(|| {
        let _telemetry = init();
        for seed in 0..100 {
            let span = info_span!("work", seed, a = Empty, b = Empty, c = Empty, d = Empty);
            let _inside = (seed % 2 == 0).then(|| span.enter());
            records(seed).into_iter().for_each(|(key, value)| _ = span.record(key, value));
        }
    });
    assert_eq!(outcome.spans.len(), 100);
    for span in &outcome.spans {
        let truth = HashMap::<_, _>::from_iter(records(span.int("seed") as u64));
        assert_eq!(
            KEYS.map(|key| span.has(key).then(|| span.int(key) as u64)),
            KEYS.map(|key| truth.get(key).copied())
        );
    }
}

#[test]
fn a_log_has_its_time_and_a_name_only_if_it_was_given_one() {
    let began = now();
    let outcome = Program::new().run(|| {
        let _telemetry = init();
        tracing::info!("hello");
        tracing::info!(name: "model.loaded", "hello");
    });
    assert!(outcome.logs.iter().map(|log| &log.event_name).eq(["", "model.loaded"]));
    assert!(outcome.logs.iter().all(|log| (began..now()).contains(&log.time_unix_nano)));
}

#[test]
fn an_events_unsigned_fields_are_integers_and_every_signal_names_its_schema() {
    let outcome = Program::new().run(|| {
        let _telemetry = init();
        info_span!("work").in_scope(|| {
            tracing::info!(tokens = 300usize, huge = u64::MAX, id = "12", "unsigned");
            tracing::info!(tokens = "300", "text");
        });
    });
    let [unsigned, text] = &outcome.span("work").events[..] else { panic!("not two events") };
    assert_eq!((unsigned.int("tokens"), outcome.logs[0].int("tokens")), (300, 300));
    assert_eq!(
        [unsigned.text("huge"), unsigned.text("id"), text.text("tokens")],
        ["18446744073709551615", "12", "300"]
    );
    assert!(outcome.schema_urls.len() >= 3);
    assert!(
        outcome
            .schema_urls
            .iter()
            .all(|url| url.starts_with("https://opentelemetry.io/schemas/1."))
    );
}

/// Puts numbers that are not finite wherever a span can have them, beside some that are.
fn diverge() {
    let gpu = Gpu::new();
    let span = info_span!("work", gpu.stream = gpu.id(), loss = f64::NAN, rate = 0.5, late = Empty);
    span.set_attribute("norms", Value::Array(Array::F64(vec![1.5, f64::INFINITY])));
    span.set_attribute("means", Value::Array(Array::F64(vec![1.5])));
    let (trace, other) = (TraceId::from(1), SpanId::from(1));
    let other = SpanContext::new(trace, other, TraceFlags::SAMPLED, true, Default::default());
    span.add_link_with_attributes(other, vec![KeyValue::new("weight", f64::NAN)]);
    span.in_scope(|| tracing::info!(gain = f32::INFINITY, rate = 0.5, "diverged"));
    span.record("late", f64::NEG_INFINITY);
    drop(info_span!("on the host", loss = f64::NAN));
}

#[test]
fn numbers_that_are_not_finite_arrive_as_text_and_the_rest_as_numbers() {
    for protocol in WITH_JSON {
        let outcome = Program::new().protocol(protocol).run(|| {
            let _telemetry = init();
            diverge();
        });
        let (span, log) = (outcome.span("work"), &outcome.logs[0]);
        assert_eq!([span.text("loss"), span.text("late")], ["NaN", "-inf"]);
        assert_eq!(outcome.span("on the host").text("loss"), "NaN");
        assert_eq!(span.texts("norms"), ["1.5", "inf"]);
        assert_eq!(span.links[0].text("weight"), "NaN");
        assert_eq!([span.events[0].text("gain"), log.text("gain")], ["inf"; 2]);
        assert_eq!(
            [span.double("rate"), span.events[0].double("rate"), log.double("rate")],
            [0.5; 3]
        );
        let means = format!("{:?}", span.get("means"));
        assert!(means.contains("DoubleValue(1.5)"), "{means}");
    }
}

/// Checks what an exporter of the application's got of `diverge`.
fn assert_spelt_out(kept: &Kept) {
    let spans = kept.0.lock().unwrap();
    let named = |name| spans.iter().find(|span| span.name == name).unwrap();
    let span = named("work");
    let norms = Value::Array(Array::String(vec!["1.5".into(), "inf".into()]));
    for (attributes, expected) in [
        (&span.attributes, KeyValue::new("loss", "NaN")),
        (&span.attributes, KeyValue::new("late", "-inf")),
        (&span.attributes, KeyValue::new("rate", 0.5)),
        (&span.attributes, KeyValue::new("norms", norms)),
        (&span.events[0].attributes, KeyValue::new("gain", "inf")),
        (&span.links[0].attributes, KeyValue::new("weight", "NaN")),
        (&named("on the host").attributes, KeyValue::new("loss", "NaN")),
    ] {
        assert!(attributes.contains(&expected), "{expected:?} is not in {attributes:?}");
    }
}

#[test]
fn the_applications_exporter_gets_numbers_that_are_not_finite_as_text() {
    Program::new().without_export().run(|| {
        let kept = Kept::default();
        let telemetry = tracing_gpu::builder().span_exporter(kept.clone()).init().unwrap();
        diverge();
        drop(telemetry);
        assert_spelt_out(&kept);
    });
}

/// The points of one series in each collection that has it, with whether they are deltas.
fn series<'a>(
    outcome: &'a Outcome,
    name: &str,
    labels: &[(&str, &str)],
) -> Vec<(bool, &'a NumberDataPoint)> {
    let mut found = Vec::new();
    for metric in outcome.collections.iter().flatten().filter(|metric| metric.name == name) {
        let Some(Data::Sum(sum)) = &metric.data else { panic!("{name} is no sum") };
        let is_delta = sum.aggregation_temporality() == AggregationTemporality::Delta;
        found.extend(sum.data_points.iter().filter(|p| p.has_all(labels)).map(|p| (is_delta, p)));
    }
    found
}

#[test]
#[ignore = "waits in real time; .ci/run runs it"]
fn a_counter_never_claims_for_an_interval_what_happened_outside_it() {
    const UNCORRECTED: &str = "cuda0/hw.errors/uncorrected";
    let run = |temporality: &str| {
        let began = now();
        let program =
            Program::new().sim("uncorrected.0=40").env("OTEL_METRIC_EXPORT_INTERVAL", "600000");
        let outcome = program
            .env("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", temporality)
            .run(|| {
                let (telemetry, _gpu) = (init(), Gpu::new());
                // There are 40 errors from before, then a gap in which come 2 more, and then a reset.
                for count in [Some(40), None, Some(42), Some(1)] {
                    sim::set("nvmlDeviceGetTotalEccErrors", if count.is_some() { 0 } else { 999 });
                    sim::set("uncorrected.0", count.unwrap_or(41));
                    await_gauge(&telemetry, UNCORRECTED, count.map(|count| count as f64));
                    assert!(telemetry.flush(AMPLE));
                }
            });
        let is_delta = temporality == "delta";
        let errors = series(&outcome, "hw.errors", &[("error.type", "uncorrected")]);
        assert!(errors.iter().all(|point| point.0 == is_delta));
        let values = Vec::from_iter(outcome.history("hw.errors", &[("error.type", "uncorrected")]));
        assert_eq!(
            values[..4],
            [Some(40.0), None, Some(if is_delta { 2.0 } else { 42.0 }), Some(1.0)]
        );
        let [first, after_gap, after_reset] = [0, 1, 2].map(|at| errors[at].1);
        let uptime: f64 = std::fs::read_to_string("/proc/uptime")
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        assert_near((now() - first.start_time_unix_nano) as f64 / 1e9, uptime, 5.0);
        let unbroken = if is_delta { first.time_unix_nano } else { first.start_time_unix_nano };
        assert_eq!(after_gap.start_time_unix_nano, unbroken);
        assert_eq!(after_reset.start_time_unix_nano, after_gap.time_unix_nano);

        let start = |name, labels| series(&outcome, name, labels)[0].1.start_time_unix_nano;
        assert_eq!(start("hw.energy", &[]), first.start_time_unix_nano);
        assert!(start("hw.errors", &[("error.type", "xid")]) > began);
        let (process, ours) =
            (start("process.cpu.time", &[]), start("tracing_gpu.spans_lost", &[]));
        assert!(process < ours && process > began - 2_000_000_000);
    };
    side_by_side(&["cumulative", "delta"], run);
}

/// Collects once before a tenant's burst, once after it, and once more at the end.
fn burst_between_collections() {
    let (telemetry, gpu) = (tracing_gpu::builder().label("tenant").init().unwrap(), Gpu::new());
    let meter = global::meter("app");
    let since_boot = meter.u64_observable_counter("packets");
    let _packets = since_boot.with_callback(|counter| counter.observe(900, &[])).build();
    let orders = meter.u64_counter("orders").build();
    println!("first collection after {}", now());
    assert!(telemetry.flush(AMPLE));
    println!("burst after {}", now());
    gpu.hold();
    info_span!("request", tenant = "acme").in_scope(|| gpu.timed("work", ms(20)));
    sim::release();
    orders.add(7, &[]);
    assert!(telemetry.flush(AMPLE));
    drop(telemetry);
}

fn collecting_on_demand() -> Program {
    Program::new().sim("uncorrected.0=40").env("OTEL_METRIC_EXPORT_INTERVAL", "600000")
}

#[test]
fn a_new_series_begins_with_a_zero_at_the_last_collection_that_lacked_it() {
    for protocol in WITH_JSON {
        let outcome = collecting_on_demand().protocol(protocol).run(burst_between_collections);
        let before = outcome.printed("first collection after ")..outcome.printed("burst after ");
        let values = |name| Vec::from_iter(outcome.history(name, &[]).into_iter().flatten());
        assert_eq!(values("orders"), [0.0, 7.0, 7.0]);
        let [zero, first, last] = values("gpu.time")[..] else { panic!("not three points") };
        assert_eq!((zero, last), (0.0, first));
        assert_true_duration(first, ms(20));
        for name in ["orders", "gpu.time", "gpu.stream.busy"] {
            let points = series(&outcome, name, &[]);
            let start = points[0].1.time_unix_nano;
            assert!(before.contains(&start), "{name} starts at {start}, not in {before:?}");
            let starts = Vec::from_iter(points.iter().map(|(_, point)| point.start_time_unix_nano));
            assert_eq!(starts, [start; 3], "{name}");
        }
        // These counted before the program began, so a zero would put all that into one interval.
        assert_eq!(values("packets"), [900.0; 3]);
        let errors = outcome.history("hw.errors", &[("error.type", "uncorrected")]);
        assert_eq!(errors.into_iter().flatten().next(), Some(40.0));
    }
}

#[test]
fn a_new_series_of_either_kind_of_histogram_begins_with_a_zero() {
    for kind in ["explicit_bucket_histogram", "base2_exponential_bucket_histogram"] {
        let outcome = collecting_on_demand()
            .env("OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION", kind)
            .run(burst_between_collections);
        let delays = outcome.collections.iter().flatten().filter(|m| m.name == "timer.queue_delay");
        // Each has its count, the count of its buckets, its start and its time.
        let points = Vec::from_iter(delays.map(|metric| match metric.data.as_ref().unwrap() {
            Data::Histogram(all) => {
                let point = &all.data_points[0];
                assert_eq!(point.bucket_counts.len(), point.explicit_bounds.len() + 1);
                let in_buckets = point.bucket_counts.iter().sum::<u64>();
                (point.count, in_buckets, point.start_time_unix_nano, point.time_unix_nano)
            }
            Data::ExponentialHistogram(all) => {
                let point = &all.data_points[0];
                let positive = point.positive.iter().flat_map(|side| &side.bucket_counts);
                let in_buckets = point.zero_count + positive.sum::<u64>();
                (point.count, in_buckets, point.start_time_unix_nano, point.time_unix_nano)
            }
            other => panic!("{other:?}"),
        }));
        let start = points[0].3;
        let counts = Vec::from_iter(points.iter().map(|point| (point.0, point.1, point.2)));
        assert_eq!(counts, [(0, 0, start), (1, 1, start), (1, 1, start)]);
    }
}

#[test]
fn deltas_get_no_zero_and_add_up_to_the_burst() {
    let outcome = collecting_on_demand()
        .env("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta")
        .run(burst_between_collections);
    assert_eq!(outcome.history("orders", &[]), [None, Some(7.0), None]);
    let [None, Some(first), Some(last)] = outcome.history("gpu.time", &[])[..] else {
        panic!("{:?}", outcome.history("gpu.time", &[]))
    };
    assert_true_duration(first, ms(20));
    assert_eq!(last, 0.0);
    let start = series(&outcome, "gpu.time", &[])[0].1.start_time_unix_nano;
    assert!(start > outcome.printed("first collection after "));
}
