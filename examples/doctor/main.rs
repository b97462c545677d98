//! Checks tracing-gpu against whatever CUDA driver it finds, and prints a report. See `--help`.

mod bench;
mod harm;
mod kernels;
mod memory;
#[cfg(target_os = "linux")]
#[path = "../../benches/overhead/suite/mod.rs"]
mod overhead;
mod recording;
mod timing;
mod verdict;

use std::io::{Write, stdout};
use std::process::ExitCode;

use bench::{Bench, Finding};
use cudarc::driver::{CudaContext, sys};
use example_support::{Result, open_device, simulator};
use lexopt::prelude::*;
use recording::Recording;

const USAGE: &str = "\
Checks tracing-gpu on this machine's GPU, in about 15 s. Attach the report to a bug ticket.

usage: doctor [--device N|sim] [--overhead [--brief]]

  --device N    CUDA's number for the GPU to check (default 0)
  --device sim  the simulated driver, which needs this repository and cargo
  --overhead    prints the benchmark's rows for this GPU instead, in about 20 minutes (Linux)
  --brief       runs each row only for a moment

It exits with 0 if no check failed, 1 if one did, and 2 if the checks could not run.";

type Check = fn(&Bench) -> Result<Finding>;

const CHECKS: [(&str, Check); 11] = [
    ("durations", timing::known_lengths),
    ("placement", timing::placement),
    ("drift", timing::drift),
    ("capture", harm::capture),
    ("pool trim", memory::pool_trim),
    ("NVML identity", memory::nvml_identity),
    ("gauges", memory::gauges),
    ("verdict", verdict::known_causes),
    ("span cost", timing::span_cost),
    ("train's kernels", kernels::against_cpu),
    // Last, to see any context that the others have caused.
    ("contexts", harm::contexts),
];

struct Options {
    ordinal: usize,
    measures_overhead: bool,
    is_brief: bool,
}

fn options() -> Result<Options> {
    let mut options = Options { ordinal: 0, measures_overhead: false, is_brief: false };
    let (mut parser, mut device) = (lexopt::Parser::from_env(), String::from("0"));
    while let Some(argument) = parser.next()? {
        match argument {
            Long("device") => device = parser.value()?.string()?,
            Long("overhead") => options.measures_overhead = true,
            Long("brief") => options.is_brief = true,
            Short('h') | Long("help") => {
                println!("{USAGE}");
                std::process::exit(0);
            }
            other => return Err(format!("{}; see --help", other.unexpected()).into()),
        }
    }
    if device == "sim" {
        return simulator::load().map(|()| options);
    }
    let ordinal = device.parse::<u16>();
    options.ordinal = ordinal
        .map_err(|_| format!("--device {device:?}: write a device's number, or sim"))?
        .into();
    Ok(options)
}

#[cfg(target_os = "linux")]
fn print_overhead(options: &Options) -> Result {
    overhead::print_rows(
        &overhead::Lab::new(overhead::Drivers::Found(options.ordinal), options.is_brief)?,
        "",
    )
}

#[cfg(not(target_os = "linux"))]
fn print_overhead(_: &Options) -> Result {
    Err("--overhead works only on Linux".into())
}

fn describe(context: &CudaContext) -> Result<String> {
    let mut cuda = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { sys::cuDriverGetVersion(&mut cuda) }.result()?;
    let driver = nvml_wrapper::Nvml::init().and_then(|nvml| nvml.sys_driver_version());
    let driver = driver.unwrap_or_else(|error| format!("unknown to NVML ({error})"));
    let (name, ordinal) = (context.name()?, context.ordinal());
    Ok(format!(
        "{name} (device {ordinal}), driver {driver}, CUDA {}.{}",
        cuda / 1000,
        cuda % 1000 / 10
    ))
}

fn run() -> Result<ExitCode> {
    #[cfg(target_os = "linux")]
    overhead::run_case_if_asked()?;
    let (options, mut out) = (options()?, stdout());
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    writeln!(out, "tracing-gpu {} on {os} {arch}", env!("CARGO_PKG_VERSION"))?;
    let recording = Recording::start()?;
    let context = match open_device(options.ordinal) {
        Ok(context) => context,
        Err(no_gpu) => {
            writeln!(
                out,
                "No check could run: {}.\nTo fix that, {}.",
                no_gpu.cause, no_gpu.remedy
            )?;
            writeln!(out, "Programs still get host times. `--device sim` checks a simulated GPU.")?;
            return Ok(ExitCode::from(2));
        }
    };
    writeln!(out, "{}", describe(&context)?)?;
    if context.name()?.starts_with("Simulated") {
        writeln!(out, "Every figure below is simulated, and says nothing about hardware.")?;
    }
    writeln!(out)?;

    if options.measures_overhead {
        drop(recording);
        return print_overhead(&options).map(|()| ExitCode::SUCCESS);
    }
    let (bench, mut failures) = (Bench::new(recording, context)?, 0);
    for (name, check) in CHECKS {
        let finding = check(&bench).unwrap_or_else(|error| Finding::Failed(error.to_string()));
        failures += usize::from(matches!(finding, Finding::Failed(_)));
        let (mark, figures) = match finding {
            Finding::Passed(figures) => ("ok", figures),
            Finding::Failed(figures) => ("FAILED", figures),
            Finding::Measured(figures) => ("note", figures),
            Finding::Skipped(reason) => ("SKIPPED", reason.into()),
        };
        writeln!(out, "{mark:<8}{name:<17}{}", figures.replace('\n', &format!("\n{:25}", "")))?;
        // So that a check that gave up half-way leaves nothing to the next.
        let _ = bench.recording.take_spans();
    }
    writeln!(out, "\n{failures} of {} checks failed.", CHECKS.len())?;
    Ok(ExitCode::from(u8::from(failures > 0)))
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("doctor: {error}");
        ExitCode::from(2)
    })
}
