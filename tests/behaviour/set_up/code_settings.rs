//! Settings that are given to the builder, the console's forms, and records of the `log` crate.

use opentelemetry_sdk::trace::Sampler;
use serde_json::{Value, json};
use tracing::debug_span;
use tracing_gpu::{Builder, Console, builder};

use crate::support::*;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn the_builder_wins_over_every_variable() {
    for protocol in WITH_JSON {
        let program = (Program::new().without_export().env("URL", " http://{address}/v1/traces\n"))
            .env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "not a URL")
            .env(
                "OTEL_EXPORTER_OTLP_LOGS_PROTOCOL",
                if protocol == "grpc" { "http/json" } else { "grpc" },
            )
            .env("OTEL_EXPORTER_OTLP_HEADERS", "authorization=old,team=a")
            .env("OTEL_SERVICE_NAME", "old")
            .env("OTEL_RESOURCE_ATTRIBUTES", "zone=old,rack=7")
            .env("OTEL_TRACES_SAMPLER", "always_off")
            .env("TRACING_GPU_FILTER", "off");
        let outcome = program.run_case(protocol, |protocol| {
            let builder = builder().endpoint(&std::env::var("URL").unwrap()).protocol(protocol);
            let builder = builder.header("Authorization", "Bearer a%20b,c\n").service_name("llm");
            let builder = builder.resource_attribute("zone", "é,=").sampler(Sampler::AlwaysOn);
            let _telemetry = builder.filter("warn, behaviour = debug").init().unwrap();
            debug_span!("work").in_scope(|| tracing::debug!("hello"));
        });
        assert_eq!((outcome.spans.len(), outcome.logs.len(), outcome.warnings().len()), (1, 1, 0));
        assert!(!outcome.collections.is_empty());
        let kind = protocol.trim_start_matches("http/");
        for (_, headers) in &outcome.requests {
            assert!(headers.get_all("authorization").iter().eq(["Bearer a%20b,c"]));
            assert!(
                headers["team"] == "a" && headers["content-type"].to_str().unwrap().ends_with(kind)
            );
        }
        let expected = [("service.name", "llm"), ("zone", "é,="), ("rack", "7")];
        assert!(outcome.resources.iter().all(|resource| resource.has_all(&expected)));
    }
}

#[test]
fn an_empty_flag_leaves_the_setting_to_its_variable() {
    let outcome = Program::new().env("OTEL_SERVICE_NAME", "kept").run(|| {
        let _telemetry =
            builder().endpoint("").protocol(" ").service_name("").filter("").init().unwrap();
        drop(info_span!("work"));
    });
    assert!(outcome.spans.len() == 1 && outcome.resources[0].has_all(&[("service.name", "kept")]));
}

#[test]
fn an_option_that_cannot_be_used_is_named_and_no_secret_is_shown() {
    Program::new().run(|| {
        let ids = || builder().trace_ids(|_| None);
        let layer = |builder: Builder| builder.build_layer().unwrap_err();
        for (error, name) in [
            (layer(builder().endpoint("http://user:secret@localhost")), "endpoint"),
            (layer(builder().endpoint("localhost:4317")), "endpoint"),
            (layer(builder().protocol("thrift")), "protocol"),
            (layer(builder().header("authorization: secret", "")), "header"),
            (layer(builder().header("token", "secret\nsecret")), "header"),
            (layer(builder().resource_attribute(" ", "a")), "resource_attribute"),
            (layer(builder().filter("[span]=debug")), "filter"),
            (layer(builder().label("tenant,model")), "label"),
            (layer(builder().label("timer.name")), "label"),
            (layer(builder().sample_named("decode", 20.0)), "sample_named"),
            (layer(builder().sample_named("decode", f64::NAN)), "sample_named"),
            (layer(builder().console(Console::Json)), "console"),
            (layer(builder().layer(tracing_subscriber::fmt::layer())), "layer"),
            (layer(ids().sampler(Sampler::AlwaysOn)), "sampler"),
            (ids().init().unwrap_err(), "trace_ids"),
            (builder().endpoint("http://localhost").build_parts().unwrap_err(), "endpoint"),
        ] {
            let text = error.to_string();
            assert!(
                text.starts_with(&format!("Builder::{name}=")) && !text.contains("secret"),
                "{text}"
            );
        }
    });
}

#[test]
fn an_endpoint_that_is_refused_is_shown_without_its_secrets() {
    for (endpoint, shown) in [
        ("ftp://host:1?user=me@corp.example&key=SECRET", "ftp://host:1?…"),
        ("ftp://host/SECRET/v1/traces#SECRET", "ftp://host/…/v1/traces#…"),
        ("ftp://host/SECRET@SECRET", "ftp://…"),
        ("host?next=http://SECRET", "host?…"),
        ("host:4318/SECRET", "host:4318/…"),
        ("http://host key=SECRET", "http://host…"),
        ("http://host:1&key=SECRET", "http://host:1…"),
        ("http://SECRET@host?to=a@SECRET", "http://…"),
        ("http://me:SECRET@SECRET@host", "http://…@host"),
        ("http://me:SECRET/SECRET@host", "http://…"),
        ("http://me:SECRET?a=SECRET@host", "http://…"),
        ("http://me:SECRET#SECRET@host", "http://…"),
    ] {
        let outcome = Program::new().run_case(endpoint, |endpoint| {
            println!("{:?}", builder().endpoint(endpoint).init().unwrap_err());
        });
        let expected = format!("Builder::endpoint={shown:?}: ");
        assert!(outcome.stdout.contains(&expected), "{endpoint}: {}", outcome.stdout);
        assert!(!outcome.stdout.contains("SECRET"), "{endpoint}: {}", outcome.stdout);
    }
}

#[test]
fn the_console_can_be_left_to_a_layer_of_the_applications() {
    let outcome = Program::new().run(|| {
        let own = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).without_time();
        let _telemetry = builder().console(Console::Off).layer(own).init().unwrap();
        tracing::info!("hello");
    });
    assert_eq!((outcome.stderr.matches("hello").count(), outcome.logs.len()), (1, 1));
}

#[test]
fn json_lines_keep_any_text_and_have_the_ids_that_were_exported() {
    let text = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        String::from_iter(
            (0..40).map(|_| if random.bool() { random.char(..) } else { random.char(..'0') }),
        )
    };
    for rust_log in ["info", "debug", "info,other=debug"] {
        let outcome =
            Program::new().env("RUST_LOG", format!("{rust_log},hyper_util=off")).run(|| {
                let _telemetry = builder().console(Console::Json).init().unwrap();
                let other = info_span!("other");
                let _request = info_span!("request", name = text(0), n = 7).entered();
                (1..20)
                    .for_each(|seed| tracing::info!(loss = f64::NAN, ok = true, "{}", text(seed)));
                tracing::info!(parent: &other, "elsewhere");
                tracing::info!(parent: None, "nowhere");
                log::warn!(target: "dependency", "logged");
            });
        let lines =
            outcome.stderr.split_terminator('\n').map(|line| serde_json::from_str(line).unwrap());
        let lines: Vec<Value> = lines.filter(|line: &Value| line["level"] != "DEBUG").collect();
        let [inside @ .., elsewhere, nowhere, logged] = &lines[..] else { panic!() };
        let ids = |name| {
            json!([&outcome.span(name).trace_id, &outcome.span(name).span_id].map(|id| hex(id)))
        };
        let ids_of = |line: &Value| json!([line["trace_id"], line["span_id"]]);
        assert_eq!(inside.len(), 19);
        for (line, seed) in inside.iter().zip(1..) {
            assert_eq!(line["fields"], json!({"message": text(seed), "loss": "NaN", "ok": true}));
            assert_eq!(
                line["spans"],
                json!([{"name": "request", "fields": {"name": text(0), "n": 7}}])
            );
            assert_eq!(ids_of(line), ids("request"));
        }
        assert_eq!((ids_of(elsewhere), ids_of(nowhere)), (ids("other"), json!([null, null])));
        assert_eq!(
            (&logged["target"], &logged["fields"]),
            (&json!("dependency"), &json!({"message": "logged"}))
        );
    }
}

#[test]
fn an_event_that_names_its_parent_is_exported_with_that_spans_ids() {
    let outcome = Program::new().run(|| {
        let (_telemetry, named) = (init(), info_span!("named"));
        tracing::info!(parent: &named, "outside any span");
        let _other = info_span!("other").entered();
        tracing::info!(parent: &named, "inside another");
        tracing::info!(parent: None, "in none");
        tracing::info!("in the current one");
    });
    let [named, other] = ["named", "other"].map(|name| outcome.span(name));
    let expected = [Some(named), Some(named), None, Some(other)];
    let expected = expected
        .map(|span| span.map(|s| (s.trace_id.clone(), s.span_id.clone())).unwrap_or_default());
    assert_eq!(
        Vec::from_iter(outcome.logs.iter().map(|log| (log.trace_id.clone(), log.span_id.clone()))),
        expected
    );
}

#[test]
fn a_record_of_the_log_crate_is_shown_and_exported_under_its_own_target() {
    let program = Program::new().env("RUST_LOG", "info,noisy=off,shown=debug");
    let outcome = program.env("TRACING_GPU_FILTER", "info,noisy=off").run(|| {
        let _telemetry = init();
        let _request = info_span!("request").entered();
        log::error!(target: "dependency", "out of {}", "memory");
        log::error!(target: "noisy", "unwanted");
        log::debug!(target: "shown", "only on the console");
        assert_eq!(log::max_level(), log::LevelFilter::Debug);
    });
    let lines = Vec::from_iter(outcome.stderr.lines());
    let [error, debug] = lines[..] else { panic!("{lines:?}") };
    assert!(
        error.contains(&format!("ERROR request: dependency: {}:", file!()))
            && error.ends_with(": out of memory")
    );
    assert!(debug.ends_with("only on the console"));
    let [record] = &outcome.logs[..] else { panic!("{:?}", outcome.logs) };
    assert_eq!(
        (&*record.severity_text, record.severity_number, record.text("code.file.path")),
        ("ERROR", 17, file!())
    );
    assert!(
        format!("{:?}", record.body).contains("\"out of memory\"") && !record.has("log.target")
    );
    assert_eq!(record.span_id, outcome.span("request").span_id);
}

#[test]
fn the_applications_own_logger_keeps_its_records() {
    struct Own;
    impl log::Log for Own {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            println!("own logger: {}", record.args());
        }
        fn flush(&self) {}
    }
    for case in ["before", "after"] {
        let outcome = Program::new().run_case(case, |case| {
            let set = || {
                log::set_logger(&Own).map(|()| log::set_max_level(log::LevelFilter::Warn)).unwrap()
            };
            (case == "before").then(set);
            let _telemetry = builder().log_records(case == "before").init().unwrap();
            (case == "after").then(set);
            log::error!("hello");
            assert_eq!(log::max_level(), log::LevelFilter::Warn);
        });
        assert!(outcome.stdout.contains("own logger: hello") && outcome.logs.is_empty());
    }
}

#[test]
fn a_name_that_is_recorded_after_the_span_was_entered_is_on_the_span_and_its_metric() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) = (init(), Gpu::new());
        for (name, stream) in [("GET /a", None), ("GET /b", Some(gpu.id()))] {
            let span =
                info_span!("request", otel.name = tracing::field::Empty, gpu.stream = stream);
            span.entered().record("otel.name", name);
        }
    });
    assert!(outcome.named("GET /a").len() == 1 && outcome.histogram("GET /a", "host").is_some());
    assert!(
        outcome.device_child(outcome.span("GET /b")).has("hw.id")
            && outcome.named("request").is_empty()
    );
    assert!(outcome.value("gpu.time", &[("timer.name", "GET /b")]).is_some());
}
