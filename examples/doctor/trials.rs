//! Do a capture beside our callbacks, and an exit with spans pending, go well?
//!
//! Each is tried in a process of its own, since it needs other settings and may end in a crash. That
//! process prints what it sees, and this one judges it.

use std::io::{BufRead, BufReader};
use std::process::{ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, DriverError, result, sys};
use example_support::{Result, Spin, open_device};
use opentelemetry::Context;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{Span, SpanData, SpanProcessor};
use tracing::info_span;
use tracing_gpu::{Builder, Stream, Telemetry};

use crate::bench::{Bench, Finding};
use crate::recording::{gpu_seconds, subscribe};
use crate::report::again;

const TRIAL: &str = "DOCTOR_TRIAL";
/// The status of a trial that could not open the GPU.
const NO_GPU: i32 = 6;
const HANG: Duration = Duration::from_secs(30);

const NVML_STARTS_WITHIN: Duration = Duration::from_secs(3);
/// Neither success nor any failure of `doctor`'s own has this status.
const EXIT_STATUS: i32 = 7;
const KERNEL: Duration = Duration::from_millis(100);
/// An exit gives the device about half of its 3 s. So these get their times, and the last of the rest
/// are still running as the driver tears itself down.
const SPANS_DUE: usize = 10;
const SPANS: usize = 35;
/// The driver's own teardown may wait for those kernels.
const EXIT_WITHIN: Duration = Duration::from_secs(6);

/// Runs the trial for which this process was started, if it was, and then exits.
pub fn run_if_asked(ordinal: usize) -> Result {
    let Ok(trial) = std::env::var(TRIAL) else { return Ok(()) };
    let builder = tracing_gpu::builder().time_one_in(1).nvml(true);
    match &*trial {
        "capture" => try_capture(builder, ordinal)?,
        "exit" => try_exit(builder, ordinal)?,
        _ => return Err(format!("{TRIAL} is for doctor's own use; unset it").into()),
    }
    std::process::exit(0)
}

/// Prints the GPU time of each span that is delivered with one.
#[derive(Debug)]
struct Printer;

impl SpanProcessor for Printer {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        if let ("pending", Ok(seconds)) = (&*span.name, gpu_seconds(&span)) {
            println!("timed: {seconds}");
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

/// Telemetry starts before CUDA, as in most programs, so the driver's exit handler is the later one.
fn start(builder: Builder, ordinal: usize) -> Result<(Telemetry, Arc<CudaContext>)> {
    let (telemetry, parts) = builder.build_parts()?;
    subscribe(&parts, Printer)?;
    Ok((telemetry, open_device(ordinal).unwrap_or_else(|_| std::process::exit(NO_GPU))))
}

/// What a trial's process printed, and how it ended.
struct Trial {
    lines: Vec<(Instant, String)>,
    status: ExitStatus,
}

impl Trial {
    /// Returns `None` if a second process cannot use the GPU.
    fn run(bench: &Bench, name: &str) -> Result<Option<Self>> {
        let mut command = again(bench.context.ordinal())?;
        let mut child = command.env(TRIAL, name).stdout(Stdio::piped()).spawn()?;
        let (output, (send, printed)) = (child.stdout.take().ok_or("no output")?, mpsc::channel());
        std::thread::spawn(move || BufReader::new(output).lines().try_for_each(|l| send.send(l)));
        let (deadline, mut lines) = (Instant::now() + HANG, Vec::new());
        loop {
            match printed.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => lines.push((Instant::now(), line?)),
                Err(mpsc::RecvTimeoutError::Timeout) => break child.kill()?,
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
        }
        let status = child.wait()?;
        Ok((status.code() != Some(NO_GPU)).then_some(Self { lines, status }))
    }

    /// When each line that begins with `label` came, and the rest of it.
    fn after<'a>(&'a self, label: &'a str) -> impl Iterator<Item = (Instant, &'a str)> {
        self.lines.iter().filter_map(move |(at, line)| Some((*at, line.strip_prefix(label)?)))
    }
}

fn exclusive() -> Result<Finding> {
    Ok(Finding::Skipped("a second process cannot use this GPU".into()))
}

/// A callback's calls that have worked, and those that have failed.
#[derive(Default)]
struct Calls([AtomicU32; 2]);

impl Calls {
    fn count(&self, outcome: std::result::Result<(), DriverError>) {
        self.0[usize::from(outcome.is_err())].fetch_add(1, Relaxed);
    }

    fn read(&self) -> [u32; 2] {
        self.0.each_ref().map(|count| count.load(Relaxed))
    }
}

/// The callbacks make the calls that an allocator's would, which a global capture forbids to a thread
/// that is not in relaxed mode.
fn try_capture(builder: Builder, ordinal: usize) -> Result {
    let (telemetry, context) = start(builder.reclaim_interval(Duration::from_millis(50)), ordinal)?;
    // A reclaim would wait for a capture on a stream that it knows of, so only another is wrapped.
    let (stream, spin) = (context.new_stream()?, Spin::new(&context)?);
    let _known = Stream::new(&context.new_stream()?);
    let [reader, hook] = [(); 2].map(|()| Arc::<Calls>::default());

    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    spin.launch(&stream, Duration::from_millis(1))?;
    let (own, calls) = (context.clone(), reader.clone());
    telemetry.add_allocator("doctor", ordinal, move |_| {
        calls.count(own.bind_to_thread().and_then(|()| result::mem_get_info().map(drop)));
    });
    let (own, calls) = (context.clone(), hook.clone());
    telemetry.on_reclaim("doctor", move || {
        // SAFETY: the memory is freed once, and never used.
        let cycle =
            |()| unsafe { result::malloc_sync(1 << 20).and_then(|at| result::free_sync(at)) };
        calls.count(own.bind_to_thread().and_then(cycle));
        None
    });
    let began = Instant::now();
    while [reader.read(), hook.read()].contains(&[0; 2]) && began.elapsed() < HANG / 3 {
        std::thread::sleep(Duration::from_millis(20));
    }
    let ([read, unread], [freed, unfreed]) = (reader.read(), hook.read());
    let replay = || -> Result {
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0))?.ok_or("no graph")?;
        graph.launch()?;
        Ok(stream.synchronize()?)
    };
    let replayed = replay();
    let failed = unread + unfreed;
    let is_sound = replayed.is_ok() && read > 0 && freed > 0 && failed == 0;
    println!(
        "{}an allocator's callback ran {read} times and a reclaim's hook {freed}, and {failed} more \
         failed; the graph {}",
        if is_sound { "passed: " } else { "failed: " },
        replayed.map_or_else(|error| format!("is lost: {error}"), |()| "ran".into())
    );
    Ok(())
}

pub fn capture(bench: &Bench) -> Result<Finding> {
    let Some(trial) = Trial::run(bench, "capture")? else { return exclusive() };
    let figures = |label| trial.after(label).next().map(|(_, figures)| figures.to_owned());
    Ok(match (figures("passed: "), figures("failed: ")) {
        (Some(figures), _) if trial.status.success() => Finding::Passed(figures),
        (_, Some(figures)) => Finding::Failed(figures),
        _ => Finding::Failed(format!("its process ended with {}", trial.status)),
    })
}

fn try_exit(builder: Builder, ordinal: usize) -> Result {
    let (telemetry, context) = start(builder, ordinal)?;
    let (stream, spin) = (context.new_stream()?, Spin::new(&context)?);
    let gpu = Stream::new(&stream);
    // NVML's start registers our exit handler again. In a real program that is long before the last launch,
    // and if it came later here, it would hide a handler that the launches register.
    let began = Instant::now();
    let has_nvml = || telemetry.summary().devices.iter().any(|card| card.temperature.is_some());
    while !has_nvml() && began.elapsed() < NVML_STARTS_WITHIN {
        std::thread::sleep(Duration::from_millis(20));
    }
    for _ in 0..SPANS {
        info_span!("pending", gpu.stream = gpu.id()).in_scope(|| spin.launch(&stream, KERNEL))?;
    }
    println!("exiting");
    std::process::exit(EXIT_STATUS)
}

pub fn exit(bench: &Bench) -> Result<Finding> {
    let Some(trial) = Trial::run(bench, "exit")? else { return exclusive() };
    let status = trial.status;
    let exited = trial.after("exiting").next();
    let took = exited.ok_or_else(|| format!("its process ended early, with {status}"))?.0.elapsed();
    let seconds = trial.after("timed: ").filter_map(|(_, seconds)| seconds.parse::<f64>().ok());
    let timed = seconds.filter(|&seconds| seconds >= KERNEL.as_secs_f64() * 0.99).count();
    Finding::of(
        status.code() == Some(EXIT_STATUS) && timed >= SPANS_DUE && took <= EXIT_WITHIN,
        format!(
            "exit({EXIT_STATUS}) ended with {status} after {:.1} s ({} allowed)\n\
             {timed} of {SPANS} pending spans of 100 ms came with their times ({SPANS_DUE} needed)",
            took.as_secs_f64(),
            EXIT_WITHIN.as_secs()
        ),
    )
}
