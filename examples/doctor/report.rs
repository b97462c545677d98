//! The report's text, and the parts of it that another run of this program supplies.

use std::fs::File;
use std::io::{BufRead, BufReader, Write, stdout};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Instant;

use example_support::Result;

use crate::bench::{CONNECTIONS, Finding};

const MARK_WIDTH: usize = 8;
const FIGURES_AT: usize = 27;

/// Each line goes out at once, so that a driver which crashes the program still leaves a report.
pub struct Report(Option<File>);

impl Report {
    pub fn new(path: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            File::create(path).map_err(|error| format!("--report {}: {error}", path.display()))
        };
        Ok(Self(path.map(create).transpose()?))
    }

    pub fn line(&mut self, text: &str) -> Result {
        writeln!(stdout(), "{text}")?;
        Ok(self.0.iter_mut().try_for_each(|file| writeln!(file, "{text}"))?)
    }

    pub fn finding(&mut self, name: &str, finding: &Finding) -> Result {
        let (mark, figures) = match finding {
            Finding::Passed(figures) => ("ok", figures),
            Finding::Failed(figures) => ("FAILED", figures),
            Finding::Measured(figures) => ("note", figures),
            Finding::Skipped(reason) => ("SKIPPED", reason),
        };
        let figures = figures.replace('\n', &format!("\n{:FIGURES_AT$}", ""));
        self.line(&format!("{:FIGURES_AT$}{figures}", format!("{mark:MARK_WIDTH$}{name}")))
    }

    /// Adds the benchmark's rows, as far as they get by `deadline`. Returns whether they all ran.
    pub fn overhead(&mut self, ordinal: usize, deadline: Instant) -> Result<bool> {
        let mut command = again(ordinal)?;
        let mut child = command.args(["--overhead", "--brief"]).stdout(Stdio::piped()).spawn()?;
        let (output, (send, lines)) = (child.stdout.take().ok_or("no output")?, mpsc::channel());
        std::thread::spawn(move || BufReader::new(output).lines().try_for_each(|l| send.send(l)));
        loop {
            match lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Ok(row)) if row.starts_with('|') => self.line(&row)?,
                Ok(_) => {}
                Err(mpsc::RecvTimeoutError::Timeout) => break child.kill()?,
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
        }
        Ok(child.wait()?.success())
    }
}

/// The simulator, if this program is on it, comes with the environment.
pub fn again(ordinal: usize) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--device", &ordinal.to_string()]);
    Ok(command)
}

/// Runs one check in a process of its own, since CUDA reads the number of connections at its start.
pub fn with_one_connection(ordinal: usize, name: &str) -> Result<Finding> {
    let output = again(ordinal)?.args(["--only", name]).env(CONNECTIONS, "1").output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let is_first = |line: &&str| line.get(MARK_WIDTH..).is_some_and(|rest| rest.starts_with(name));
    let lines = text.lines().skip_while(|line| !is_first(line));
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let figures = Vec::from_iter(lines.iter().filter_map(|line| line.get(FIGURES_AT..))).join("\n");
    Ok(match lines.first().and_then(|line| line.split_whitespace().next()) {
        Some("ok") => Finding::Passed(figures),
        Some("FAILED") => Finding::Failed(figures),
        Some("note") => Finding::Measured(figures),
        Some(_) => Finding::Skipped(figures),
        None if output.status.code() == Some(2) => Finding::Skipped(format!(
            "a second process cannot use this GPU; run doctor with {CONNECTIONS}=1"
        )),
        None => Finding::Failed(format!("its process ended with {}", output.status)),
    })
}
