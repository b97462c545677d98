//! `train` against the real Collector, Jaeger and Prometheus, with the shipped configuration.

use std::collections::BTreeSet;
use std::net::TcpStream;

use crate::host_gauges::in_cgroup;
use crate::support::*;

fn check_jaeger(backends: &Backends, service: &str) {
    let query = [("service", service), ("tags", r#"{"reclaim.reason":"step"}"#)];
    let spans = eventually("the step's trace", || {
        let spans = backends.get("JAEGER_PORT", "/api/traces", &query)?["data"][0]["spans"]
            .as_array()?
            .clone();
        spans.iter().any(|span| span["operationName"] == "update [gpu]").then_some(spans)
    });
    let span = |name| spans.iter().find(|span| span["operationName"] == name).expect(name);
    let (step, forward, reclaim) = (span("step"), span("forward"), span("garbage_collection"));
    for (child, parent) in [(forward, step), (span("forward [gpu]"), forward), (reclaim, step)] {
        assert_eq!(child["references"][0]["spanID"], parent["spanID"]);
        assert_eq!(tag(child, "step.number"), 150);
    }
    let microseconds = tag(forward, "gpu.duration").as_f64().unwrap() * 1e6;
    assert!(microseconds > 600.0);
    assert_near(span("forward [gpu]")["duration"].as_f64().unwrap(), microseconds, 400.0);
    assert_eq!(tag(forward, "hw.id"), &*sim::uuid(0));
    assert!(tag(reclaim, "reclaim.gpu.freed").is_i64());
    assert_eq!(
        [step, reclaim].map(|span| tag(span, "step.tags")),
        [r#"["garbage_collection"]"#; 2]
    );
}

fn check_prometheus(backends: &Backends, service: &str) {
    let series =
        |name: &str, labels: &str| backends.series(&format!("{name}{{job={service:?},{labels}}}"));
    let card = format!("hw_id={:?}", sim::uuid(0));
    assert_eq!(
        series("hw_temperature_celsius", &format!(r#"{card},hw_sensor_location="gpu""#)),
        63.0
    );
    assert_eq!(series("gpu_memory_total_bytes", &card), (80u64 << 30) as f64);
    assert!(series("gpu_memory_pool_peak_allocated_bytes", &card) > 0.0);
    for clock in ["host", "gpu"] {
        let labels = format!(r#"timer_name="forward",timer_clock={clock:?}"#);
        let count = || series("timer_duration_seconds_count", &labels);
        eventually("the last collection", || (count() == 160.0).then_some(()));
    }
}

/// Gives every metric a value, bar those of a cgroup with a limit, which the caller arranges.
fn report_everything() {
    // An idle machine has no active CPUs to give a mean of. The thread ends with the program.
    std::thread::spawn(|| {
        loop {
            std::hint::spin_loop();
        }
    });
    let (telemetry, gpu) = (
        tracing_gpu::builder().system_gauges(true).warm_up(0).stall_after(ms(100)).init().unwrap(),
        Gpu::new(),
    );
    await_gauge(&telemetry, "cuda0/hw.errors/xid", Some(0.0));
    sim::set("xid.0", 79);
    let step = telemetry.step(1);
    gpu.timed("work", ms(1));
    telemetry.add_items(1);
    telemetry.add_bytes("work", 1, 1);
    eventually("CPU figures", || gauge(&telemetry, "system.cpu.active.utilization"));
    drop(step);
    gpu.span("stuck").in_scope(|| gpu.hold());
    eventually("a stall", || telemetry.status().streams.first()?.is_stalled.then_some(()));
    drop(telemetry);
}

/// Both ways: nothing is observed that the reference lacks, and nothing is there unobserved.
fn check_reference(backends: &Backends, service: &str) {
    backends.series(&format!("gpu_xid{{job={service:?}}}"));
    // The stall raises an alert, whose series are Prometheus's own although they have our `job`.
    backends.series(&format!(r#"ALERTS{{job={service:?},alertname="GpuStalled"}}"#));
    let query = [("match[]", &*format!(r#"{{job={service:?},alertname=""}}"#))];
    let names = backends.get("PROMETHEUS_PORT", "/api/v1/label/__name__/values", &query).unwrap();
    let names = names["data"].as_array().unwrap().iter().map(|name| name.as_str().unwrap());
    let histograms = ["timer_duration_seconds", "timer_queue_delay_seconds"];
    let family =
        |name| histograms.into_iter().find(|&own| str::starts_with(name, own)).unwrap_or(name);
    let observed: BTreeSet<&str> =
        names.filter(|name| *name != "target_info").map(family).collect();

    let reference = std::fs::read_to_string(repository().join("docs/reference.md")).unwrap();
    let rows = reference
        .split("## Metrics")
        .nth(1)
        .unwrap()
        .lines()
        .filter(|line| line.starts_with("| `"));
    let documented: BTreeSet<&str> =
        rows.flat_map(|row| row.split('|').nth(2).unwrap().split('`').skip(1).step_by(2)).collect();
    assert_eq!(
        observed.symmetric_difference(&documented).collect::<Vec<_>>(),
        [&""; 0],
        "{observed:#?}"
    );
}

#[test]
#[ignore = "builds and starts the real Collector and Prometheus; .ci/run runs it"]
fn the_reference_spells_every_metric_as_prometheus_does() {
    if is_the_program() {
        Program::new().run(report_everything);
    }
    let backends = Backends::start();
    (in_cgroup(2, "536870912").sim("licensed.0=1"))
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url("OTLP_HTTP_PORT"))
        .env("OTEL_SERVICE_NAME", "everything")
        .run(report_everything);
    check_reference(&backends, "everything");
}

#[test]
#[ignore = "builds and starts the real Collector, Jaeger and Prometheus; .ci/run runs it"]
fn jaeger_and_prometheus_show_trains_spans_and_gauges() {
    let backends = Backends::start();
    for (service, protocol, port, compression) in [
        ("over-http", "http/protobuf", "OTLP_HTTP_PORT", "gzip"),
        ("over-grpc", "grpc", "OTLP_GRPC_PORT", "gzip"),
        ("over-json", "http/json", "OTLP_HTTP_PORT", "none"),
    ] {
        let outcome = (Program::new().protocol(protocol).sim("temperature.0=63"))
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url(port))
            .env("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
            .env("OTEL_SERVICE_NAME", service)
            .run_binary(example("train"), &["--device=sim", "--steps=160"]);
        assert!(outcome.warnings().is_empty() && !outcome.stdout.contains("not delivered"));
        check_jaeger(&backends, service);
        check_prometheus(&backends, service);
    }
    assert!(backends.script("stop"));
    assert!(backends.ports.values().all(|&port| TcpStream::connect(("127.0.0.1", port)).is_err()));
}

#[test]
#[ignore = "needs the real backends and Chromium; .ci/run runs it"]
fn the_address_that_the_script_ends_with_shows_trains_gpu_spans_in_jaegers_page() {
    let backends = Backends::start();
    let words = || backends.greeting.split_whitespace();
    let endpoint = words().find_map(|word| word.strip_prefix("OTEL_EXPORTER_OTLP_ENDPOINT="));
    (Program::new().env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint.unwrap()))
        .run_binary(example("train"), &["--device", "sim"]);
    let last_step = [("service", "train"), ("tags", r#"{"step.number":"300"}"#)];
    eventually("the last step", || {
        let found = backends.get("JAEGER_PORT", "/api/traces", &last_step)?;
        found.to_string().contains("update [gpu]").then_some(())
    });

    let names = in_browser("jaeger_spans.py", &[words().last().unwrap()]);
    for name in ["step", "forward", "forward [gpu]", "backward [gpu]"] {
        assert!(names.as_array().unwrap().contains(&name.into()), "{name} is not in {names}");
    }
}

#[test]
fn the_script_names_a_missing_go_before_it_installs_anything() {
    let (tools, home) = (scratch(), scratch().join("backends"));
    for tool in ["bash", "dirname", "realpath"] {
        let path = std::env::var_os("PATH").unwrap();
        let mut places = std::env::split_paths(&path).map(|folder| folder.join(tool));
        std::os::unix::fs::symlink(places.find(|file| file.exists()).unwrap(), tools.join(tool))
            .unwrap();
    }
    let mut script = std::process::Command::new(repository().join("collector-config/backends.sh"));
    let output = script.arg("install").env("PATH", tools).env("BACKENDS_HOME", &home).output();
    let output = output.unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("Go is not installed"));
    assert!(!output.status.success() && !home.exists());
}

#[test]
#[ignore = "builds and starts the real Collector and Jaeger; .ci/run runs it, with zstd"]
fn the_collector_takes_every_signal_with_zstd_and_jaeger_takes_traces_by_itself() {
    let body = || {
        let telemetry = init();
        let span = info_span!("work", loss = f64::NAN, gain = f64::INFINITY, bytes = &b"ab"[..]);
        span.in_scope(|| tracing::info!(loss = f64::NAN, "hello"));
        drop(span);
        let report = telemetry.shutdown(AMPLE);
        assert_eq!((report.spans_lost, report.logs_lost), (0, 0));
    };
    if is_the_program() {
        Program::new().run(body);
    }
    let backends = Backends::start();
    for (service, protocol, port) in [
        ("protobuf", "http/protobuf", "OTLP_HTTP_PORT"),
        ("json", "http/json", "OTLP_HTTP_PORT"),
        ("grpc", "grpc", "OTLP_GRPC_PORT"),
        ("jaeger", "grpc", "JAEGER_OTLP_PORT"),
    ] {
        let endpoint = match service {
            "jaeger" => "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
            _ => "OTEL_EXPORTER_OTLP_ENDPOINT",
        };
        let outcome = (Program::new().without_export().protocol(protocol))
            .env(endpoint, backends.url(port))
            .env("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd")
            .env(
                "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION",
                "base2_exponential_bucket_histogram",
            )
            .env("OTEL_SERVICE_NAME", service)
            .run(body);
        assert_eq!(outcome.warnings(), [""; 0], "this test needs --features zstd");
        // The older API, which Jaeger's page uses, fails on a span with such numbers.
        let query = [
            ("query.service_name", service),
            ("query.num_traces", "1"),
            ("query.start_time_min", "2000-01-01T00:00:00Z"),
            ("query.start_time_max", "2200-01-01T00:00:00Z"),
        ];
        let span = eventually("the span", || {
            let found = backends.get("JAEGER_PORT", "/api/v3/traces", &query)?;
            found["result"]["resourceSpans"][0]["scopeSpans"][0]["spans"].get(0).cloned()
        });
        let number = |key: &str| {
            let found = span["attributes"].as_array().unwrap().iter().find(|a| a["key"] == key);
            found.expect(key)["value"]["doubleValue"].clone()
        };
        assert_eq!([number("loss"), number("gain")], ["NaN", "Infinity"]);
    }
}
