//! The examples, and programs compiled against the crate.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A new, empty folder under `target`.
pub fn scratch() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{:016x}", fastrand::u64(..)));
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

pub fn readme_program() -> String {
    let readme = std::fs::read_to_string(repository().join("README.md")).unwrap();
    readme.split("```rust\n").nth(1).unwrap().split("```").next().unwrap().into()
}

/// After a plain `cargo test` this builds nothing.
static ARTIFACTS: LazyLock<HashMap<String, PathBuf>> = LazyLock::new(|| {
    build(if cfg!(debug_assertions) { &["--examples"] } else { &["--examples", "--release"] })
});

pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // Cargo sets these for tests, and ring's build script runs again whenever they change.
    let is_for_tests =
        |name: &str| ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|p| name.starts_with(p));
    for (name, _) in std::env::vars().filter(|(name, _)| is_for_tests(name)) {
        cargo.env_remove(name);
    }
    cargo
}

/// What was built, by target name.
pub fn build(what: &[&str]) -> HashMap<String, PathBuf> {
    let output = cargo()
        .args(["build", "--quiet", "--message-format=json-render-diagnostics"])
        .args(what)
        .current_dir(repository())
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success(), "{what:?} did not build");
    let messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let artifact = |message: serde_json::Value| {
        Some((message["target"]["name"].as_str()?.into(), message["filenames"][0].as_str()?.into()))
    };
    messages.filter_map(|message| artifact(message.unwrap())).collect()
}

pub fn example(name: &str) -> &'static Path {
    &ARTIFACTS[name]
}

/// Compiles `source` with only `crates` as its dependencies.
pub fn compile(source: &str, crates: &[&str], flags: &[&str]) -> PathBuf {
    let folder = scratch();
    std::fs::write(folder.join("program.rs"), source).unwrap();
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc
        .args(["program.rs", "--edition=2024", "-Cstrip=debuginfo"])
        .args(flags)
        .current_dir(&folder);
    rustc.arg(format!("-Ldependency={}", ARTIFACTS["tracing"].parent().unwrap().display()));
    rustc.args(crates.iter().map(|name| format!("--extern={name}={}", ARTIFACTS[*name].display())));
    assert!(rustc.status().unwrap().success(), "the program did not compile");
    folder.join(if flags.contains(&"--crate-type=cdylib") { "libprogram.so" } else { "program" })
}

/// Runs a script of `tests/browser`, and returns the JSON that it prints.
pub fn in_browser(script: &str, arguments: &[&str]) -> serde_json::Value {
    let python = std::env::var("BROWSER_PYTHON").expect("BROWSER_PYTHON, as .ci/run sets it");
    let script = repository().join("tests/browser").join(script);
    let output = Command::new(python).arg("-B").arg(script).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}
