//! `train` against the real Collector, Jaeger and Prometheus, with the shipped configuration.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::ops::Range;
use std::time::Instant;

use crate::gauges::host_gauges::in_cgroup;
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
fn report_everything(at_the_end: impl FnOnce(&tracing_gpu::Handle)) {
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
    info_span!("allocate", gpu.stream = gpu.id(), gpu.memory.track = true)
        .in_scope(|| gpu.allocate(1));
    telemetry.add_items(1);
    telemetry.add_bytes("work", 1, 1);
    eventually("CPU figures", || gauge(&telemetry, "system.cpu.active.utilization"));
    drop(step);
    gpu.span("stuck").in_scope(|| gpu.hold());
    eventually("a stall", || telemetry.status().streams.first()?.is_stalled.then_some(()));
    at_the_end(&telemetry);
    drop(telemetry);
}

/// Both ways: nothing is observed that the reference lacks, and nothing is there unobserved.
fn check_reference(backends: &Backends, service: &str) {
    backends.series(&format!("gpu_xid{{job={service:?}}}"));
    // The stall raises an alert, whose series are Prometheus's own although they have our `job`.
    backends.series(&format!(r#"ALERTS{{job={service:?},alertname="GpuStalled"}}"#));
    let query = [("match[]", &*format!(r#"{{job={service:?},alertname="",host_name!=""}}"#))];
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
        Program::new().run(|| report_everything(|_| ()));
    }
    let backends = Backends::start();
    (in_cgroup(2, "536870912").sim("licensed.0=1"))
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url("OTLP_HTTP_PORT"))
        .env("OTEL_SERVICE_NAME", "everything")
        .run(|| ());
    check_reference(&backends, "everything");
}

/// Writes the file `TEXT`.
#[cfg(feature = "prometheus")]
fn write_prometheus_text(telemetry: &tracing_gpu::Handle) {
    telemetry.add_bytes(AWKWARD_NAME, 7, 0);
    telemetry.reclaim().unwrap();
    // The slowest gauges are read every 10 s.
    let has_all = |text: &String| {
        ["gpu_memory_pool_reserved_bytes", "gpu_memory_process_bytes", "gpu_xid", "gpu_active_time"]
            .iter()
            .all(|name| text.contains(name))
    };
    let text = eventually("every gauge", || Some(telemetry.prometheus_text()).filter(has_all));
    std::fs::write(std::env::var_os("TEXT").unwrap(), text).unwrap();
}

#[cfg(feature = "prometheus")]
const AWKWARD_NAME: &str = "a \"b\" \\ \t\n e\u{301}";

#[cfg(feature = "prometheus")]
#[test]
#[ignore = "builds and starts the real Prometheus; .ci/run runs it, with `prometheus`"]
fn prometheus_text_passes_promtool_and_a_scrape_of_it_has_the_references_names() {
    if is_the_program() {
        Program::new().run(|| report_everything(write_prometheus_text));
    }
    let (backends, file) = (Backends::start(), scratch().join("metrics.txt"));
    in_cgroup(2, "536870912").sim("licensed.0=1").env("TEXT", &file).run(|| ());

    let mut promtool = Backends::installed("promtool");
    promtool.args(["check", "metrics"]).stdin(std::fs::File::open(&file).unwrap());
    let remarks = String::from_utf8(promtool.output().unwrap().stderr).unwrap();
    // Names such as `process.thread.count` are those of OpenTelemetry's conventions.
    let is_about_count = |line: &str| line.ends_with(r#"should not have "_count" suffix"#);
    assert!(remarks.lines().all(is_about_count), "{remarks}");

    // The text is served in the Collector's place, so it has the Collector's `job`.
    backends.kill_collector();
    let text = std::fs::read_to_string(file).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let address = ("127.0.0.1", backends.ports["SCRAPE_PORT"]);
    let listener = runtime.block_on(tokio::net::TcpListener::bind(address)).unwrap();
    let router = axum::Router::new().route("/metrics", axum::routing::get(text));
    runtime.spawn(axum::serve(listener, router).into_future());

    check_reference(&backends, "collector");
    let sent = backends.query("timer_io_bytes_total == 7");
    assert_eq!(sent[0]["metric"]["timer_name"], AWKWARD_NAME);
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
#[ignore = "builds and starts the real Collector, Jaeger and Prometheus; .ci/run runs it"]
fn train_delivers_its_spans_and_gauges_when_it_is_ended_by_sigterm() {
    let backends = Backends::start();
    // Metrics are first due after 10 s, so only the ending can have sent them.
    let outcome = (Program::new().may_fail().sim("temperature.0=63"))
        .under("timeout --preserve-status --signal=TERM 6")
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url("OTLP_HTTP_PORT"))
        .run_binary(example("train"), &["--device=sim", "--steps=1000000"]);
    assert_eq!((outcome.status.code(), outcome.warnings().len()), (Some(128 + libc::SIGTERM), 0));
    assert_eq!(backends.series(r#"hw_temperature_celsius{hw_sensor_location="gpu"}"#), 63.0);
    // The last step that the metrics count was made moments before the signal.
    let last =
        backends.series(r#"timer_duration_seconds_count{timer_name="update",timer_clock="gpu"}"#);
    let tags = format!(r#"{{"step.number":"{last}"}}"#);
    let query = [("service", "train"), ("operation", "update [gpu]"), ("tags", &tags)];
    eventually("the last step", || {
        backends.get("JAEGER_PORT", "/api/traces", &query)?["data"].get(0).cloned()
    });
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
#[ignore = "needs the real backends and Chromium; .ci/run runs it"]
fn the_address_that_the_script_gives_for_prometheus_draws_the_gpus_temperature() {
    let backends = Backends::start();
    (Program::new().env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url("OTLP_HTTP_PORT")))
        .run_binary(example("train"), &["--device", "sim"]);
    backends.query("count_over_time(hw_temperature_celsius[1m]) > 5");

    let mut words = backends.greeting.split_whitespace();
    let address = words.find(|word| word.starts_with(&backends.url("PROMETHEUS_PORT"))).unwrap();
    let graph = in_browser("prometheus_graph.py", &[address]);
    let legend = graph["legend"].to_string();
    assert!(legend.contains("hw_temperature_celsius"), "{legend}");
    assert!(legend.contains(&sim::uuid(0)), "{legend}");
    // Ten seconds of five minutes, on a page that is 1,280 pixels wide.
    assert!(graph["columns"].as_u64() > Some(20), "{graph}");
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
        // This is the search of Jaeger's page, which fails as a whole on one number that JSON lacks.
        let span = eventually("the span", || {
            let found = backends.get("JAEGER_PORT", "/api/traces", &[("service", service)])?;
            found["data"][0]["spans"].get(0).cloned()
        });
        assert_eq!([tag(&span, "loss"), tag(&span, "gain")], ["NaN", "inf"]);
        let event = span["logs"][0]["fields"].as_array().unwrap();
        assert_eq!(event.iter().find(|field| field["key"] == "loss").unwrap()["value"], "NaN");
    }
}

/// Ends spans at 2,000 a second. Each has its own name, by which Jaeger counts them.
fn large_spans(numbers: Range<usize>, bytes: usize) {
    let text = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(bytes));
    for number in numbers {
        drop(info_span!("large", otel.name = number.to_string(), text));
        if number % 20 == 19 {
            sleep(ms(10));
        }
    }
}

/// Makes the file `RECOVER` when the outage is to end.
fn send_large_spans(case: &str) {
    let (telemetry, recover) = (init(), std::env::var_os("RECOVER").unwrap());
    match case {
        "stream" => large_spans(0..1000, 20_000),
        "giant" => large_spans(0..1, 6 << 20),
        "outage" => {
            large_spans(0..2000, 10_000);
            sleep(ms(9000));
        }
        // It fills the queue of the first Collector, which must then refuse what it cannot hold.
        _ => {
            let mut sent = 0;
            while telemetry.flush(ms(10_000)) {
                assert!(sent < 10_000, "200 MB were acknowledged, which no queue has room for");
                large_spans(sent..sent + 500, 20_000);
                sent += 500;
            }
            println!("spans sent: {sent}");
        }
    }
    std::fs::write(recover, "").unwrap();
    telemetry.flush(2 * AMPLE);
    assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
}

fn check_large_spans_reach_jaeger(has_agent: bool) {
    if is_the_program() {
        Program::new().run_case("", send_large_spans);
    }
    let backends = Backends::start();
    for (case, protocol, port, count) in [
        ("stream", "http/protobuf", "OTLP_HTTP_PORT", Some(1000)),
        ("outage", "http/protobuf", "OTLP_HTTP_PORT", Some(2000)),
        ("giant", "grpc", "OTLP_GRPC_PORT", Some(1)),
        ("overflow", "grpc", "OTLP_GRPC_PORT", None),
    ] {
        let (mut collectors, recover) = (backends.collectors(has_agent), scratch().join("recover"));
        let program = (Program::new().protocol(protocol).env("RECOVER", &recover))
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", collectors[0].url(port))
            .env("OTEL_SERVICE_NAME", case);
        // In an outage the first hop is down, and in an overflow the second.
        let down = ["outage", "overflow"].iter().position(|&name| name == case);
        backends.freeze_jaeger(down == Some(collectors.len()));
        for (_, collector) in collectors.iter_mut().enumerate().filter(|(at, _)| down != Some(*at))
        {
            collector.start();
        }
        let outcome = std::thread::scope(|threads| {
            threads.spawn(|| {
                let began = Instant::now();
                while !recover.exists() && began.elapsed() < 4 * AMPLE {
                    sleep(ms(20));
                }
                backends.freeze_jaeger(false);
                if let Some(collector) = down.and_then(|at| collectors.get_mut(at)) {
                    collector.start();
                }
            });
            program.run_case(case, send_large_spans)
        });
        let count = count.unwrap_or_else(|| outcome.printed("spans sent: "));
        // Each span that arrives gives Jaeger more time, since a backlog is slow on a busy machine.
        let mut arrived = 0;
        while arrived < count {
            arrived = eventually(&format!("{case}: more than {arrived} of {count} spans"), || {
                let path = format!("/api/services/{case}/operations");
                backends.get("JAEGER_PORT", &path, &[])?["total"].as_u64().filter(|&n| n > arrived)
            });
        }
        assert_eq!(arrived, count, "{case}");
    }
}

#[test]
#[ignore = "builds and starts the real Collector and Jaeger; .ci/run runs it"]
fn large_spans_all_pass_the_collector_even_after_an_outage() {
    check_large_spans_reach_jaeger(false);
}

#[test]
#[ignore = "builds and starts the real Collector and Jaeger; .ci/run runs it"]
fn large_spans_all_pass_an_agent_and_a_gateway_even_after_an_outage() {
    check_large_spans_reach_jaeger(true);
}

/// Bills 1.8 s to the tenant `case` and gives every other counter one burst, and then ends at once.
fn one_burst(case: &str) {
    let (telemetry, gpu) = (tracing_gpu::builder().label("tenant").init().unwrap(), Gpu::new());
    if case == "late" {
        info_span!("request", tenant = "earlier").in_scope(|| gpu.timed("earlier", ms(100)));
        assert!(telemetry.flush(AMPLE));
        sleep(ms(5000));
    }
    let step = telemetry.step(1);
    gpu.hold();
    info_span!("request", tenant = case)
        .in_scope(|| (0..18).for_each(|_| gpu.timed("burst", ms(100))));
    sim::release();
    gpu.cuda.synchronize().unwrap();
    telemetry.add_items(64);
    telemetry.add_bytes("burst", 500, 0);
    drop(step);
    telemetry.on_reclaim("cache", || Some(4096));
    telemetry.reclaim().unwrap();
    tracing_gpu::opentelemetry::global::meter("app").u64_counter("orders").build().add(7, &[]);
    drop(telemetry);
}

#[test]
#[ignore = "builds and starts the real Collector and Prometheus; .ci/run runs it"]
fn the_manuals_query_counts_a_single_burst_just_before_the_end_and_so_does_every_counter() {
    if is_the_program() {
        Program::new().run_case("", one_burst);
    }
    let backends = Backends::start();
    let mut agent = backends.agent();
    agent.start();
    let run = |case: &str, program: Program| {
        let outcome = program.env("OTEL_SERVICE_NAME", case).run_case(case, one_burst);
        assert_eq!(outcome.warnings(), [""; 0]);
    };
    let to = |url: String| Program::new().env("OTEL_EXPORTER_OTLP_ENDPOINT", url);
    let scraped = ["short", "late", "delta", "agent"];
    run("short", to(backends.url("OTLP_HTTP_PORT")));
    run("late", to(backends.url("OTLP_GRPC_PORT")).protocol("grpc"));
    let preference = "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE";
    run("delta", to(backends.url("OTLP_HTTP_PORT")).env(preference, "delta"));
    run("agent", to(agent.url("OTLP_HTTP_PORT")).protocol("http/json"));
    let own_receiver = backends.url("PROMETHEUS_PORT") + "/api/v1/otlp/v1/metrics";
    run("pushed", Program::new().env("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", own_receiver));

    // `increase` extrapolates, so its answer is final only a few scrapes after the series has ended.
    sleep(ms(25_000));
    backends.series(r#"absent(gpu_time_seconds_total{job!="pushed"})"#);
    sleep(ms(5000));
    let (increases, differences) = (backends.bills("increase"), backends.bills("max_over_time"));
    println!("by increase: {increases:?}\nby difference: {differences:?}");
    assert_near(differences["pushed"], 1.8, 1e-3);
    for case in scraped {
        assert_near(increases[case], 1.8, 1.8 * 0.05);
        assert_near(differences[case], 1.8, 1e-3);
        let on_gpu = r#"timer_name="burst",timer_clock="gpu""#;
        let busy = backends
            .series(&format!("last_over_time(gpu_stream_busy_seconds_total{{job={case:?}}}[1d])"));
        for (name, labels, truth) in [
            ("timer_duration_seconds_count", on_gpu, 18.0),
            ("timer_duration_seconds_sum", on_gpu, 1.8),
            ("timer_duration_seconds_bucket", &*format!(r#"{on_gpu},le="0.2""#), 18.0),
            ("timer_queue_delay_seconds_count", r#"timer_name="burst""#, 18.0),
            ("gpu_stream_busy_seconds_total", "", busy),
            ("timer_io_bytes_total", "", 500.0),
            ("step_items_total", "", 64.0),
            // The hook runs again at shutdown.
            ("reclaim_freed_bytes_total", r#"reclaim_source="cache""#, 2.0 * 4096.0),
            ("orders_total", "", 7.0),
        ] {
            let query = format!("sum(increase({name}{{job={case:?},{labels}}}[1d]))");
            let counted = backends.series(&query);
            assert!((counted / truth - 1.0).abs() < 0.05, "{query} is {counted}, not {truth}");
        }
    }
}
