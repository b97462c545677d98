//! The thread that prefills each new request, and decodes all running ones together.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream};
use example_support::{Result, Spin};
use tokio::sync::mpsc::UnboundedSender;
use tracing::{Span, info_span};
use tracing_gpu::{Handle, Stream, share_batch};

const PREFILL_FOR_EACH_TOKEN: Duration = Duration::from_millis(2);
const DECODE: Duration = Duration::from_millis(40);
const MAX_BATCH: usize = 8;

pub struct Job {
    pub request: Span,
    /// These two are never entered, so each lasts until it is dropped.
    pub queued: Option<Span>,
    pub first_token: Option<Span>,
    pub prompt: u32,
    pub tokens: u32,
    pub reply: UnboundedSender<String>,
}

/// A batch that is on the GPU, with who gets its tokens.
struct Launched {
    done: CudaEvent,
    replies: Vec<(UnboundedSender<String>, Option<Span>)>,
}

pub struct Scheduler {
    stream: Arc<CudaStream>,
    gpu: Stream,
    model: Spin,
    decode: CudaGraph,
    telemetry: Handle,
}

impl Scheduler {
    pub fn new(stream: Arc<CudaStream>, telemetry: Handle) -> Result<Self> {
        let (gpu, model) = (Stream::new(&stream).named("model"), Spin::new(stream.context())?);
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        model.launch(&stream, DECODE)?;
        let decode =
            stream.end_capture(CUgraphInstantiate_flags(0))?.ok_or("the graph is empty")?;
        Ok(Self { stream, gpu, model, decode, telemetry })
    }

    /// It returns once every sender has been dropped.
    pub fn run(&self, jobs: &Receiver<Job>) -> Result {
        let (mut running, mut in_flight) = (Vec::<Job>::new(), None::<Launched>);
        loop {
            let mut first = None;
            if running.is_empty() && in_flight.is_none() {
                // It waits outside any GPU span, which would count the wait as the stream's time.
                let Ok(job) = jobs.recv() else { return Ok(()) };
                first = Some(job);
            }
            for mut job in first.into_iter().chain(jobs.try_iter()).take(MAX_BATCH - running.len())
            {
                self.prefill(&mut job)?;
                running.push(job);
            }
            // The next batch is launched before the last is waited for, so the GPU never runs dry.
            let next = (!running.is_empty()).then(|| self.decode(&mut running)).transpose()?;
            if let Some(Launched { done, replies }) = std::mem::replace(&mut in_flight, next) {
                done.synchronize()?;
                let size = replies.len();
                self.telemetry.add_items(size as u64);
                for (reply, first_token) in replies {
                    // The client may have gone.
                    _ = reply.send(format!("token from a batch of {size}\n"));
                    drop(first_token);
                }
            }
        }
    }

    fn prefill(&self, job: &mut Job) -> Result {
        drop(job.queued.take());
        let prefill = info_span!(parent: &job.request, "prefill", gpu.stream = self.gpu.id());
        prefill.in_scope(|| self.model.launch(&self.stream, PREFILL_FOR_EACH_TOKEN * job.prompt))
    }

    fn decode(&self, running: &mut Vec<Job>) -> Result<Launched> {
        let batch = info_span!(parent: None, "decode", gpu.stream = self.gpu.id());
        share_batch(&batch, running.iter().map(|job| (&job.request, 1)));
        batch.in_scope(|| self.decode.launch())?;

        let reply = |job: &mut Job| (job.reply.clone(), job.first_token.take());
        let replies = running.iter_mut().map(reply).collect();
        running.retain_mut(|job| {
            job.tokens -= 1;
            job.tokens > 0 && !job.reply.is_closed()
        });
        Ok(Launched { done: self.stream.record_event(None)?, replies })
    }
}
