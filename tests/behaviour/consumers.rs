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

/// A folder with no workspace above it.
struct Outside(PathBuf);

impl Outside {
    fn new() -> Self {
        let folder = std::env::temp_dir().join(format!("consumer-{:016x}", fastrand::u64(..)));
        fs::create_dir_all(folder.join("app/src")).unwrap();
        Self(folder)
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

fn assert_runs_the_readme(outside: &Outside, name: &str, source_of_crate: &str) {
    let binary =
        outside.build(name, &format!("tracing-gpu = {{ {source_of_crate} }}"), &readme_program());
    assert_eq!(
        Program::new().without_driver().run_binary(&binary, &[]).named("forward").len(),
        300
    );
}

#[test]
#[ignore = "builds the crate again; .ci/run runs it"]
fn the_package_holds_only_what_users_need_and_runs_the_readmes_program() {
    let outside = Outside::new();
    let package = ["package", "--quiet", "--no-verify", "--allow-dirty", "--target-dir"];
    output(cargo().args(package).arg(&outside.0).arg("-ptracing-gpu").current_dir(repository()));
    let name = format!("tracing-gpu-{}", env!("CARGO_PKG_VERSION"));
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
    assert_runs_the_readme(&outside, "from-package", &format!("path = \"../{name}\""));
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
    assert_runs_the_readme(&outside, "from-git", &format!("git = \"file://{}\"", remote.display()));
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
