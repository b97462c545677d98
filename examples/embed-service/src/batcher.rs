//! The thread that runs concurrent requests through the model together.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tracing::{Span, info_span};

use crate::Result;
use crate::model::{Embedding, Model, Tokens};

/// In a batch, and so in a request.
pub const MAX_TEXTS: usize = 32;
const MAX_WAITING: usize = 1024;

pub struct Job {
    pub texts: Vec<Tokens>,
    pub request: Span,
    pub reply: oneshot::Sender<std::result::Result<Vec<Embedding>, String>>,
}

/// The thread ends once every sender has been dropped.
pub fn start(model: Arc<Model>, wait: Duration) -> Result<(SyncSender<Job>, JoinHandle<()>)> {
    let (queue, jobs) = mpsc::sync_channel::<Job>(MAX_WAITING);
    let thread = thread::Builder::new().name("batcher".into()).spawn(move || {
        let mut left_over = None;
        while let Some(first) = left_over.take().or_else(|| jobs.recv().ok()) {
            let (due, mut texts, mut batch) =
                (Instant::now() + wait, first.texts.len(), vec![first]);
            while texts < MAX_TEXTS
                && let Ok(job) = jobs.recv_timeout(due.saturating_duration_since(Instant::now()))
            {
                texts += job.texts.len();
                if texts > MAX_TEXTS { left_over = Some(job) } else { batch.push(job) }
            }
            run(&model, batch);
        }
    })?;
    Ok((queue, thread))
}

fn run(model: &Model, jobs: Vec<Job>) {
    let texts: Vec<&Tokens> = jobs.iter().flat_map(|job| &job.texts).collect();
    let batch = info_span!("batch", gpu.stream = model.stream.id(), texts = texts.len());
    let tokens = |job: &Job| job.texts.iter().map(|text| text.len() as u64).sum();
    tracing_gpu::share_batch(&batch, jobs.iter().map(|job| (&job.request, tokens(job))));
    let embeddings = batch.in_scope(|| {
        model.embed(&texts).inspect_err(|error| tracing::error!(%error, "the model failed"))
    });

    let mut embeddings = embeddings.map(Vec::into_iter);
    for Job { texts, reply, .. } in jobs {
        let own = embeddings.as_mut().map(|all| all.take(texts.len()).collect());
        // The client may have gone.
        _ = reply.send(own.map_err(|error| error.to_string()));
    }
}
