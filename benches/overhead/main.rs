//! What tracing-gpu costs, beside its peers. docs/performance.md explains each row.
//!
//! `cargo bench --bench overhead [-- WORD]` runs the rows whose titles have that word. With
//! `-- --brief` it only shows that it still runs.

mod service;
mod suite;

use std::path::{Path, PathBuf};
use std::process::Command;

use example_support::{Result, simulator};
use suite::{Drivers, Lab};

/// Builds a package in release mode, and returns the folder that it is in.
fn build(package: &str, target: &Path) -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    // Cargo sets these for benchmarks, and ring's build script runs again whenever they change.
    for (name, _) in std::env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo.args(["build", "--release", "--quiet", "--package", package, "--target-dir"]).arg(target);
    if !cargo.current_dir(env!("CARGO_MANIFEST_DIR")).status()?.success() {
        return Err(format!("{package} did not build").into());
    }
    Ok(target.join("release"))
}

fn main() -> Result {
    suite::run_case_if_asked()?;
    let is_brief = std::env::args().any(|argument| argument == "--brief");
    let word = std::env::args().skip(1).find(|a| !a.starts_with("--")).unwrap_or_default();

    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let null = build("null-driver", &scratch.join("null-driver"))?;
    std::fs::copy(null.join("libnull_driver.so"), null.join("libcuda.so.1"))?;
    let lab = Lab::new(Drivers::Made { null, simulator: simulator::build(None)? }, is_brief)?;
    suite::print_rows(&lab, &word)?;
    if service::TITLE.contains(&word) {
        service::compare(
            &lab,
            &build("embed-service", &scratch.join(".."))?.join("embed-service"),
        )?;
    }
    Ok(())
}
