//! Services with an OpenTelemetry and a Rust of their own, which add the one layer.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::*;

const PROGRAMS: [&str; 4] = ["otel-0-23", "otel-0-31", "otel-ours", "helper-crate"];

fn target() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("oldest-rust")
}

/// Cargo of the release that `rust-version` names.
fn oldest_cargo() -> Command {
    let prefix = std::env::var_os("OLDEST_RUST").expect("set OLDEST_RUST, as .ci/run does");
    let tools = Path::new(&prefix).join("bin");
    let version = Command::new(tools.join("rustc")).arg("--version").output().unwrap().stdout;
    assert!(version.starts_with(concat!("rustc ", env!("CARGO_PKG_RUST_VERSION"), ".").as_bytes()));
    let mut cargo = Command::new(tools.join("cargo"));
    cargo.env("RUSTC", tools.join("rustc")).env("CARGO_TARGET_DIR", target());
    // conda-forge's build would look for conda-forge's linker.
    cargo.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc");
    cargo
}

fn program(name: &str) -> PathBuf {
    static BUILT: LazyLock<bool> = LazyLock::new(|| {
        let folder = repository().join("tests/outside");
        oldest_cargo().args(["build", "--quiet"]).current_dir(folder).status().unwrap().success()
    });
    assert!(*BUILT, "the outside programs did not build");
    target().join("debug").join(name)
}

#[test]
fn each_outside_program_adds_us_in_at_most_ten_lines() {
    for name in PROGRAMS {
        let source = repository().join("tests/outside").join(name).join("src/main.rs");
        let source = fs::read_to_string(source).unwrap();
        let (added, own): (Vec<_>, Vec<_>) = source.lines().partition(|l| l.ends_with("// +"));
        assert!(added.len() <= 10, "{name}: {added:#?}");
        let is_ours =
            |line: &&str| ["tracing_gpu", "(layer)", "(telemetry"].iter().any(|w| line.contains(w));
        assert_eq!(own.into_iter().find(is_ours), None);
    }
}

#[test]
#[ignore = "builds four programs with Rust 1.89; .ci/run runs it"]
fn on_any_release_each_child_is_under_the_applications_own_span() {
    for name in PROGRAMS {
        let outcome = Program::new().protocol("http/protobuf").run_binary(&program(name), &[]);
        assert!(!format!("{}{}", outcome.stdout, outcome.stderr).contains("tracing_gpu"), "{name}");
        let requests = outcome.named("request");
        assert_eq!(requests.len(), 3, "{name}");
        for (request, batch) in requests.into_iter().zip(outcome.named("batch")) {
            let forward = outcome.device_child(outcome.child(request, "forward"));
            assert!(forward.double("gpu.queue_delay") >= 0.0);
            let share = outcome.device_child(batch).double("gpu.duration");
            let cost = outcome.device_child(request);
            assert_eq!(cost.double("gpu.duration.estimated_share"), share);
            assert_near(
                cost.double("request.gpu_time"),
                share + forward.double("gpu.duration"),
                1e-9,
            );
            assert!(request.links.iter().map(|link| &link.span_id).eq([&batch.span_id]), "{name}");
        }
        assert!(
            outcome.value("gpu.time", &[("tenant", "acme"), ("timer.name", "batch")]).is_some()
        );
    }
}

#[test]
#[ignore = "builds four programs with Rust 1.89, and starts the real Jaeger; .ci/run runs it"]
fn jaeger_shows_our_child_under_a_span_of_release_0_31() {
    let (binary, backends) = (program("otel-0-31"), Backends::start());
    (Program::new().env("OTEL_SERVICE_NAME", "theirs"))
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url("OTLP_HTTP_PORT"))
        .run_binary(&binary, &[]);
    let query = [("service", "theirs"), ("operation", "forward")];
    let trace = eventually("a trace", || {
        let found = backends.get("JAEGER_PORT", "/api/traces", &query)?;
        found["data"][0]["traceID"].as_str().map(str::to_owned)
    });
    let (spans, child) = backends.trace_with(&trace, "forward [gpu]");
    let parent =
        spans.iter().find(|span| span["spanID"] == child["references"][0]["spanID"]).unwrap();
    assert_eq!(
        (&parent["operationName"], tag(parent, "otel.scope.name")),
        (&"forward".into(), &"app".into())
    );
    assert!(tag(&child, "gpu.duration").is_number() && tag(&child, "gpu.queue_delay").is_number());
}

#[test]
#[ignore = "builds the crate again with Rust 1.89; .ci/run runs it"]
fn the_oldest_rust_builds_the_lowest_cudarc_and_sysinfo_with_no_lock_file() {
    let folder = scratch();
    let manifest = format!(
        r#"[package]
        name = "lowest"
        edition = "2024"
        [workspace]
        [profile.dev]
        debug = false
        [dependencies]
        tracing-gpu = {{ path = {:?} }}
        cudarc = {{ version = "=0.19.0", default-features = false, features = ["dynamic-linking"] }}
        sysinfo = {{ version = "=0.34.1", default-features = false }}"#,
        repository()
    );
    let source = r#"fn main() {
        let _telemetry = tracing_gpu::builder().system_gauges(true).init().unwrap();
        let stream = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
        let gpu = tracing_gpu::Stream::new(&stream);
        drop(tracing_gpu::tracing::info_span!("work", gpu.stream = gpu.id()).entered());
    }"#;
    fs::create_dir(folder.join("src")).unwrap();
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    fs::write(folder.join("src/main.rs"), source).unwrap();
    let succeeds = |words: &[&str]| {
        // That cudarc is linked, since it would load every symbol and the simulator has only some.
        let mut cargo = oldest_cargo();
        cargo.env("LIBRARY_PATH", example_support::simulator::build(None).unwrap());
        cargo.args(words).current_dir(&folder).status().unwrap().success()
    };
    assert!(succeeds(&["generate-lockfile", "--quiet"]));
    // Cargo gives us the newest sysinfo that we allow, beside the program's own, unless it is told.
    let lock = || fs::read_to_string(folder.join("Cargo.lock")).unwrap();
    if lock().matches("name = \"sysinfo\"").count() > 1 {
        assert!(succeeds(&["update", "--quiet", "sysinfo@0.38", "--precise", "0.34.1"]));
    }
    assert_eq!(
        ["sysinfo", "cudarc"].map(|name| lock().matches(&format!("name = {name:?}")).count()),
        [1, 1]
    );
    assert!(succeeds(&["build", "--quiet"]));
    let outcome = Program::new().run_binary(&target().join("debug/lowest"), &[]);
    assert!(outcome.span("work").double("gpu.duration") >= 0.0);
    for gauge in ["process.memory.usage", "system.memory.limit", "system.cpu.logical.count"] {
        assert!(outcome.value(gauge, &[]) > Some(0.0), "{gauge}");
    }
}
