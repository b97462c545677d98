//! Gives each finished span to the application's callback, on a thread that does nothing else.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use super::labels::{LabelNames, LabelScope};
use crate::base::{Deadline, Error, Inboxes, JobThread, Notices};
use crate::stats::Row;

/// This many is twice the entries that may be pending by default, which may all resolve at once.
const MAX_WAITING: usize = 131_072;
const WAKE_AT: usize = 4096;
const CALL_EVERY: Duration = Duration::from_millis(100);

/// A span that has closed and has all its times, in seconds; for
/// [`Builder::on_resolved`](crate::Builder::on_resolved). What is unknown is `None`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ResolvedSpan {
    /// Its timer's name.
    pub name: String,
    /// The name and value of each [label](crate::Builder::label) that it or an ancestor has. No
    /// value is pooled here.
    pub labels: Vec<(String, String)>,
    /// Its duration on the host.
    pub host: f64,
    /// Its `gpu.duration`.
    pub gpu: Option<f64>,
    /// That, less the timers inside it: what it added to `gpu.time`.
    pub own_gpu: Option<f64>,
    /// Its `gpu.queue_delay`.
    pub queue_delay: Option<f64>,
    /// A request's share of its [batches](crate::share_batch).
    pub share: Option<f64>,
    /// A request's whole cost: that share, with its own GPU time and that of the spans inside it.
    pub request_gpu_time: Option<f64>,
}

impl ResolvedSpan {
    /// The value of one [label](crate::Builder::label).
    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }
}

/// A [`ResolvedSpan`] whose texts are not made yet, since that is for the callback's thread.
pub struct Resolution {
    pub row: Arc<Row>,
    pub labels: Option<Arc<LabelScope>>,
    pub host: f64,
    pub gpu: Option<f64>,
    pub own_gpu: Option<f64>,
    pub queue_delay: Option<f64>,
    pub share: Option<f64>,
    pub request_gpu_time: Option<f64>,
}

impl Resolution {
    fn into_span(self, names: &LabelNames) -> ResolvedSpan {
        let Self { row, labels, host, gpu, own_gpu, queue_delay, share, request_gpu_time } = self;
        let values = labels.map(|scope| scope.values()).unwrap_or_default();
        let labels = values.iter().map(|(at, value)| (names.0[at].to_string(), value.to_string()));
        let (name, labels) = (row.name.to_string(), labels.collect());
        ResolvedSpan { name, labels, host, gpu, own_gpu, queue_delay, share, request_gpu_time }
    }
}

#[derive(Clone)]
pub struct Callback(pub Arc<dyn Fn(&ResolvedSpan) + Send + Sync>);

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Callback")
    }
}

thread_local! {
    /// The callback's own spans are not given to it, or each call could cause the next.
    static CALLS_BACK: Cell<bool> = const { Cell::new(false) };
}

pub struct ResolvedQueue {
    queue: Inboxes<Resolution>,
    waiting: AtomicUsize,
    lost: AtomicU64,
    thread: Arc<JobThread>,
    notices: Arc<Notices>,
}

impl ResolvedQueue {
    pub fn new(notices: Arc<Notices>) -> Arc<Self> {
        let (queue, waiting, lost, thread) = Default::default();
        Arc::new(Self { queue, waiting, lost, thread, notices })
    }

    pub fn start(self: &Arc<Self>, callback: Callback, names: LabelNames) -> Result<(), Error> {
        let own = self.clone();
        self.thread.start("tgpu-resolved", move || {
            CALLS_BACK.set(true);
            own.queue.collect(|resolution| {
                let call = || callback.0(&resolution.into_span(&names));
                if own.notices.survive("callback", "on_resolved", call).is_none() {
                    own.lost.fetch_add(1, Ordering::Relaxed);
                }
                own.waiting.fetch_sub(1, Ordering::Relaxed);
            });
            Some(CALL_EVERY)
        })
    }

    /// It never waits.
    pub fn push(&self, resolution: Resolution) {
        if CALLS_BACK.get() || self.queue.is_closed() {
            return;
        }
        let waiting = self.waiting.fetch_add(1, Ordering::Relaxed);
        if waiting >= MAX_WAITING || self.queue.own().map(|mut own| own.push(resolution)).is_none()
        {
            self.waiting.fetch_sub(1, Ordering::Relaxed);
            self.lost.fetch_add(1, Ordering::Relaxed);
            self.warn_of_loss();
        } else if waiting == WAKE_AT {
            self.thread.wake();
        }
    }

    fn warn_of_loss(&self) {
        let message = "the on_resolved callback is not keeping up, and misses spans; \
                       Report::resolved_lost has how many";
        self.notices.once("callback", "slow", message);
    }

    pub fn flush(&self, deadline: Deadline) -> bool {
        self.thread.run_once_more(deadline)
    }

    /// Returns how many spans the callback did not get, or panicked at.
    pub fn stop(&self, deadline: Deadline) -> u64 {
        self.queue.close();
        self.thread.stop(deadline);
        let left = self.waiting.load(Ordering::Relaxed) as u64;
        if left > 0 {
            self.warn_of_loss();
        }
        self.lost() + left
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }
}
