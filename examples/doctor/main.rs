//! Checks tracing-gpu against whatever CUDA driver it finds, and prints a report. See `--help`.
//!
//! It is one binary, which can be copied to another machine. The checks take about a minute, and
//! `--only CHECK` runs one. It passes on the simulator, also as a MIG instance and as a Jetson.
//!
//! | Check | Passes when |
//! |---|---|
//! | durations | Kernels of known length, on created, legacy and per-thread streams, measure within 25 µs + 0.1% |
//! | placement | A `[gpu]` child ends within 400 µs of when a polling host saw the kernel end |
//! | drift | The device's clock is within 100 ppm of the host's |
//! | saturation, many streams, one connection | After 4 s of backlog on 1 or 16 streams, or with `CUDA_DEVICE_MAX_CONNECTIONS=1`, every span has a child, and 95% end within their stated error of an event of the check's own |
//! | launch queue | 1,000 spans, three times what it holds, are all timed and placed. It reports the longest block |
//! | stalled stream | During a kernel of 1.8 s, a flush and `status` return, its span is named, and another stream is timed |
//! | overlap, one-queue overlap | A span on each kernel slows two streams by at most a quarter. With one connection, a loss is only noted |
//! | short kernels | A span on each kernel of 10 µs costs the device at most 50 µs |
//! | driver calls | An entry's calls take at most 100 µs. It lists each call's cost |
//! | NVML calls | Those of each second take at most 20 ms. It lists each call's cost |
//! | capture | A global-mode capture survives our threads, its graph is unchanged and its replay is timed |
//! | capture callbacks | A global-mode capture survives an allocator's callback that reads memory, and a timed reclaim's hook that frees some |
//! | exit | `exit` with 3.5 s of spans pending keeps its status, takes at most 6 s, and delivers at least the first second's |
//! | pool trim | Reclaim returns 256 MiB that were freed into the pool |
//! | NVML identity | The span's `hw.id`, or its card under MIG, has a temperature, and the memory size that CUDA reports. A Jetson need only be known |
//! | gauges | Always; it lists every gauge that the card supplies |
//! | active, gaps; active, saturated | For kernels that fill 40% of their spans, or all, active time errs by at most a tenth of the held time. It is skipped where NVML has no samples, or other processes hide ours |
//! | active, bursts | Three lone kernels of 100 ms add up to within a quarter |
//! | verdict | Slow kernels are called GPU-bound, and a slow loader host-bound, each in the right span |
//! | span cost | Always; it reports the caller's time for a timed and for a host-only span |
//! | train's kernels | Five training steps give the CPU's parameters |
//! | contexts | Only the chosen device has a context, and a thread with none still has none |

mod active;
mod bench;
mod busy;
mod calls;
mod harm;
mod interference;
mod kernels;
mod memory;
#[cfg(target_os = "linux")]
#[path = "../../benches/overhead/suite/mod.rs"]
mod overhead;
mod recording;
mod report;
mod timing;
mod trials;
mod verdict;
mod witness;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bench::{Bench, Finding, has_one_connection};
use cudarc::driver::{CudaContext, sys};
use example_support::{NoGpu, Result, open_device, simulator};
use lexopt::prelude::*;
use recording::Recording;
use report::{Report, with_one_connection};

const USAGE: &str = "\
Checks tracing-gpu on this machine's GPU, in about a minute.

usage: doctor [--device N|sim] [--report FILE | --only CHECK | --overhead [--brief]]

  --device N     CUDA's number for the GPU to check (default 0)
  --device sim   the simulated driver, which needs this repository and cargo
  --report FILE  adds brief rows of the benchmark, within 5 minutes, and writes it all to FILE,
                 for a bug ticket
  --only CHECK   runs that check alone
  --overhead     prints the benchmark's rows for this GPU instead, in about 20 minutes (Linux)
  --brief        runs each row only for a moment

It exits with 0 if no check failed, 1 if one did, and 2 if the checks could not run.";

type Check = fn(&Bench) -> Result<Finding>;

const WITH_ONE_CONNECTION: [&str; 2] = ["one connection", "one-queue overlap"];
const REPORT_WITHIN: Duration = Duration::from_secs(285);

const CHECKS: [(&str, Check); 26] = [
    ("durations", timing::known_lengths),
    ("placement", timing::placement),
    ("drift", timing::drift),
    ("saturation", busy::one_stream),
    ("many streams", busy::many_streams),
    (WITH_ONE_CONNECTION[0], busy::one_stream),
    ("launch queue", busy::full_launch_queue),
    ("stalled stream", busy::stalled_stream),
    ("overlap", interference::overlap),
    (WITH_ONE_CONNECTION[1], interference::overlap),
    ("short kernels", interference::short_kernels),
    ("driver calls", calls::driver),
    ("NVML calls", calls::nvml),
    ("capture", harm::capture),
    ("capture callbacks", trials::capture),
    ("exit", trials::exit),
    ("pool trim", memory::pool_trim),
    ("NVML identity", memory::nvml_identity),
    ("gauges", memory::gauges),
    ("active, gaps", active::with_gaps),
    ("active, bursts", active::in_bursts),
    ("active, saturated", active::saturated),
    ("verdict", verdict::known_causes),
    ("span cost", timing::span_cost),
    ("train's kernels", kernels::against_cpu),
    // Last, to see any context that the others have caused.
    ("contexts", harm::contexts),
];

#[derive(Default)]
struct Options {
    ordinal: usize,
    report: Option<PathBuf>,
    only: Option<String>,
    measures_overhead: bool,
    is_brief: bool,
}

fn options() -> Result<Options> {
    let mut options = Options::default();
    let (mut parser, mut device) = (lexopt::Parser::from_env(), String::from("0"));
    while let Some(argument) = parser.next()? {
        match argument {
            Long("device") => device = parser.value()?.string()?,
            Long("report") => options.report = Some(parser.value()?.into()),
            Long("only") => options.only = Some(parser.value()?.string()?),
            Long("overhead") => options.measures_overhead = true,
            Long("brief") => options.is_brief = true,
            Short('h') | Long("help") => {
                println!("{USAGE}");
                std::process::exit(0);
            }
            other => return Err(format!("{}; see --help", other.unexpected()).into()),
        }
    }
    let names = CHECKS.map(|(name, _)| name);
    if let Some(only) = options.only.as_deref().filter(|only| !names.contains(only)) {
        return Err(format!("--only {only:?}: write one of: {}", names.join(", ")).into());
    }
    if options.measures_overhead && (options.report.is_some() || options.only.is_some()) {
        return Err("--overhead goes with neither --report, which has its rows, nor --only".into());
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

/// The variables that change how CUDA runs work. None of them holds a secret.
fn cuda_variables() -> impl Iterator<Item = String> {
    let names = [
        bench::CONNECTIONS,
        "CUDA_VISIBLE_DEVICES",
        "CUDA_LAUNCH_BLOCKING",
        "CUDA_MODULE_LOADING",
        "CUDA_SIM",
    ];
    names.into_iter().filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)))
}

/// Returns how many checks ran, and how many of them failed.
fn run_checks(bench: &Bench, options: &Options, report: &mut Report) -> Result<(usize, usize)> {
    let (mut count, mut failures) = (0, 0);
    for (name, check) in CHECKS {
        if options.only.as_ref().is_some_and(|only| only != name) {
            continue;
        }
        let finding = if WITH_ONE_CONNECTION.contains(&name) && !has_one_connection() {
            with_one_connection(options.ordinal, name)
        } else {
            check(bench)
        };
        let finding = finding.unwrap_or_else(|error| Finding::Failed(error.to_string()));
        count += 1;
        failures += usize::from(matches!(finding, Finding::Failed(_)));
        report.finding(name, &finding)?;
        // So that a check that gave up half-way leaves nothing to the next.
        let _ = bench.recording.take_spans();
    }
    Ok((count, failures))
}

fn run() -> Result<ExitCode> {
    #[cfg(target_os = "linux")]
    overhead::run_case_if_asked()?;
    let (options, began) = (options()?, Instant::now());
    trials::run_if_asked(options.ordinal)?;
    let mut report = Report::new(options.report.as_deref())?;
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    report.line(&format!("tracing-gpu {} on {os} {arch}", env!("CARGO_PKG_VERSION")))?;
    cuda_variables().try_for_each(|variable| report.line(&variable))?;
    let recording = Recording::start()?;
    let context = match open_device(options.ordinal) {
        Ok(context) => context,
        Err(NoGpu { cause, remedy }) => {
            report.line(&format!("No check could run: {cause}.\nTo fix that, {remedy}."))?;
            report.line("Programs still get host times. `--device sim` checks a simulated GPU.")?;
            return Ok(ExitCode::from(2));
        }
    };
    report.line(&describe(&context)?)?;
    if context.name()?.starts_with("Simulated") {
        report.line("Every figure below is simulated, and says nothing about hardware.")?;
    }
    report.line("")?;

    if options.measures_overhead {
        drop(recording);
        return print_overhead(&options).map(|()| ExitCode::SUCCESS);
    }
    let (mut count, mut failures) =
        run_checks(&Bench::new(recording, context)?, &options, &mut report)?;
    if options.report.is_some() && cfg!(target_os = "linux") {
        report.line("\nOne brief round of each row, so a narrow miss means nothing:\n")?;
        count += 1;
        if !report.overhead(options.ordinal, began + REPORT_WITHIN)? {
            failures += 1;
            let cause = "a row failed or ran out of time; `--overhead --brief` says why";
            report.finding("overhead", &Finding::Failed(cause.into()))?;
        }
    }
    report.line(&format!("\n{failures} of {count} checks failed."))?;
    Ok(ExitCode::from(u8::from(failures > 0)))
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("doctor: {error}");
        ExitCode::from(2)
    })
}
