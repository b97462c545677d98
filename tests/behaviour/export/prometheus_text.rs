//! `prometheus_text`, under each set-up. The tests on the real Prometheus are in `programs/backends.rs`.

#![cfg(feature = "prometheus")]

use tracing_gpu::opentelemetry_sdk::metrics::SdkMeterProvider;
use tracing_gpu::{Telemetry, builder};
use tracing_subscriber::prelude::*;

use crate::support::*;

/// The value of the one series of this name that has all these labels.
#[track_caller]
fn value(text: &str, name: &str, labels: &[&str]) -> f64 {
    let is_wanted = |line: &&str| {
        line.starts_with(&format!("{name}{{")) && labels.iter().all(|label| line.contains(label))
    };
    let [line] = Vec::from_iter(text.lines().filter(is_wanted))[..] else {
        panic!("not one {name} with {labels:?} in {text}")
    };
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

fn start(case: &str) -> (Telemetry, Option<SdkMeterProvider>) {
    let builder = builder().label("tenant").rank(3, 1, 8).reclaim_at_shutdown(false);
    match case {
        "init" => (builder.init().unwrap(), None),
        "layer" => {
            let (telemetry, layer) = builder.build_layer().unwrap();
            tracing_subscriber::registry().with(layer).init();
            (telemetry, None)
        }
        _ => {
            let (telemetry, parts) = builder.build_parts().unwrap();
            tracing_subscriber::registry().with(parts.layer()).init();
            let theirs = (case == "parts with a provider").then(|| {
                let exporter = opentelemetry_otlp::MetricExporter::builder().with_http().build();
                SdkMeterProvider::builder().with_periodic_exporter(exporter.unwrap()).build()
            });
            theirs.iter().for_each(|provider| parts.register_metrics(provider));
            (telemetry, theirs)
        }
    }
}

fn serve_twice(case: &str) {
    let ((telemetry, theirs), gpu) = (start(case), Gpu::new());
    telemetry.on_reclaim("cache", || Some(4096));
    for times in [1.0, 2.0] {
        gpu.hold();
        info_span!("request", tenant = "acme").in_scope(|| gpu.timed("decode", ms(11)));
        sim::release();
        telemetry.add_items(5);
        telemetry.reclaim().unwrap();
        assert!(telemetry.flush(AMPLE));

        let text = telemetry.prometheus_text();
        let decode = [r#"timer_name="decode""#, r#"timer_clock="gpu""#, r#"dl_rank="3""#];
        let up_to =
            |bound| value(&text, "timer_duration_seconds_bucket", &[decode[0], decode[1], bound]);
        let bounds = [r#"le="0.01""#, r#"le="0.0125""#, r#"le="500""#, r#"le="+Inf""#];
        assert_eq!(bounds.map(up_to), [0.0, times, times, times]);
        assert_near(value(&text, "timer_duration_seconds_sum", &decode), times * 0.011, 1e-5);
        let bill = value(&text, "gpu_time_seconds_total", &[r#"tenant="acme""#]);
        assert_near(bill, times * 0.011, 1e-5);
        assert_eq!(value(&text, "step_items_total", &[]), times * 5.0);
        assert_eq!(value(&text, "reclaim_freed_bytes_total", &["cache"]), times * 4096.0);
    }
    let handle = telemetry.handle();
    drop(telemetry);
    assert_eq!(value(&handle.prometheus_text(), "step_items_total", &[]), 10.0);
    theirs.iter().for_each(|provider| provider.shutdown().unwrap());
}

#[test]
#[ignore = "needs the feature `prometheus`; .ci/run runs it"]
fn it_has_the_totals_with_no_endpoint() {
    for case in ["init", "layer", "parts"] {
        let outcome = Program::new().without_export().run_case(case, serve_twice);
        assert_eq!(outcome.requests.len(), 0);
    }
}

#[test]
#[ignore = "needs the feature `prometheus`; .ci/run runs it"]
fn it_and_otlp_each_get_everything_once() {
    for case in ["init", "layer", "parts with a provider"] {
        let outcome = Program::new().run_case(case, serve_twice);
        assert_eq!(outcome.histogram("decode", "gpu").unwrap().count, 2, "{case}");
        assert_eq!(outcome.value("step.items", &[]), Some(10.0), "{case}");
        assert_eq!(outcome.value("reclaim.freed", &[("reclaim.source", "cache")]), Some(8192.0));
    }
}

#[test]
#[ignore = "needs the feature `prometheus`; .ci/run runs it"]
fn deltas_and_exponential_histograms_over_otlp_do_not_change_it() {
    Program::new()
        .env("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta")
        .env(
            "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION",
            "base2_exponential_bucket_histogram",
        )
        .run_case("init", serve_twice);
}
