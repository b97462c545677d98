//! Data as backends that check it want it: unique keys, true times and declared types.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{AggregationTemporality, NumberDataPoint};
use tracing::field::Empty;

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
