//! What goes over the wire.

use std::sync::atomic::{AtomicUsize, Ordering};

use rustls::crypto::{CryptoProvider, GetRandomFailed, SecureRandom};

use crate::support::*;

fn one_of_everything() {
    let (_telemetry, gpu) = (init(), Gpu::new());
    gpu.span("work").in_scope(|| tracing::info!(items = 3, "hello"));
}

fn assert_everything_arrived(outcome: &Outcome) {
    let span = outcome.span("work");
    assert!(span.has("gpu.duration") && outcome.histogram("work", "gpu").is_some());
    let [log] = &outcome.logs[..] else { panic!("{:?}", outcome.logs) };
    assert_eq!((&log.trace_id, &log.span_id, log.int("items")), (&span.trace_id, &span.span_id, 3));
}

#[test]
fn traces_metrics_and_logs_arrive_with_one_resource() {
    for protocol in PROTOCOLS {
        let program = Program::new().protocol(protocol).env("OTEL_SERVICE_NAME", "trainer");
        let outcome = program.env("OTEL_RESOURCE_ATTRIBUTES", "team=vision").run(one_of_everything);
        assert_everything_arrived(&outcome);
        assert!(outcome.stderr.contains("hello"));
        let first = &outcome.resources[0];
        assert!(first.has("host.name") && first.int("process.pid") > 0);
        let instance = ("service.instance.id", first.text("service.instance.id"));
        let expected = [("service.name", "trainer"), ("team", "vision"), instance];
        assert!(outcome.resources.iter().all(|resource| resource.has_all(&expected)));
    }
}

#[test]
fn an_event_has_its_file_line_and_span_on_the_console_and_as_a_log() {
    let line = line!() + 3;
    let outcome = Program::new().run(|| {
        let _telemetry = init();
        info_span!("work").in_scope(|| tracing::info!("hello"));
    });
    let log = &outcome.logs[0];
    assert_eq!((log.text("code.file.path"), log.int("code.line.number")), (file!(), line.into()));
    let expected = format!("work: behaviour::export::wire: {}:{line}: hello", file!());
    assert!(outcome.stderr.contains(&expected), "{}", outcome.stderr);
}

#[test]
fn tls_gzip_and_headers_work_on_both_protocols() {
    let authority = TestAuthority::new();
    for (protocol, encoding) in PROTOCOLS.into_iter().zip(["content-encoding", "grpc-encoding"]) {
        let outcome = (Program::new().receiver(Receiver::secure(&authority)).protocol(protocol))
            .env("OTEL_EXPORTER_OTLP_CERTIFICATE", &authority.pem_file)
            .env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
            .env("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20abc=,team=x")
            .run(one_of_everything);
        assert_everything_arrived(&outcome);
        for (_, headers) in &outcome.requests {
            assert_eq!([&headers[encoding], &headers["authorization"]], ["gzip", "Bearer abc="]);
        }
    }
}

#[test]
fn https_installs_no_provider_and_uses_one_that_the_application_installs() {
    #[derive(Debug)]
    struct Counting(AtomicUsize);
    impl SecureRandom for Counting {
        fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
            self.0.fetch_add(1, Ordering::Relaxed);
            rustls_graviola::default_provider().secure_random.fill(bytes)
        }
    }
    static RANDOM: Counting = Counting(AtomicUsize::new(0));

    let authority = TestAuthority::new();
    for (protocol, when) in
        [("http/protobuf", "before"), ("http/protobuf", "after"), ("grpc", "after")]
    {
        let program = Program::new().receiver(Receiver::secure(&authority)).protocol(protocol);
        let program = program.env("OTEL_EXPORTER_OTLP_CERTIFICATE", &authority.pem_file);
        let outcome = program.run_case(when, |when| {
            let install = || {
                let own = rustls_graviola::default_provider();
                CryptoProvider { secure_random: &RANDOM, ..own }.install_default().unwrap()
            };
            (when == "before").then(install);
            let telemetry = init();
            let export = || {
                drop(info_span!("work").entered());
                assert!(telemetry.flush(AMPLE));
            };
            export();
            (when == "after").then(install);
            export();
            assert_ne!(RANDOM.0.load(Ordering::Relaxed), 0);
        });
        assert_eq!(outcome.named("work").len(), 2);
    }
}

#[test]
fn nothing_is_sent_to_a_receiver_that_is_not_trusted() {
    let (theirs, ours) = (TestAuthority::new(), TestAuthority::new());
    for protocol in PROTOCOLS {
        let program = Program::new().receiver(Receiver::secure(&theirs)).protocol(protocol);
        let outcome = program.env("OTEL_EXPORTER_OTLP_CERTIFICATE", &ours.pem_file).run(|| {
            let telemetry = init();
            drop(info_span!("secret").entered());
            assert_eq!(telemetry.shutdown(ms(3000)).spans_lost, 1);
        });
        assert!(outcome.requests.is_empty());
        assert!(outcome.warnings().iter().any(|warning| warning.contains("certificate")));
    }
}

#[test]
fn quieting_the_console_leaves_traces_and_histograms_on() {
    let outcome = Program::new().env("RUST_LOG", "warn").run(one_of_everything);
    assert_everything_arrived(&outcome);
    assert_eq!(outcome.stderr, "");
}

#[test]
fn unsigned_fields_arrive_as_integers() {
    let outcome = Program::new().run(|| {
        let telemetry = init();
        let _step = telemetry.step(7);
        drop(info_span!("copy", bytes = 80u64 << 30, huge = u64::MAX, text = "12").entered());
    });
    let span = outcome.span("copy");
    assert_eq!((span.int("bytes"), span.int("step.number")), (80 << 30, 7));
    assert_eq!((span.text("huge"), span.text("text")), ("18446744073709551615", "12"));
    assert_eq!(outcome.span("step").int("step.number"), 7);
    let total = outcome.points("gpu.memory.total")[0].value;
    use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
    assert_eq!(total, Some(Value::AsInt(80 << 30)));
}

#[test]
fn a_busy_receiver_is_tried_again_and_a_refusal_is_counted() {
    let policy = |signal: &str, earlier| match (signal, earlier) {
        ("traces", 0) => Answer::Busy,
        ("traces", 2) => Answer::Refuse,
        _ => Answer::Accept,
    };
    for protocol in PROTOCOLS {
        let outcome =
            Program::new().receiver(Receiver::answering(policy)).protocol(protocol).run(|| {
                let telemetry = init();
                for (name, arrives) in [("retried", true), ("refused", false), ("last", true)] {
                    drop(info_span!("span", otel.name = name).entered());
                    assert_eq!(telemetry.flush(AMPLE), arrives, "{name}");
                }
                assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 1);
            });
        assert!(outcome.spans.iter().map(|span| &span.name).eq(["retried", "last"]));
        assert_eq!(
            outcome.value("tracing_gpu.spans_lost", &[("error.type", "rejected")]),
            Some(1.0)
        );
    }
}

#[test]
fn a_backend_for_traces_only_gets_them_all_and_causes_one_warning() {
    let policy =
        |signal: &str, _| if signal == "metrics" { Answer::Refuse } else { Answer::Accept };
    for protocol in PROTOCOLS {
        let program = Program::new().receiver(Receiver::answering(policy)).protocol(protocol);
        let outcome = program.env("OTEL_METRIC_EXPORT_INTERVAL", "20").run(|| {
            let telemetry = init();
            (0..10).for_each(|_| info_span!("work").in_scope(|| sleep(ms(20))));
            assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
        });
        assert_eq!(outcome.named("work").len(), 10);
        outcome.assert_one_warning("OTEL_METRICS_EXPORTER=none");
    }
}

#[test]
fn a_receiver_that_wants_a_client_certificate_gets_one() {
    let authority = TestAuthority::new();
    for (protocol, is_given) in [("grpc", true), ("http/protobuf", true), ("http/protobuf", false)]
    {
        let program = Program::new().receiver(Receiver::mutual(&authority)).protocol(protocol);
        let client = if is_given { authority.client_file.to_str().unwrap() } else { "" };
        let outcome = (program.env("OTEL_EXPORTER_OTLP_CERTIFICATE", &authority.pem_file))
            .env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", client)
            .env("OTEL_EXPORTER_OTLP_CLIENT_KEY", client)
            .run(one_of_everything);
        assert_eq!(outcome.named("work").len(), usize::from(is_given));
    }
}

#[test]
fn the_console_shows_each_spans_latest_fields_as_text_at_any_level() {
    for (level, scope) in [
        ("", r#"work{n=7 phase="a\"\n" late=[1]}: "#),
        ("debug", r#"late=[1]}:quiet{x=0.5}: "#),
        ("[work]", "late=[1]}:"),
    ] {
        let outcome = Program::new().env("RUST_LOG", level).run(|| {
            let _telemetry = init();
            let work =
                info_span!("work", n = 1, phase = "a\"\n", late = tracing::field::Empty).entered();
            work.record("n", 7).record("late", tracing::field::debug([1]));
            tracing::debug_span!("quiet", x = 0.5).in_scope(|| tracing::info!("hello"));
        });
        assert!(outcome.stderr.contains(scope), "{level}");
    }
}
