//! The `tracing-gpu` command, which shows, compares and merges saved states. docs/diagnosis.md is its
//! manual.

mod arguments;

use std::error::Error;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde::Serialize;
use tracing_gpu::{Comparison, Gap, Merger, Summary};

use arguments::{Arguments, Command, USAGE};

const REGRESSION: u8 = 1;
const FAILURE: u8 = 2;

type Outcome = Result<ExitCode, Box<dyn Error>>;

/// What `compare --json` prints.
#[derive(Serialize)]
struct Judged<'a> {
    is_regression: bool,
    slowdown: Option<f64>,
    #[serde(flatten)]
    comparison: &'a Comparison,
}

fn main() -> ExitCode {
    let arguments = arguments::parse(lexopt::Parser::from_env());
    let outcome =
        arguments.map_err(|mistake| format!("{mistake}; see --help").into()).and_then(run);
    outcome.unwrap_or_else(|error| {
        complain(error);
        ExitCode::from(FAILURE)
    })
}

fn run(Arguments { command, is_json }: Arguments) -> Outcome {
    match command {
        Command::Help => print(USAGE)?,
        Command::Version => print(concat!("tracing-gpu ", env!("CARGO_PKG_VERSION")))?,
        Command::Show(file) => {
            let summary = Summary::read(file)?;
            print(if is_json { json(&summary)? } else { summary.to_string() })?;
        }
        Command::Compare { old, new, threshold, memory_threshold } => {
            return compare(&old, &new, threshold, memory_threshold, is_json);
        }
        Command::Ranks { paths, waiting_phases } => return ranks(paths, &waiting_phases, is_json),
    }
    Ok(ExitCode::SUCCESS)
}

fn compare(
    old: &Path,
    new: &Path,
    threshold: f64,
    memory_threshold: Option<f64>,
    is_json: bool,
) -> Outcome {
    let comparison = Summary::read(old)?.compare(&Summary::read(new)?);
    let slowdown = comparison.slowdown();
    // What is used on the whole device is left out, since other processes have a part in it.
    let peaks = [comparison.peak_host_memory, comparison.peak_allocated, comparison.peak_reserved];
    let memory_growth =
        peaks.into_iter().flatten().filter_map(|peak| peak.growth()).reduce(f64::max);
    let exceeded = |what: &str, figure: Option<f64>, limit: Option<f64>| {
        let limit = limit.filter(|&limit| figure > Some(limit))?;
        Some(format!(
            "\nRegression: {what} by more than the threshold of {}%.",
            (limit * 1e6).round() / 1e4
        ))
    };
    let regressions = [
        exceeded("the new run is slower", slowdown, Some(threshold)),
        exceeded("peak memory has grown", memory_growth, memory_threshold),
    ];
    let regressions = String::from_iter(regressions.into_iter().flatten());
    let is_regression = !regressions.is_empty();
    let judged = Judged { is_regression, slowdown, comparison: &comparison };
    print(if is_json { json(&judged)? } else { format!("{comparison}{regressions}") })?;

    // A check that could not be made must not pass.
    if slowdown.is_none() {
        let lacking = if comparison.lacks_a_rate { "rate of steps" } else { "timer" };
        return Err(format!("{old:?} and {new:?} have no {lacking} in common").into());
    } else if memory_threshold.is_some() && memory_growth.is_none() {
        return Err(format!("{old:?} and {new:?} have no peak of memory in common").into());
    }
    Ok(if is_regression { ExitCode::from(REGRESSION) } else { ExitCode::SUCCESS })
}

fn ranks(paths: Vec<PathBuf>, waiting_phases: &[String], is_json: bool) -> Outcome {
    let mut merger = waiting_phases.iter().fold(Merger::new(), |all, name| all.waiting_phase(name));
    for path in paths {
        let files = files_at(&path).map_err(|cause| format!("folder {path:?}: {cause}"))?;
        merger.add_files(files);
    }
    let job = merger.finish();
    if !job.ranks.is_empty() {
        print(if is_json { json(&job)? } else { job.to_string() })?;
        if let Some(unknown) = waiting_phases.iter().find(|name| job.timer(name).is_none()) {
            return Err(format!("--waiting-phase {unknown:?}: no rank has such a timer").into());
        }
    }
    // The other ranks are still worth a report, but a script has to hear of these.
    let unreadable =
        Vec::from_iter(job.gaps.iter().filter(|gap| matches!(gap, Gap::Unreadable { .. })));
    unreadable.iter().for_each(complain);
    Ok(if unreadable.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(FAILURE) })
}

/// The file itself, or those of a folder that are not hidden, as a draft that is being saved is.
fn files_at(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files =
        path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let is_hidden =
        |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.');
    files.retain(|file| !file.is_dir() && !is_hidden(file));
    files.sort();
    if files.is_empty() { Err(io::Error::other("it has no file")) } else { Ok(files) }
}

/// JSON leaves most control characters as they are, and some of those drive a terminal.
fn json(value: &impl Serialize) -> serde_json::Result<String> {
    let escaped = |c: char| match c {
        '\u{7f}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.into(),
    };
    Ok(serde_json::to_string_pretty(value)?.chars().map(escaped).collect())
}

/// A reader that has seen enough, as `head` has, is no error.
fn print(text: impl Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

fn complain(error: impl Display) {
    // With no standard error there is only the exit code left.
    _ = writeln!(io::stderr(), "tracing-gpu: {error}");
}
