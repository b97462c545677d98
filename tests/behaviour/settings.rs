//! Environment variables and builder options.

use crate::support::*;

#[test]
fn a_bad_value_fails_at_init_with_its_name_and_a_remedy_and_without_secrets() {
    let cases = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:1", "start it with http://"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:port", "write a URL"),
        (
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            "http://me:hunter2@127.0.0.1:1",
            "OTEL_EXPORTER_OTLP_HEADERS",
        ),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Bearer hunter2", "name=value"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "http/protobuf"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "brotli", "gzip"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "5s", "milliseconds"),
        ("OTEL_TRACES_SAMPLER", "sometimes", "traceidratio"),
        ("OTEL_TRACES_EXPORTER", "zipkin", "otlp"),
        ("TRACING_GPU_FILTER", "app=loud", "target=level"),
        ("RUST_LOG", "app=loud", "my_crate=debug"),
    ];
    for (name, value, remedy) in cases {
        let outcome = Program::new()
            .env(name, value)
            .run(|| println!("{}", tracing_gpu::init().unwrap_err()));
        let message = &outcome.stdout;
        assert!(message.contains(name) && message.contains(remedy));
        assert!(if value.contains("hunter2") {
            !message.contains("hunter2")
        } else {
            message.contains(value)
        });
    }
}

#[test]
fn options_that_could_time_nothing_are_refused() {
    let error = |builder: tracing_gpu::Builder| builder.build_parts().unwrap_err().to_string();
    assert!(error(tracing_gpu::builder().max_pending(0)).contains("max_pending"));
    assert!(error(tracing_gpu::builder().pending_timeout(ms(0))).contains("pending_timeout"));
}

#[test]
fn each_signal_goes_where_it_is_told_or_nowhere() {
    let unset = || Program::new().unset("OTEL_EXPORTER_OTLP_ENDPOINT");
    let cases = [
        (Program::new().env("OTEL_SDK_DISABLED", "true"), vec![]),
        (Program::new().env("OTEL_METRICS_EXPORTER", "none"), vec!["/v1/logs", "/v1/traces"]),
        (
            unset().env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://{address}/v1/traces"),
            vec!["/v1/traces"],
        ),
        (
            unset()
                .env("OTEL_EXPORTER_OTLP_ENDPOINT", "{address}/")
                .env("OTEL_EXPORTER_OTLP_INSECURE", "true"),
            vec!["/v1/logs", "/v1/metrics", "/v1/traces"],
        ),
    ];
    for (program, expected) in cases {
        let outcome = program.run(|| {
            let telemetry = init();
            info_span!("work").in_scope(|| tracing::info!("hello"));
            let report = telemetry.shutdown(AMPLE);
            assert_eq!(
                (report.summary.timer("work").unwrap().host.unwrap().count, report.spans_lost),
                (1, 0)
            );
        });
        let paths: std::collections::BTreeSet<_> =
            outcome.requests.iter().map(|(path, _)| path).collect();
        assert_eq!(Vec::from_iter(paths), expected);
    }
}

#[test]
fn the_filter_chooses_the_timers() {
    let outcome =
        Program::new().env("TRACING_GPU_FILTER", "warn, model=debug, noisy=off").run(|| {
            let (telemetry, gpu) = (init(), Gpu::new());
            let _step = telemetry.step(1);
            let _forward = gpu.span("forward").entered();
            drop(tracing::debug_span!(target: "model::attention", "chosen").entered());
            drop(info_span!("too quiet").entered());
            drop(info_span!(target: "noisy", "off", gpu.stream = gpu.id()).entered());
        });
    let mut names: Vec<_> = outcome.spans.iter().map(|span| &span.name).collect();
    names.sort();
    assert_eq!(
        names,
        ["chosen", "chosen [gpu]", "forward", "forward [gpu]", "garbage_collection", "step"]
    );
}
