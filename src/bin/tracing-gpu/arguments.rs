//! The command line.

use std::path::PathBuf;

use lexopt::Arg::{Long, Short, Value};
use lexopt::Parser;

pub const USAGE: &str = "\
Reads the state files that tracing-gpu's save_state writes.

usage: tracing-gpu show FILE
       tracing-gpu compare OLD NEW [--threshold PERCENT] [--memory-threshold PERCENT]
       tracing-gpu ranks FILE_OR_FOLDER... [--waiting-phase NAME]... [--stages N | --stage RANKS...]

  show      prints a run's summary and verdict
  compare   prints what changed between two runs
  ranks     merges the ranks of a job, and says which of them the others wait for

  --json                      prints JSON in place of text
  --threshold PERCENT         compare fails if NEW is slower by more than this; the default is 5
  --memory-threshold PERCENT  it also fails if a peak of this process's memory grew by more
  --waiting-phase NAME        a timer in which ranks wait for each other
  --stages N                  the job is a pipeline of N equal blocks of consecutive ranks
  --stage RANKS               the ranks of the next stage, as in 0-3,8; by default their timers say
  --help, --version

The exit code is 1 if compare finds a regression, 2 if it cannot tell or for an error, and otherwise 0.";

const DEFAULT_THRESHOLD: f64 = 0.05;
/// A range of ranks is spelt out as a list.
const MAX_RANK: u32 = 1 << 20;

pub enum Command {
    Help,
    Version,
    Show(PathBuf),
    /// The thresholds are fractions.
    Compare {
        old: PathBuf,
        new: PathBuf,
        threshold: f64,
        memory_threshold: Option<f64>,
    },
    Ranks {
        paths: Vec<PathBuf>,
        declared: Declared,
    },
}

/// What the user says of a job.
#[derive(Default, PartialEq)]
pub struct Declared {
    pub waiting_phases: Vec<String>,
    pub stage_count: Option<u32>,
    pub stages: Vec<Vec<u32>>,
}

pub struct Arguments {
    pub command: Command,
    pub is_json: bool,
}

fn value_of(option: &str, parser: &mut Parser) -> Result<String, String> {
    let value = parser.value().map_err(|_| format!("{option} needs a value"))?;
    Ok(value.to_string_lossy().into_owned())
}

fn percentage(option: &str, parser: &mut Parser) -> Result<f64, String> {
    let value = value_of(option, parser)?;
    let number = value.trim().trim_end_matches('%').trim_end().parse::<f64>().ok();
    let fraction = number.filter(|number| (0.0..f64::INFINITY).contains(number)).map(|n| n / 100.0);
    fraction.ok_or_else(|| format!("{option} {value:?} is no percentage; write it as in 5 or 2.5%"))
}

fn stage_count(parser: &mut Parser) -> Result<u32, String> {
    let value = value_of("--stages", parser)?;
    let count = value.trim().parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| format!("--stages {value:?} is no number of stages; write it as in 4"))
}

fn stage(parser: &mut Parser) -> Result<Vec<u32>, String> {
    let value = value_of("--stage", parser)?;
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last <= MAX_RANK).then_some(first..=last)
    };
    let ranges: Option<Vec<_>> = value.split(',').map(range).collect();
    let ranks = ranges.map(|ranges| ranges.into_iter().flatten().collect());
    ranks.ok_or_else(|| format!("--stage {value:?} is no list of ranks; write it as in 0-3,8"))
}

pub fn parse(mut parser: Parser) -> Result<Arguments, String> {
    let (mut words, mut is_json, mut declared) = (Vec::new(), false, Declared::default());
    let (mut threshold, mut memory_threshold) = (None, None);
    while let Some(argument) = parser.next().map_err(|mistake| mistake.to_string())? {
        match argument {
            Long("help") | Short('h') => return Ok(Arguments { command: Command::Help, is_json }),
            Long("version") | Short('V') => {
                return Ok(Arguments { command: Command::Version, is_json });
            }
            Long("json") => is_json = true,
            Long("threshold") => threshold = Some(percentage("--threshold", &mut parser)?),
            Long("memory-threshold") => {
                memory_threshold = Some(percentage("--memory-threshold", &mut parser)?)
            }
            Long("waiting-phase") => {
                declared.waiting_phases.push(value_of("--waiting-phase", &mut parser)?)
            }
            Long("stages") => declared.stage_count = Some(stage_count(&mut parser)?),
            Long("stage") => declared.stages.push(stage(&mut parser)?),
            Long(name) => return Err(format!("there is no option {:?}", format!("--{name}"))),
            Short(letter) => return Err(format!("there is no option {:?}", format!("-{letter}"))),
            Value(word) => words.push(PathBuf::from(word)),
        }
    }
    let (name, paths) = words.split_first().ok_or("say what to do: show, compare or ranks")?;
    let name = name.to_string_lossy();
    let command = match (&*name, paths) {
        ("help", _) => Command::Help,
        ("show", [file]) => Command::Show(file.clone()),
        ("show", _) => return Err("show takes one file".into()),
        ("compare", [old, new]) => Command::Compare {
            old: old.clone(),
            new: new.clone(),
            threshold: threshold.take().unwrap_or(DEFAULT_THRESHOLD),
            memory_threshold: memory_threshold.take(),
        },
        ("compare", _) => return Err("compare takes two files, the old and the new".into()),
        ("ranks", []) => return Err("ranks takes the ranks' files, or their folder".into()),
        ("ranks", _) if declared.stage_count.is_some() && !declared.stages.is_empty() => {
            return Err("give either --stages or --stage".into());
        }
        ("ranks", paths) => {
            Command::Ranks { paths: paths.to_vec(), declared: std::mem::take(&mut declared) }
        }
        _ => return Err(format!("there is no command {name:?}; use show, compare or ranks")),
    };
    if threshold.or(memory_threshold).is_some() {
        return Err("only compare takes a threshold".into());
    } else if declared != Declared::default() {
        return Err("only ranks takes --waiting-phase, --stages and --stage".into());
    }
    Ok(Arguments { command, is_json })
}
