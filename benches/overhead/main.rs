//! What tracing-gpu costs, beside its peers. docs/performance.md has the main rows.
//!
//! `cargo bench --bench overhead [-- WORD]` runs the rows whose titles have that word. With
//! `-- --brief` it only shows that it still runs.
//!
//! A whole run takes about 40 minutes. The groups are `exported`, `trace_ids`, `timer`, `adopted`,
//! `steps`, `tokens`, `reclaim`, `threads`, `burst`, `receiver`, `idle`, `long`, `reference` and
//! `embed-service`, which downloads its model.
//!
//! The *Floor* rows show what is spent before any work of ours.
//!
//! - *Stock* is tracing-opentelemetry 0.34 with the batch processor and OTLP/HTTP exporter of
//!   OpenTelemetry 0.33. It exports the attributes that we do, and has our queue size, except in
//!   the burst, where it has its default of 2,048. The other peers are tracing-timing 0.7 and
//!   fastrace 0.7.
//! - Each measurement is a process of its own. A round runs every side once, in rotating order.
//!   There are 7 rounds: 5 for tokens, 3 for reclaim, the slow receiver, idling and the long runs, and 13
//!   for the service, which has 16 clients. A ratio is the median of the rounds' own ratios,
//!   with the least and the greatest.
//! - Spans have two fields and come in bursts of 1,000 with pauses between. The cost on a span's
//!   own thread is that thread's CPU time in the median burst.
//! - Every run fails unless its spans reached a receiver on loopback, or its statistics counted
//!   them.
//! - We are set up by `init`, but for the rows with `build_parts` and with `trace_ids`. In the
//!   latter our layer comes after the stock one.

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
