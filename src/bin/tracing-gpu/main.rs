//! The `tracing-gpu` command, which shows, compares and merges saved states. docs/diagnosis.md is its
//! manual.

mod arguments;
mod compare;
mod output;

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use tracing_gpu::{Gap, Merger, Summary};

use arguments::{Arguments, Command, Declared, USAGE};
use compare::compare;
use output::{FAILURE, Outcome, complain, json, print};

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
        Command::Ranks { paths, declared } => return ranks(paths, declared, is_json),
    }
    Ok(ExitCode::SUCCESS)
}

fn ranks(paths: Vec<PathBuf>, declared: Declared, is_json: bool) -> Outcome {
    let Declared { waiting_phases, stage_count, stages } = declared;
    let expected_stages = stage_count.map_or(stages.len(), |count| count as usize);
    let merger = waiting_phases.iter().fold(Merger::new(), |all, name| all.waiting_phase(name));
    let merger = stage_count.into_iter().fold(merger, Merger::stages);
    let mut merger = stages.into_iter().fold(merger, Merger::stage);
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
        let found = job.stages.len().max(1);
        if found < expected_stages {
            return Err(format!("only {found} of the {expected_stages} stages have a rank").into());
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
