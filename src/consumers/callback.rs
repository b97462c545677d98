//! Gives each finished span to the application's callback, on a thread that does nothing else.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::base::{Deadline, Error, Loss, Notices, Queue, Weigh};
use crate::records::{Consumer, FinishedSpan};
use crate::usage::{LabelNames, LabelScope};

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
    /// The id of its trace, if it is sampled and so can be found in your backend.
    ///
    /// `TraceId::from_bytes` takes this in any release of OpenTelemetry, and
    /// `format!("{:032x}", u128::from_be_bytes(id))` is how backends spell it. With
    /// [`trace_ids`](crate::Builder::trace_ids), only a span that has a `[gpu]` child has its ids.
    pub trace_id: Option<[u8; 16]>,
    /// Its own id in that trace, likewise.
    pub span_id: Option<[u8; 8]>,
    /// The name and value of each [label](crate::Builder::label) that it or an ancestor has. No
    /// value is pooled here.
    pub labels: Vec<(String, String)>,
    /// Its duration on the host.
    pub host: f64,
    /// Its `gpu.duration`.
    pub gpu: Option<f64>,
    /// The part of that which is its alone: less the timers inside it, and the time for which it shared
    /// its stream with another thread's.
    pub own_gpu: Option<f64>,
    /// Its `gpu.queue_delay`.
    pub queue_delay: Option<f64>,
    /// A request's share of its [batches](crate::share_batch).
    pub share: Option<f64>,
    /// A request's whole cost: that share, with the time for which it and the spans inside it held a
    /// stream. **To bill, add this up over every span that has it.** No second is in two requests' costs.
    ///
    /// | A span is a request if | Unless |
    /// |---|---|
    /// | It is given to [`share_batch`](crate::share_batch) | |
    /// | It is named `request`, or its `otel.kind` is `server` or `consumer` | A span around it is such a one, is a batch or has been in one |
    /// | It is the first with a [label](crate::Builder::label)'s field, or is made with a value that it would not inherit | It is inside a batch, a span that has been in one, or a labelled span that is, or is inside, one of the row above |
    /// | It is a root | It has a `gpu.stream`, or is in a step |
    ///
    /// Work goes to the nearest request around it, or is divided by the nearest batch. Time in which
    /// two requests had spans open on one stream is in neither's cost, even if their labels are equal.
    pub request_gpu_time: Option<f64>,
    /// Those two count the spans that [`time_one_in`](crate::Builder::time_one_in) left out at the recent
    /// mean of their names.
    pub is_estimate: bool,
    /// It is a request that was still open at shutdown, with the cost that it had by then.
    pub is_unfinished: bool,
}

impl ResolvedSpan {
    /// The value of one [label](crate::Builder::label).
    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }
}

/// A span whose texts are yet to be made, which is work for the callback's thread.
struct Unnamed {
    name: Arc<str>,
    labels: Option<Arc<LabelScope>>,
    span: ResolvedSpan,
}

impl Weigh for Unnamed {}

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

pub struct CallbackConsumer {
    callback: Callback,
    labels: LabelNames,
    queue: Queue<Unnamed>,
    is_calling: AtomicBool,
    notices: Arc<Notices>,
}

impl CallbackConsumer {
    pub fn new(callback: Callback, labels: LabelNames, notices: Arc<Notices>) -> Self {
        let queue = Queue::new(MAX_WAITING, 0, WAKE_AT);
        Self { callback, labels, queue, is_calling: AtomicBool::new(false), notices }
    }

    pub fn start(self: &Arc<Self>) -> Result<(), Error> {
        let own = self.clone();
        self.queue.start("tgpu-resolved", move || {
            CALLS_BACK.set(true);
            own.queue.take_one_by_one().for_each(|span| own.call_back(span));
            Some(CALL_EVERY)
        })
    }

    fn call_back(&self, Unnamed { name, labels, span }: Unnamed) {
        let values = labels.map(|scope| scope.values()).unwrap_or_default();
        let labels =
            values.iter().map(|(at, value)| (self.labels.0[at].to_string(), value.to_string()));
        let span = ResolvedSpan { name: name.to_string(), labels: labels.collect(), ..span };
        self.is_calling.store(true, Ordering::Relaxed);
        if self.notices.catch_panic("callback", "on_resolved", || self.callback.0(&span)).is_none()
        {
            self.queue.lost().add(Loss::Rejected, 1);
        }
        self.is_calling.store(false, Ordering::Relaxed);
    }

    fn warn_of_loss(&self) {
        let message = "the on_resolved callback is not keeping up, and misses spans; \
                       Report::resolved_lost has how many";
        self.notices.once("callback", "slow", message);
    }

    /// Ends the thread. Returns how many spans the callback did not get, panicked at or hangs in.
    pub fn join(&self, deadline: Deadline) -> u64 {
        self.queue.stop(deadline);
        let (had_more, hangs) = (self.queue.discard(), self.is_calling.load(Ordering::Relaxed));
        if had_more || hangs {
            self.warn_of_loss();
        }
        self.lost() + u64::from(hangs)
    }

    pub fn lost(&self) -> u64 {
        self.queue.lost().total()
    }
}

impl Consumer for CallbackConsumer {
    fn take_complete_span(&self, finished: &FinishedSpan) {
        if CALLS_BACK.get() || self.queue.is_closed() {
            return;
        }
        let span = ResolvedSpan {
            name: String::new(),
            trace_id: finished.ids.map(|(trace, _)| trace.to_bytes()),
            span_id: finished.ids.map(|(_, span)| span.to_bytes()),
            labels: Vec::new(),
            host: finished.host_seconds,
            gpu: finished.gpu_seconds(),
            own_gpu: finished.gpu_seconds().and(Some(finished.gpu.own_seconds)),
            queue_delay: finished.gpu.placement().map(|placement| placement.queue_delay),
            share: finished.request.as_ref().and_then(|request| request.share),
            request_gpu_time: finished.request.as_ref().and_then(|request| request.whole),
            is_estimate: finished.request.as_ref().is_some_and(|request| request.is_estimate),
            is_unfinished: finished.is_unfinished,
        };
        if !self.queue.push(Unnamed {
            name: finished.row.name.clone(),
            labels: finished.labels.clone(),
            span,
        }) {
            self.warn_of_loss();
        }
    }

    fn flush(&self, deadline: Deadline) -> bool {
        self.queue.flush(deadline)
    }
}
