//! Crates outside the checkout that depend on this one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use example_support::simulator;

use crate::support::*;

const ON_A_STREAM: &str = r#"
    fn main() {
        let telemetry = tracing_gpu::init().unwrap();
        let stream = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
        let gpu = WRAP;
        drop(tracing_gpu::tracing::info_span!("work", gpu.stream = gpu.id()).entered());
        drop((gpu, telemetry));
    }"#;

/// A library that knows only `tracing-gpu-device`, and an application that uses it.
const LIBRARY: &str = r#"
    pub fn forward(stream: &tracing_gpu_device::Stream) {
        drop(tracing::info_span!("library", gpu.stream = stream.id()).entered());
    }

    /// Null is the legacy stream of the current context.
    pub fn default_stream() -> tracing_gpu_device::Stream {
        unsafe { tracing_gpu_device::Stream::from_raw(std::ptr::null_mut()) }
    }"#;
const APPLICATION: &str = r#"
    fn main() {
        let context = cudarc::driver::CudaContext::new(0).unwrap();
        let early = library::default_stream();
        let telemetry = tracing_gpu::init().unwrap();
        let own = tracing_gpu::Stream::new(&context.new_stream().unwrap());
        library::forward(&early);
        drop(tracing_gpu::tracing::info_span!("work", gpu.stream = own.id()).entered());
        drop((early, own, telemetry));
    }"#;

/// A folder with no workspace above it.
struct Outside(PathBuf);

impl Outside {
    fn new() -> Self {
        let folder = std::env::temp_dir().join(format!("consumer-{:016x}", fastrand::u64(..)));
        fs::create_dir_all(folder.join("app/src")).unwrap();
        Self(folder)
    }

    /// Writes the library, and returns the line by which a program depends on it.
    fn add_library(&self, source_of_device: &str) -> &'static str {
        let folder = self.0.join("library");
        fs::create_dir_all(folder.join("src")).unwrap();
        let manifest = format!(
            "[package]\nname = \"library\"\nedition = \"2024\"\n[dependencies]\n\
             tracing = \"0.1\"\ntracing-gpu-device = {{ {source_of_device} }}"
        );
        fs::write(folder.join("Cargo.toml"), manifest).unwrap();
        fs::write(folder.join("src/lib.rs"), LIBRARY).unwrap();
        "library = { path = \"../library\" }"
    }

    /// They share a target folder, so that what they have in common is built once.
    fn build(&self, name: &str, dependencies: &str, source: &str) -> PathBuf {
        let app = self.0.join("app");
        let package = format!("[package]\nname = {name:?}\nedition = \"2024\"\n");
        let manifest =
            format!("{package}[profile.dev]\ndebug = false\n[dependencies]\n{dependencies}");
        fs::write(app.join("Cargo.toml"), manifest).unwrap();
        fs::write(app.join("src/main.rs"), source).unwrap();
        // The versions that we test with, so that another crate's release cannot fail this.
        fs::copy(repository().join("Cargo.lock"), app.join("Cargo.lock")).unwrap();
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("consumers");
        let mut cargo = cargo();
        cargo.env("LIBRARY_PATH", simulator::build(None).unwrap());
        output(cargo.args(["build", "--quiet", "--target-dir"]).arg(&target).current_dir(app));
        target.join("debug").join(name)
    }
}

impl Drop for Outside {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// `sources` say where tracing-gpu and tracing-gpu-device come from, and `rest` ends the manifest.
fn assert_works_from(outside: &Outside, name: &str, sources: [&str; 2], rest: &str) {
    let ours = format!("tracing-gpu = {{ {} }}", sources[0]);
    let binary = outside.build(name, &format!("{ours}\n{rest}"), &readme_program());
    assert_eq!(
        Program::new().without_driver().run_binary(&binary, &[]).named("forward").len(),
        300
    );

    let cudarc = r#"cudarc = { version = "0.19", default-features = false }"#;
    let library = outside.add_library(sources[1]);
    let binary = outside.build(name, &format!("{ours}\n{cudarc}\n{library}\n{rest}"), APPLICATION);
    let outcome = Program::new().run_binary(&binary, &[]);
    for span in ["library", "work"].map(|name| outcome.span(name)) {
        assert!(span.double("gpu.duration") >= 0.0);
        assert_eq!(outcome.device_child(span).text("hw.id"), sim::uuid(0));
    }
}

#[test]
#[ignore = "builds the crate again; .ci/run runs it"]
fn the_package_holds_only_what_users_need_and_runs_the_readmes_program() {
    let outside = Outside::new();
    let package = ["package", "--quiet", "--no-verify", "--allow-dirty", "--target-dir"];
    let crates = ["tracing-gpu", "tracing-gpu-device"];
    output(
        cargo()
            .args(package)
            .arg(&outside.0)
            .args(crates.map(|name| format!("-p{name}")))
            .current_dir(repository()),
    );
    let [main, device] = crates.map(|name| format!("{name}-{}", env!("CARGO_PKG_VERSION")));
    for name in [&main, &device] {
        let archive = format!("package/{name}.crate");
        let files = output(Command::new("tar").args(["-xvf", &archive]).current_dir(&outside.0));
        for file in files.lines().map(|line| line.split_once('/').unwrap().1) {
            let is_needed = ["Cargo.", ".cargo_vcs_info", "README.md", "CHANGELOG.md", "LICENSE-"]
                .iter()
                .any(|p| file.starts_with(p))
                || [("src/", ".rs"), ("docs/", ".md")]
                    .iter()
                    .any(|(a, z)| file.starts_with(a) && file.ends_with(z));
            assert!(is_needed, "{file}");
        }
        assert!(files.contains("LICENSE-MIT") && files.contains("LICENSE-APACHE"));
    }
    // This stands in for the registry, from which the package takes the other.
    let patch = format!("[patch.crates-io]\ntracing-gpu-device = {{ path = \"../{device}\" }}");
    assert_works_from(
        &outside,
        "from-package",
        [&format!("path = \"../{main}\""), "version = \"0.1\""],
        &patch,
    );
}

#[test]
#[ignore = "builds the crate again; .ci/run runs it"]
fn a_git_dependency_runs_the_readmes_program() {
    let outside = Outside::new();
    let remote = outside.0.join("tracing-gpu.git");
    output(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&remote));
    let identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"];
    for step in [&["add", "--all"][..], &["commit", "--no-gpg-sign", "--message=The working tree"]]
    {
        let mut git = Command::new("git");
        git.env("GIT_DIR", &remote).env("GIT_WORK_TREE", repository()).current_dir(repository());
        output(git.args(identity).args(step));
    }
    let source = format!("git = \"file://{}\"", remote.display());
    assert_works_from(&outside, "from-git", [&source, &source], "");
}

#[test]
#[ignore = "builds the crate again; .ci/run runs it"]
fn with_no_tracing_gpu_in_the_program_a_library_loads_no_driver_and_starts_no_thread() {
    let source = r#"
        fn main() {
            library::forward(&library::default_stream());
            print!("{}", ["maps", "status"].map(|file| std::fs::read_to_string(format!("/proc/self/{file}")).unwrap()).concat());
        }"#;
    let outside = Outside::new();
    let library = outside.add_library(&format!("path = {:?}", repository().join("device")));
    let outcome = Program::new().run_binary(&outside.build("alone", library, source), &[]);
    assert!(outcome.stdout.contains("Threads:\t1\n"));
    assert!(!outcome.stdout.contains("libcuda"));
}

#[test]
#[ignore = "builds the crate again; .ci/run runs it"]
fn a_stream_of_another_copy_of_the_device_crate_is_unknown_and_not_taken_for_one_of_ours() {
    let outside = Outside::new();
    let manifest = fs::read_to_string(repository().join("device/Cargo.toml")).unwrap();
    let manifest = manifest.replace("version = \"0.1.0\"", "version = \"9.0.0\"");
    let inherited = |line: &&str| line.contains("workspace") || *line == "[lints]";
    let manifest = Vec::from_iter(manifest.lines().filter(|line| !inherited(line))).join("\n");
    output(Command::new("cp").arg("-rL").arg(repository().join("device")).arg(&outside.0));
    fs::write(
        outside.0.join("device/Cargo.toml"),
        manifest.replacen("\n", "\nedition = \"2024\"\n", 1),
    )
    .unwrap();
    let dependencies = format!(
        "tracing-gpu = {{ path = {:?} }}\ncudarc = {{ version = \"0.19\", default-features = false }}\n{}",
        repository(),
        outside.add_library("path = \"../device\"")
    );
    let outcome =
        Program::new().run_binary(&outside.build("two-copies", &dependencies, APPLICATION), &[]);
    assert_eq!(outcome.span("library").untimed(), "unknown_stream");
    assert!(outcome.span("work").has("gpu.duration"));
}

#[test]
fn the_device_crate_brings_at_most_ten_crates() {
    let tree =
        ["tree", "-ptracing-gpu-device", "--edges=normal,build", "--prefix=none", "--no-dedupe"];
    let tree = output(cargo().args(tree).current_dir(repository()));
    let crates = std::collections::BTreeSet::from_iter(tree.lines());
    assert!((2..=10).contains(&crates.len()), "{crates:?}");
}

fn assert_times_a_stream(name: &str, cudarc: &str, wrap: &str) -> PathBuf {
    let dependencies =
        format!("tracing-gpu = {{ path = {:?} }}\ncudarc = {{ {cudarc} }}", repository());
    let binary = Outside::new().build(name, &dependencies, &ON_A_STREAM.replace("WRAP", wrap));
    assert!(Program::new().run_binary(&binary, &[]).span("work").double("gpu.duration") >= 0.0);
    binary
}

#[test]
#[ignore = "builds the crate again; .ci/run runs it"]
fn the_application_may_link_cudarc_and_choose_its_cuda_version() {
    let features = r#"["std", "driver", "dynamic-linking", "cuda-12080"]"#;
    let cudarc = format!(r#"version = "0.19", default-features = false, features = {features}"#);
    let binary = assert_times_a_stream("linking", &cudarc, "tracing_gpu::Stream::new(&stream)");
    assert!(output(Command::new("readelf").arg("--dynamic").arg(binary)).contains("[libcuda.so"));
}

#[test]
#[ignore = "builds the crate again; .ci/run runs it"]
fn another_release_of_cudarc_passes_a_raw_stream() {
    let features = r#"["std", "driver", "dynamic-linking", "cuda-12080"]"#;
    let cudarc = format!(r#"version = "=0.18.2", default-features = false, features = {features}"#);
    let wrap = "unsafe { tracing_gpu::Stream::from_raw(stream.cu_stream().cast()) }";
    assert_times_a_stream("other-release", &cudarc, wrap);
}

#[test]
#[ignore = "builds the crate again; .ci/run runs it"]
fn features_that_the_application_turns_on_elsewhere_change_nothing() {
    let dependencies = format!(
        r#"tracing-gpu = {{ path = {:?} }}
        opentelemetry-otlp = {{ version = "0.33", features = ["reqwest-client", "internal-logs", "http-json", "tls-ring", "grpc-tonic"] }}
        rustls = {{ version = "0.23", features = ["aws_lc_rs", "ring"] }}"#,
        repository()
    );
    let (binary, authority) =
        (Outside::new().build("features", &dependencies, &readme_program()), TestAuthority::new());
    for protocol in PROTOCOLS {
        let program = Program::new()
            .without_driver()
            .protocol(protocol)
            .receiver(Receiver::secure(&authority));
        let program = program.env("OTEL_EXPORTER_OTLP_CERTIFICATE", &authority.pem_file);
        let outcome = program.env("TRACING_GPU_FILTER", "trace").run_binary(&binary, &[]);
        assert_eq!((outcome.named("forward").len(), outcome.logs.len()), (300, 0));
    }
}
