//! One measurement, in a process of its own.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread::sleep;
use std::time::{Duration, Instant};

use example_support::{Result, Spin, fragment_heap, open_device};
use fastrace::prelude::{LocalSpan, SpanContext};
use opentelemetry::KeyValue;
use opentelemetry::trace::{Tracer, TracerProvider};
use serde::{Deserialize, Serialize};
use tracing::{debug_span, info_span, trace_span};
use tracing_gpu::Stream;

use super::allocations;
use super::clocks::{peak_mebibytes, process_cpu, thread_cpu};
use super::subjects::{QUEUE, Running, Subject};

pub const VARIABLE: &str = "OVERHEAD_CASE";
pub const SPANS_IN_A_STEP: u64 = 20;
pub const SETTLING_TOKENS: u64 = 32;
/// Spans come in bursts with pauses between, as in a program that also does something else. On two
/// hardware threads of one core, export that overlaps a burst would be charged to it.
pub const BURST: u64 = 1000;
const PAUSE: Duration = Duration::from_millis(10);
const FLUSH_EVERY: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// Each has two fields, a number and a text. For a GPU span the number is its stream.
    HostSpans,
    GpuSpans,
    /// With each burst delivered before the next, so that no backlog builds up.
    DeliveredGpuSpans,
    DebugSpans,
    /// Entries of stored TRACE spans, in trees of ten.
    Entries,
    /// With no pause, and timed until they are delivered.
    Flood {
        on_gpu: bool,
    },
    /// Once the queue has been filled.
    Overflow,
    /// Microseconds of the host's and of the GPU's, for each span.
    Steps {
        host: u64,
        gpu: u64,
    },
    /// Host-bound tokens of 10 ms with 400 stored spans, on a simulator whose events take so many
    /// microseconds. [`SETTLING_TOKENS`] come first, and are not measured.
    Tokens {
        event: u64,
    },
    /// Steps of 2 ms on the host, beside a fragmented heap of so many bytes.
    StepsBesideHeap(usize),
    /// For so many seconds.
    Idle,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Case {
    pub subject: Subject,
    pub work: Work,
    /// For each thread.
    pub count: u64,
    pub threads: usize,
    /// `None` for the null driver, which cudarc cannot use.
    pub device: Option<usize>,
}

/// Times are nanoseconds for each unit of the count.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Figures {
    pub thread: f64,
    pub all_threads: f64,
    pub wall: f64,
    pub allocations: f64,
    pub peak: f64,
    pub peak_before: f64,
    pub counted: u64,
    pub lost: u64,
    /// These two come from the receiver.
    pub arrived: u64,
    pub timed: u64,
}

/// Does not return if this process was started for a case.
pub fn run_case_if_asked() -> Result {
    let Ok(case) = std::env::var(VARIABLE) else { return Ok(()) };
    println!("{}", serde_json::to_string(&serde_json::from_str::<Case>(&case)?.run()?)?);
    std::process::exit(0)
}

fn busy(length: Duration) {
    let began = Instant::now();
    while began.elapsed() < length {
        std::hint::spin_loop();
    }
}

impl Case {
    fn run(self) -> Result<Figures> {
        let context = self.device.map(open_device).transpose()?;
        let cuda =
            context.iter().flat_map(|context| (0..self.threads).map(|_| context.new_stream()));
        let cuda = cuda.collect::<std::result::Result<Vec<_>, _>>()?;
        let spin = context.as_ref().map(Spin::new).transpose()?;
        let peak_before = peak_mebibytes().unwrap_or(0.0);
        let running = self.subject.start()?;
        let stream = |thread: usize| match cuda.get(thread) {
            Some(stream) => Stream::new(stream),
            // SAFETY: the null driver takes any handle.
            None => unsafe { Stream::from_raw(std::ptr::without_provenance_mut(0x100 + thread)) },
        };
        let streams: Vec<_> = (0..self.threads).map(stream).collect();
        // Lets the samplers take their first reading.
        sleep(Duration::from_millis(100));
        if self.work == Work::Overflow {
            self.spans(&running, &streams[0], QUEUE as u64 * 3 / 2);
        }

        let _heap =
            fragment_heap(if let Work::StepsBesideHeap(bytes) = self.work { bytes } else { 0 });

        let (began, cpu, mut figures) = (Instant::now(), process_cpu(), Figures::default());
        match (self.work, spin.zip(cuda.first())) {
            (Work::Idle, _) => sleep(Duration::from_secs(self.count)),
            (Work::StepsBesideHeap(_), _) => (1..=self.count).for_each(|n| {
                let _step = running.step(n);
                info_span!("work").in_scope(|| busy(Duration::from_millis(2)));
            }),
            (Work::Flood { .. }, _) => self.spans(&running, &streams[0], self.count),
            (Work::Steps { host, gpu }, Some((spin, stream))) => {
                stream.context().bind_to_thread()?;
                for n in 1..=self.count {
                    let _step = running.step(n);
                    for _ in 0..SPANS_IN_A_STEP {
                        let _span = info_span!("work", gpu.stream = streams[0].id()).entered();
                        busy(Duration::from_micros(host));
                        spin.launch(stream, Duration::from_micros(gpu))?;
                    }
                }
                stream.synchronize()?;
                figures.wall = began.elapsed().as_nanos() as f64;
            }
            (Work::Tokens { .. }, Some((spin, stream))) => {
                stream.context().bind_to_thread()?;
                figures.wall =
                    self.tokens(&streams[0], || spin.launch(stream, Duration::from_micros(100)))?;
            }
            _ => [figures.thread, figures.allocations] = self.on_threads(&running, &streams)?,
        }
        if !matches!(self.work, Work::Overflow | Work::Idle) {
            running.flush();
        }
        if figures.wall == 0.0 {
            figures.wall = began.elapsed().as_nanos() as f64;
        }
        let count = self.count as f64 * self.threads as f64;
        let (all_threads, peak) = ((process_cpu() - cpu) / count, peak_mebibytes().unwrap_or(0.0));
        let (counted, lost) = running.finish();
        Ok(Figures {
            all_threads,
            wall: figures.wall / count,
            peak,
            peak_before,
            counted,
            lost,
            ..figures
        })
    }

    /// Returns their nanoseconds. As in candle's llama, no stored span is around the 25 blocks.
    fn tokens(self, stream: &Stream, launch: impl Fn() -> Result) -> Result<f64> {
        let linears = || Vec::from_iter((0..15).map(|_| trace_span!(target: "model", "linear")));
        let block = |_| (linears(), trace_span!(target: "model", "block"));
        let (blocks, mut began) = (Vec::from_iter((0..25).map(block)), Instant::now());
        for token in 0..SETTLING_TOKENS + self.count {
            if token == SETTLING_TOKENS {
                began = Instant::now();
            }
            let _token = info_span!("work", gpu.stream = stream.id()).entered();
            for (linears, block) in &blocks {
                let _block = block.enter();
                linears.iter().for_each(|own| own.in_scope(|| busy(Duration::from_nanos(26_500))));
                launch()?;
            }
        }
        Ok(began.elapsed().as_nanos() as f64)
    }

    /// The CPU time and allocations of a span, on the thread that makes it, in the median burst.
    fn on_threads(self, running: &Running, streams: &[Stream]) -> Result<[f64; 2]> {
        let together = Barrier::new(streams.len());
        let bursts = |stream| {
            let burst = |number: u64| {
                together.wait();
                let before = (thread_cpu(), allocations::so_far());
                self.spans(running, stream, BURST);
                let spent = [thread_cpu() - before.0, (allocations::so_far() - before.1) as f64];
                match self.work {
                    Work::DeliveredGpuSpans => running.flush(),
                    Work::Overflow => {}
                    _ if number.is_multiple_of(FLUSH_EVERY) => running.flush(),
                    _ => {}
                }
                // A long run compares only with itself.
                sleep(if self.count < 1_000_000 { PAUSE } else { PAUSE / 4 });
                spent
            };
            (1..=self.count / BURST).map(burst).collect::<Vec<_>>()
        };
        let all = std::thread::scope(|threads| {
            let started: Vec<_> =
                streams.iter().map(|stream| threads.spawn(|| bursts(stream))).collect();
            started
                .into_iter()
                .map(|thread| thread.join())
                .collect::<std::result::Result<Vec<_>, _>>()
        });
        let all = all.map_err(|_| "a thread panicked")?.concat();
        Ok([0, 1]
            .map(|at| super::Spread::of(all.iter().map(|spent| spent[at])).median / BURST as f64))
    }

    fn spans(self, running: &Running, stream: &Stream, count: u64) {
        let (id, phase) = (stream.id(), black_box("decode"));
        match (self.subject, running, self.work) {
            (Subject::Sdk, Running::Provider(provider), _) => {
                let tracer = provider.tracer("sdk");
                for n in 0..count as i64 {
                    let fields = [KeyValue::new("index", n), KeyValue::new("phase", phase)];
                    drop(tracer.span_builder("work").with_attributes(fields).start(&tracer));
                }
            }
            (Subject::Fastrace, ..) => {
                let root = fastrace::Span::root("root", SpanContext::random());
                let _parent = root.set_local_parent();
                for n in 0..count {
                    let fields = || [("index", n.to_string()), ("phase", phase.into())];
                    drop(LocalSpan::enter_with_local_parent("work").with_properties(fields));
                }
            }
            (.., Work::GpuSpans | Work::DeliveredGpuSpans | Work::Flood { on_gpu: true }) => {
                (0..count).for_each(|_| drop(info_span!("work", gpu.stream = id, phase).entered()));
            }
            (.., Work::DebugSpans) => {
                (0..count).for_each(|index| drop(debug_span!("work", index, phase).entered()));
            }
            (.., Work::Entries) => {
                thread_local! {
                    static STORED: [tracing::Span; 2] =
                        [trace_span!(target: "model", "work"), trace_span!(target: "model", "inner")];
                }
                STORED.with(|[outer, inner]| {
                    (0..count / 10)
                        .for_each(|_| outer.in_scope(|| (0..9).for_each(|_| drop(inner.enter()))));
                });
            }
            _ => (0..count).for_each(|index| drop(info_span!("work", index, phase).entered())),
        }
    }
}
