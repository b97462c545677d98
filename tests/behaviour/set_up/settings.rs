//! Environment variables and builder options.

use tracing_gpu::Console;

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
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "unix://", "name a socket"),
        ("TRACING_GPU_FILTER", "app=loud", "target=level"),
        ("TRACING_GPU_FILTER", "verbose", "is no level"),
        ("TRACING_GPU_FILTER", "debgu", "debgu=trace if it is a target"),
        ("TRACING_GPU_STALL_AFTER", "2M", "months"),
        ("TRACING_GPU_STALL_AFTER", "soon", "500ms"),
        ("TRACING_GPU_NVML", "auto", "on or off"),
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
fn a_clusters_setting_that_we_cannot_use_gets_one_warning_and_the_default() {
    let cases = [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/thrift", "http/protobuf"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "brotli", "gzip"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "5s", "milliseconds"),
        ("OTEL_EXPORTER_OTLP_INSECURE", "perhaps", "true"),
        ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "both", "delta"),
        ("OTEL_BSP_SCHEDULE_DELAY", "5s", "milliseconds"),
        ("OTEL_BLRP_MAX_QUEUE_SIZE", "0", "above 0"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "1m", "milliseconds"),
        ("OTEL_SDK_DISABLED", "no", "false"),
        ("OTEL_TRACES_SAMPLER", "xray", "traceidratio"),
        ("OTEL_METRICS_EXPORTER", "prometheus", "otlp"),
        ("OTEL_TRACES_EXPORTER", "otlp,console", "otlp"),
        ("OTEL_PROPAGATORS", "datadog", "tracecontext"),
        ("OTEL_RESOURCE_ATTRIBUTES", "team=a,hunter2", "item 2"),
        ("OTEL_ATTRIBUTE_COUNT_LIMIT", "-1", "whole number"),
        ("RUST_LOG", "app=loud", "my_crate=debug"),
        ("RUST_LOG", "app[request]=debug", "EnvFilter"),
        #[cfg(not(feature = "zstd"))]
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd", "`zstd` feature"),
    ];
    for (name, value, remedy) in cases {
        let outcome = Program::new().env(name, value).run(one_of_each);
        outcome.assert_one_warning(name);
        assert!(outcome.warnings()[0].contains(remedy) && !outcome.stderr.contains("hunter2"));
        assert!(value.contains("hunter2") || outcome.warnings()[0].contains(value));
        assert!(outcome.span("work").has("c") && outcome.histogram("work", "host").is_some());
        assert!(outcome.logs.len() >= 3 && !outcome.resources[0].has("team"));
    }
    let all = with(&cases.map(|(name, value, _)| (name, value)));
    assert!(all.env("OTEL_SDK_DISABLED", "true").run(one_of_each).requests.is_empty());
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

fn with(variables: &[(&str, &str)]) -> Program {
    variables.iter().fold(Program::new(), |program, (name, value)| program.env(name, value))
}

fn one_of_each() {
    let _telemetry = init();
    let span = info_span!("work", a = "ééééé", b = 2, c = 3);
    (0..3).for_each(|_| span.in_scope(|| tracing::info!(d = "ééééé", e = 5, "hello")));
}

#[test]
fn values_as_people_type_them_work_like_clean_ones() {
    for (protocol, endpoint) in
        [("HTTP/Protobuf", "HTTP://{address}/"), ("gRPC", "http://{address}//")]
    {
        for (before, after) in [("", ""), (" ", "\t"), ("\"", "\"\r"), ("' ", " '")] {
            let program = [
                ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
                ("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint),
                ("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", ""),
                ("OTEL_EXPORTER_OTLP_COMPRESSION", "GZIP"),
                ("OTEL_EXPORTER_OTLP_TIMEOUT", "0"),
                ("OTEL_EXPORTER_OTLP_HEADERS", "Team = a%2Cb , "),
                ("OTEL_EXPORTER_OTLP_METRICS_HEADERS", "team=metrics"),
                ("OTEL_RESOURCE_ATTRIBUTES", "run = caf%C3%A9%3D1 ,service.name=loses,"),
                ("OTEL_SERVICE_NAME", "my service"),
                ("OTEL_SDK_DISABLED", "False"),
                ("OTEL_TRACES_SAMPLER", "TraceIdRatio"),
                ("OTEL_TRACES_SAMPLER_ARG", "1.0"),
                ("OTEL_BSP_SCHEDULE_DELAY", "0"),
                ("OTEL_SPAN_EVENT_COUNT_LIMIT", "2"),
                ("TRACING_GPU_FILTER", "INFO , noisy = OFF"),
                ("RUST_LOG", "WARN"),
            ]
            .iter()
            .fold(Program::new(), |program, (name, value)| {
                program.env(name, format!("{before}{value}{after}"))
            });
            let outcome = program.run(one_of_each);
            assert_eq!(
                (outcome.span("work").events.len(), outcome.logs.len(), &*outcome.stderr),
                (2, 3, "")
            );
            assert!(
                outcome.resources[0].has_all(&[("run", "café=1"), ("service.name", "my service")])
            );
            for (path, headers) in &outcome.requests {
                assert_eq!(
                    headers["team"],
                    if path.contains("metrics") { "metrics" } else { "a,b" }
                );
            }
        }
    }
}

#[test]
fn a_stall_time_can_have_a_unit_or_be_off() {
    side_by_side(&["500ms", "0.5", "0.01 min", "2m", "1h 30m", "off"], |value| {
        let outcome = Program::new().env("TRACING_GPU_STALL_AFTER", value).run(|| {
            let (_telemetry, gpu) = (init(), Gpu::new());
            gpu.hold();
            gpu.timed("work", ms(1));
            sleep(ms(3000));
            sim::release();
        });
        let is_short = ["500ms", "0.5", "0.01 min"].contains(&value);
        assert_eq!(outcome.stderr.contains("no progress"), is_short, "{value}");
    });
}

#[test]
fn no_none_and_warning_mean_what_they_say() {
    let run = |name, value| {
        with(&[(name, value), ("RANK", "0")]).run(|| {
            let (_telemetry, gpu) = (init(), Gpu::new());
            gpu.timed("on the GPU", ms(1));
            info_span!("on the host").in_scope(|| tracing::info!("an aside"));
            tracing::warn!("a worry");
        })
    };
    assert_eq!(run("TRACING_GPU_NVML", "no").temperature(&sim::uuid(0)), None);
    let no_spans = run("TRACING_GPU_SPAN_RANKS", "none");
    assert!(no_spans.spans.is_empty() && no_spans.histogram("on the GPU", "gpu").is_some());
    let filtered = run("TRACING_GPU_FILTER", "Warning");
    assert_eq!((filtered.named("on the host").len(), filtered.logs.len()), (0, 1));
    let console = run("RUST_LOG", "warning").stderr;
    assert!(console.contains("a worry") && !console.contains("an aside"));
}

#[test]
fn an_endpoint_may_be_grpcs_port_or_the_whole_url_for_traces() {
    let on_4317 = || Program::new().receiver(Receiver::on_port_4317());
    for (program, content_type) in [
        (on_4317(), "application/grpc"),
        (on_4317().protocol("http/protobuf"), "application/x-protobuf"),
        (
            with(&[("OTEL_EXPORTER_OTLP_ENDPOINT", "http://{address}/v1/traces")]),
            "application/x-protobuf",
        ),
    ] {
        let outcome = program.run(one_of_each);
        assert_eq!((outcome.spans.len(), outcome.logs.len(), outcome.warnings().len()), (1, 3, 0));
        assert!(
            outcome.requests.iter().all(|(_, headers)| headers["content-type"] == content_type)
        );
    }
}

#[test]
fn an_events_text_cannot_drive_the_terminal_or_forge_a_line() {
    const TEXT: &str = "a\u{1b}[2J\u{9b}0m\u{202e}\r\n2026-01-01T00:00:00Z ERROR forged";
    for console in ["text", "json"] {
        let outcome = Program::new().run_case(console, |console| {
            let console = if console == "json" { Console::Json } else { Console::Text };
            let _telemetry = tracing_gpu::builder().console(console).init().unwrap();
            let error = std::io::Error::other(TEXT);
            let _span = info_span!("request", path = %TEXT).entered();
            tracing::info!(shown = %TEXT, plain = TEXT, error = &error as &dyn std::error::Error, "{TEXT}");
        });
        let special = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
        assert!(!outcome.stderr.contains(special), "{:?}", outcome.stderr);
        assert_eq!(outcome.stderr.lines().filter(|line| !line.starts_with(' ')).count(), 1);
        assert_eq!(outcome.logs[0].text("shown"), TEXT);
        if console == "json" {
            let line: serde_json::Value = serde_json::from_str(&outcome.stderr).unwrap();
            assert_eq!(line["fields"]["shown"], TEXT);
        }
    }
}

#[test]
fn an_ipv6_address_and_a_signals_own_url_with_a_slash_work() {
    for protocol in PROTOCOLS {
        let outcome =
            Program::new().protocol(protocol).receiver(Receiver::on_ipv6()).run(one_of_each);
        assert_eq!(outcome.spans.len(), 1);
    }
    let own = with(&[("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://{address}/v1/traces/")]);
    assert_eq!(own.run(one_of_each).spans.len(), 1);
}

#[test]
fn the_limits_apply_with_the_more_specific_one_first() {
    let general = [("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "3"), ("OTEL_ATTRIBUTE_COUNT_LIMIT", "1")];
    let outcome = with(&general).env("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "100").run(one_of_each);
    let (span, log) = (outcome.span("work"), &outcome.logs[0]);
    assert_eq!((span.text("a"), span.int("c"), span.events[0].attributes.len()), ("ééé", 3, 1));
    assert_eq!((log.text("d"), log.attributes.len(), log.dropped_attributes_count), ("ééé", 1, 3));

    let outcome =
        with(&general).env("OTEL_LOGRECORD_ATTRIBUTE_VALUE_LENGTH_LIMIT", "0").run(one_of_each);
    assert_eq!((outcome.span("work").attributes.len(), outcome.logs[0].text("d")), (1, ""));
}

#[test]
fn under_a_low_limit_a_spans_own_fields_come_before_where_it_was_made() {
    let outcome = with(&[("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "3")]).run(one_of_each);
    let keys = Vec::from_iter(outcome.span("work").attributes.iter().map(|pair| &*pair.key));
    assert_eq!(keys, ["a", "b", "c"]);
}

#[test]
fn the_propagators_are_those_that_are_listed() {
    use tracing_gpu::opentelemetry::{Context, global};
    for (listed, headers, warnings) in [
        ("", "traceparent", 0),
        ("B3, 'baggage', b3", "b3 x-b3-sampled x-b3-spanid x-b3-traceid", 0),
        ("b3multi,xray", "x-b3-sampled x-b3-spanid x-b3-traceid", 1),
        ("none", "", 0),
    ] {
        let outcome = with(&[("OTEL_PROPAGATORS", listed)]).run_case(headers, |expected| {
            let (_telemetry, _span) = (init(), info_span!("work").entered());
            let mut sent = std::collections::HashMap::new();
            global::get_text_map_propagator(|all| {
                all.inject_context(&Context::current(), &mut sent)
            });
            let names: std::collections::BTreeSet<_> =
                sent.keys().filter(|name| *name != "tracestate").collect();
            assert!(names.iter().copied().eq(expected.split_whitespace()), "{sent:?}");
        });
        assert_eq!(outcome.warnings().len(), warnings);
    }
}

#[test]
fn metrics_can_be_deltas_and_histograms_exponential() {
    use opentelemetry_proto::tonic::metrics::v1::{AggregationTemporality, metric::Data};
    let outcome = with(&[
        ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "Delta"),
        (
            "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION",
            "base2_exponential_bucket_histogram",
        ),
    ])
    .run(one_of_each);
    let Some(Data::ExponentialHistogram(times)) = &outcome.metric("timer.duration").unwrap().data
    else {
        panic!("not exponential")
    };
    assert_eq!(
        (times.aggregation_temporality(), times.data_points[0].count),
        (AggregationTemporality::Delta, 1)
    );
}

#[test]
fn a_misspelt_name_gets_a_warning_and_no_documented_one_does() {
    let misspelt = [
        ("TRACING_GPU_FLITER", "warn"),
        ("tracing_gpu_run_id", "hunter2"),
        ("TRACING_GPU_LOG_RANKS", "0"),
    ];
    let outcome = with(&misspelt).run(one_of_each);
    outcome.assert_one_warning(r#""TRACING_GPU_FLITER" (did you mean TRACING_GPU_FILTER?)"#);
    assert!(outcome.stderr.contains("TRACING_GPU_RUN_ID?") && !outcome.stderr.contains("hunter2"));

    let text = std::fs::read_to_string(repository().join("docs/reference.md")).unwrap();
    let names = text
        .split('`')
        .filter(|word| word.starts_with("TRACING_GPU_") && !word.contains(['{', '*', '=']));
    assert!(
        with(&names.map(|name| (name, "")).collect::<Vec<_>>())
            .run(one_of_each)
            .warnings()
            .is_empty()
    );
}

#[test]
fn secrets_are_in_no_log_span_or_debug_output() {
    for protocol in PROTOCOLS {
        let receiver = Receiver::answering(|_, earlier| {
            [Answer::Busy, Answer::AllBut(1), Answer::Accept][earlier.min(2)]
        });
        let program = with(&[
            ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer hunter2"),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://{address}?key=hunter2"),
            ("TRACING_GPU_FILTER", "debug"),
            ("RUST_LOG", "trace"),
        ]);
        let outcome = program.protocol(protocol).receiver(receiver).run(|| {
            let builder = tracing_gpu::builder();
            println!("{builder:?}");
            let telemetry = builder.init().unwrap();
            for _ in 0..2 {
                info_span!("work").in_scope(|| {
                    tracing::info!(
                        "{telemetry:?} {:?}",
                        tracing_gpu::opentelemetry::global::tracer_provider()
                    )
                });
                telemetry.flush(AMPLE);
            }
            println!("{:?}", telemetry.shutdown(AMPLE));
        });
        let everything =
            format!("{}{}{:?}{:?}", outcome.stdout, outcome.stderr, outcome.spans, outcome.logs);
        assert!(
            !everything.contains("hunter2")
                && !outcome.spans.is_empty()
                && !outcome.warnings().is_empty()
        );
    }
}
