//! `tracing-gpu compare`: the gate's outcome, its reasons in words, and its exit code.

use std::path::Path;
use std::process::ExitCode;

use serde::Serialize;
use tracing_gpu::{Comparison, GateOutcome, Summary};

use crate::output::{FAILURE, Outcome, REGRESSION, complain, json, print};

/// What `compare --json` prints.
#[derive(Serialize)]
struct Judged<'a> {
    outcome: GateOutcome,
    is_regression: bool,
    slowdown: Option<f64>,
    #[serde(flatten)]
    comparison: &'a Comparison,
}

pub fn compare(
    old: &Path,
    new: &Path,
    threshold: f64,
    memory_threshold: Option<f64>,
    is_json: bool,
) -> Outcome {
    let comparison = Summary::read(old)?.compare(&Summary::read(new)?);
    let of_time = comparison.outcome(threshold);
    let mut findings = vec![(of_time, time_finding(&comparison, of_time, threshold))];
    findings.extend(memory_threshold.map(|threshold| memory_finding(&comparison, threshold)));
    // A check that could not be made must not pass.
    let (outcome, code) =
        [(GateOutcome::Regression, REGRESSION), (GateOutcome::CannotTell, FAILURE)]
            .into_iter()
            .find(|(worst, _)| findings.iter().any(|(own, _)| own == worst))
            .unwrap_or((GateOutcome::NoRegression, 0));
    findings.retain(|&(own, _)| own == outcome);
    let reasons = Vec::from_iter(findings.into_iter().map(|(_, reason)| reason)).join(", and ");

    let is_regression = outcome == GateOutcome::Regression;
    if is_json {
        let slowdown = comparison.slowdown();
        print(json(&Judged { outcome, is_regression, slowdown, comparison: &comparison })?)?;
    } else {
        let heading = match outcome {
            GateOutcome::NoRegression => "No regression",
            GateOutcome::Regression => "Regression",
            _ => "Cannot tell",
        };
        print(format!("{comparison}\n{heading}: {reasons}."))?;
    }
    if outcome == GateOutcome::CannotTell {
        complain(format!("cannot tell whether {new:?} is a regression from {old:?}: {reasons}"));
    }
    Ok(ExitCode::from(code))
}

fn threshold_words(threshold: f64) -> String {
    format!("the threshold of {}%", (threshold * 1e6).round() / 1e4)
}

fn time_finding(comparison: &Comparison, outcome: GateOutcome, threshold: f64) -> String {
    let limit = threshold_words(threshold);
    match (outcome, comparison.judged) {
        (GateOutcome::NoRegression, _) => format!("the new run is within {limit}"),
        (GateOutcome::Regression, _) => format!("the new run is slower by more than {limit}"),
        (_, None) if comparison.lacks_a_rate => "they have no rate of steps in common".into(),
        (_, None) => "they have no timer in common that was called three times".into(),
        (_, Some(judged)) if (judged.least..judged.most).contains(&threshold) => {
            format!("the confidence interval includes {limit}; longer runs would narrow it")
        }
        _ => "the rate of items and the timers disagree; give both runs the same traffic".into(),
    }
}

fn memory_finding(comparison: &Comparison, threshold: f64) -> (GateOutcome, String) {
    // What is used on the whole device is left out, since other processes have a part in it.
    let peaks = [comparison.peak_host_memory, comparison.peak_allocated, comparison.peak_reserved];
    let limit = threshold_words(threshold);
    match peaks.into_iter().flatten().filter_map(|peak| peak.growth()).reduce(f64::max) {
        None => (GateOutcome::CannotTell, "they have no peak of memory in common".into()),
        Some(growth) if growth > threshold => {
            (GateOutcome::Regression, format!("peak memory has grown by more than {limit}"))
        }
        Some(_) => (GateOutcome::NoRegression, format!("peak memory is within {limit}")),
    }
}
