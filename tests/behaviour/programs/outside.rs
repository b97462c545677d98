//! Programs with an OpenTelemetry, a TLS and a Rust of their own, which add us.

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
        drop(_telemetry);
        print!("{}", std::fs::read_to_string("/proc/self/limits").unwrap());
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
    let limited = Program::new().under("prlimit --nofile=256:512");
    let outcome = limited.run_binary(&target().join("debug/lowest"), &[]);
    let limit = outcome.stdout.lines().find_map(|line| line.strip_prefix("Max open files"));
    assert_eq!(Vec::from_iter(limit.unwrap().split_whitespace()), ["256", "512", "files"]);
    assert!(outcome.span("work").double("gpu.duration") >= 0.0);
    for gauge in ["process.memory.usage", "system.memory.limit", "system.cpu.logical.count"] {
        assert!(outcome.value(gauge, &[]) > Some(0.0), "{gauge}");
    }
}

/// A crate, features of it, and what they would change in a program that uses that crate too.
const HARMFUL: &[(&str, &[&str], &str)] = &[
    ("cudarc", &["dynamic-linking", "dynamic-loading", "static-linking"], "two fail the build"),
    ("flate2", &["any_zlib"], "it compresses with another library"),
    ("hyper-util", &["http2"], "an axum server starts to take HTTP/2"),
    ("hyper-util", &["client-proxy-system"], "clients start to use the desktop's proxy"),
    ("opentelemetry", &["internal-logs"], "its SDK starts to log"),
    ("opentelemetry-otlp", &["grpc-tonic", "http-json", "http-proto"], "the default transport"),
    ("opentelemetry_sdk", &["internal-logs"], "its SDK starts to log"),
    ("reqwest", &["__tls", "socks"], "its clients' TLS and proxies"),
    ("rustls", &["aws_lc_rs", "custom-provider", "ring"], "it can no longer choose a provider"),
    ("rustls", &["brotli", "logging", "prefer-post-quantum", "zlib"], "handshakes and logs"),
    ("serde_json", &["arbitrary_precision", "float_roundtrip", "preserve_order"], "its values"),
    ("sysinfo", &["multithread"], "it starts rayon's global pool"),
    ("tokio", &["parking_lot", "process", "signal"], "its runtimes get other locks and drivers"),
    ("tonic", &["_tls-any"], "its channels start to do TLS themselves"),
    ("tracing", &["log", "log-always"], "events become log records too"),
    ("tracing-subscriber", &["ansi"], "its logs get colours"),
    ("tracing-subscriber", &["env-filter"], "its `fmt::init` shows only errors"),
    ("tracing-subscriber", &["tracing-log"], "its `init` becomes the logger, or panics"),
    ("uuid", &["fast-rng"], "a forked child repeats its parent's ids"),
];

#[test]
fn we_turn_on_no_feature_that_changes_a_crate_for_the_application() {
    // These edges leave out what only our tests turn on.
    let tree = "tree --quiet --package=tracing-gpu --all-features --edges=normal --prefix=none";
    let mut cargo = cargo();
    cargo.args(tree.split(' ')).arg("--format={p} [{f}]").current_dir(repository());
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    let is_on = |name: &str, feature: &str| {
        let lines = tree.lines().filter(|line| line.split(' ').next() == Some(name));
        lines.flat_map(|line| line.split(['[', ',', ']'])).any(|word| word == feature)
    };
    assert!(is_on("rustls", "std"), "{tree}");
    for (name, features, change) in HARMFUL {
        let on = Vec::from_iter(features.iter().filter(|feature| is_on(name, feature)));
        assert!(on.is_empty(), "{name} has {on:?}: {change}");
    }
}

/// One of `tests/outside/own-tls`. Each is built alone, or Cargo would merge their features.
fn with_own_tls(name: &str) -> PathBuf {
    // The crates of consumers.rs are built there too, aws-lc among them.
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("consumers");
    let mut cargo = cargo();
    cargo.args(["build", "--quiet", "--package=own-tls", "--bin", name, "--features", name]);
    cargo.arg("--target-dir").arg(&target).current_dir(repository().join("tests/outside"));
    assert!(cargo.status().unwrap().success(), "{name} did not build");
    target.join("debug").join(name)
}

fn over_mutual_tls(protocol: &str) -> Program {
    let authority = TestAuthority::new();
    (Program::new().without_driver().protocol(protocol).receiver(Receiver::mutual(&authority)))
        .env("OTEL_EXPORTER_OTLP_CERTIFICATE", &authority.pem_file)
        .env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", &authority.client_file)
        .env("OTEL_EXPORTER_OTLP_CLIENT_KEY", &authority.client_file)
}

#[test]
#[ignore = "builds the crate four times; .ci/run runs it"]
fn a_programs_own_tls_is_as_without_us_and_https_export_works_beside_it() {
    // Of rustls's two providers, only aws-lc has a post-quantum key exchange.
    for (name, says) in [
        ("alone", ""),
        ("on-rustls", "post-quantum: true\n"),
        ("on-ring", "post-quantum: false\n"),
        ("on-reqwest", "404 Not Found\n"),
    ] {
        let (binary, server) = (with_own_tls(name), Receiver::accepting());
        for protocol in PROTOCOLS {
            let outcome = over_mutual_tls(protocol).run_binary(&binary, &[&server.url()]);
            assert_eq!(outcome.stdout, says, "{name}");
            assert_eq!(outcome.named("work").len(), 2, "{name}");
            assert_eq!(outcome.warnings(), [""; 0], "{name}");
        }
    }
}

#[test]
#[ignore = "builds the crate twice; .ci/run runs it"]
fn on_an_old_cpu_https_uses_the_programs_provider_or_says_how_to_add_one() {
    for protocol in PROTOCOLS {
        // With this, a debug build of Graviola finds no AES instructions, and panics if it is used.
        let program = || over_mutual_tls(protocol).env("GRAVIOLA_CPU_DISABLE_aes", "1");
        assert_eq!(program().run_binary(&with_own_tls("on-ring"), &[]).named("work").len(), 2);

        let outcome = program().run_binary(&with_own_tls("alone"), &[]);
        assert!(outcome.stderr.contains("cargo add rustls"), "{}", outcome.stderr);
        assert!(!outcome.stderr.contains("panicked"), "{}", outcome.stderr);
        assert_eq!(outcome.requests.len(), 0);
    }
}
