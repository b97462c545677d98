//! Prints the merged report of a folder of state files, one for each rank.

use std::error::Error;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use tracing_gpu::Merger;

const USAGE: &str = "usage: stragglers FOLDER [WAITING_PHASE]...";

fn run() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let folder = PathBuf::from(arguments.next().filter(|first| first != "--help").ok_or(USAGE)?);
    let mut merger =
        arguments.fold(Merger::new(), |all, name| all.waiting_phase(&name.to_string_lossy()));

    let entries = folder.read_dir().map_err(|error| format!("{folder:?}: {error}"))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.is_file());
    files.sort();
    merger.add_files(&files);

    let job = merger.finish();
    if job.ranks.is_empty() {
        let first_cause = job.gaps.first().map(|gap| format!("; {gap}")).unwrap_or_default();
        return Err(format!("{folder:?} has no state file{first_cause}").into());
    }
    Ok(writeln!(stdout(), "{job}")?)
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("stragglers: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
