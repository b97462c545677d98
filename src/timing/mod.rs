//! Spans as timers.
//!
//! The application's threads keep each span's state and count its host time. What has to wait for
//! the device goes to the aggregator as plain messages, and from then on the aggregator owns it.
//!
//! # One span, from `enter` to OTLP
//!
//! ```text
//! your threads             aggregator                     poller, one for each context
//! record two marks,  ───►  owns each span that waits,  ◄──►  asks the driver
//! count the host time      its timeouts and its share
//!                               │
//!                               ├──► our export queue ──► export thread ──► OTLP
//!                               └──► delivery thread ──► your span processor
//! ```
//!
//! An *entry* is one enter of a span and its exit. A *mark* is a CUDA event that has been recorded
//! on a stream, and an entry has two. Files are in this folder unless they name another folder.
//!
//! 1. **The span is made.** `layer/mod.rs` has the subscriber's callbacks. It reads the span's
//!    fields (`fields.rs`) and keeps a `SpanState` (`span_state/`) in its table
//!    (`open_spans.rs`).
//! 2. **It is entered.** It inherits its stream and step from the thread's stack (`span_stack.rs`).
//!    `entry.rs` records the start mark (`sys/device_stream.rs`) and leaves an `Entered` message
//!    (`message.rs`) in this thread's own queue (`inbox.rs`). The exit does the same with `Exited`.
//! 3. **It closes.** Its own thread counts its host time (`recorder.rs`), and sends `Closed`.
//! 4. **OpenTelemetry ends it**, in the same call. The layer has left a ticket (`hand_over.rs`),
//!    from which our span processor (`processor.rs`) learns that the span must wait. It sends the
//!    ended span to the aggregator. So the span's host times stay true, and its parents are not
//!    held open.
//! 5. **The aggregator** (`aggregator.rs`) collects the messages every 20 ms, and passes the marks
//!    to the poller of their context (`sys/poller.rs`).
//! 6. **The poller** asks the driver about the oldest entry of each stream (`sys/pending.rs`),
//!    places it on the host's clock (`sys/reader.rs`), and answers.
//! 7. **The aggregator** adds the answer to the span (`waiting_spans.rs`, `gpu_time.rs`), and tells
//!    the verdict (`pending_entry.rs`), the stall report (`stalls.rs`) and `gpu.time` (`usage.rs`).
//!    Once the span has closed and has all its answers, its GPU time goes into the summary and its
//!    step (`recorder.rs`).
//! 8. **It leaves** through `output.rs`, into our export queue (`export/pipeline/queue.rs`). The
//!    export thread gives it its attributes and its `[gpu]` child (`outgoing.rs`, `annotations.rs`),
//!    and encodes and sends them. With `build_parts`, the delivery thread makes them, for your
//!    processor.
//!
//! With `trace_ids` there is no step 4: the layer asks for the span's ids at its exit, and we
//! export only the child (`their_span.rs`). A request also waits for its batches and the
//! spans inside it (`request.rs`, `cost.rs`).
//!
//! A span with no stream and no batch skips steps 5 to 7, and sends no message. Host times never
//! cross a queue, in the summary or in a step's totals. That is why they are exact under any load,
//! and why `summary()` has a span that closed just before the call. Once a program has begun a
//! step, such a span also leaves its times in its thread's queue for the verdict
//! (`summary/activity.rs`).
//!
//! Threads that make spans share a few atomic counters and no lock. The exceptions are spans of the
//! same step, a span that moves between threads, a timeline, spans that meet a fault or a limit,
//! and any lock of your own span processor.
//!
//! # Threads
//!
//! Each kind of waiting has a thread of its own, so that whatever hangs holds up only itself.
//!
//! | Thread | Owns | May wait for |
//! |---|---|---|
//! | Yours | Its stack of entered spans, its open spans and their host times | The driver, as it records a mark; your own processor and console |
//! | `tgpu-aggregator` | Every entry and span that waits for the device, and requests that wait for a batch | Nothing but brief locks. It never calls the driver, your code or any I/O |
//! | `tgpu-poller`, one for each context | That context's marks and clock anchors, and the release of its streams | The driver, in that context |
//! | `tgpu-clock`, one for each stream from a `DeviceClock` | That clock's ended windows. It lives as long as its stream | That clock |
//! | `tgpu-delivery`, with `build_parts` | Finished spans that your processor has yet to get | Your span processor and its exporter |
//! | `tgpu-resolved`, with `on_resolved` | Finished spans that your callback has yet to get | Your callback |
//! | `tgpu-check`, in your subscriber | Whether that subscriber lets spans through | Your filters |
//! | `tgpu-warnings` | Warnings that are not logged yet | Your layers, and standard error |
//! | `tgpu-metrics` | Times that the histograms do not have yet | The histograms of the meter provider |
//! | `tgpu-verdict` | The latest spans and steps, until it has weighed them | Nothing but brief locks |
//! | `tgpu-export`, `tgpu-dns` | The OTLP queues and connections | The network |
//! | `tgpu-exporter`, with `span_exporter` | Your exporter, with a second `tgpu-export` for its tokio tasks | Your exporter |
//! | `tgpu-timeline` | The timeline file | The disk |
//! | `tgpu-nvml`, `tgpu-pool`, `tgpu-host` | The latest reading of each source of gauges | NVML; the driver and your allocators; `/proc` |
//! | `tgpu-exit`, `tgpu-signals` | The wait for `exit`; the signals that end a process, unless the program has them | The last delivery, for 3 s |
//! | `tgpu-reclaim` | The reclaim timer | The driver, and your hooks |
//! | `tgpu-flush`, `tgpu-status`, `tgpu-release` | One job each: the last reclaim, the delivery at an exit or a signal, ending open spans, a collection of metrics, a device's memory, or dropping a stream that was never used | The driver, and your hooks and callbacks |
//!
//! A poller times an entry out only after one more look at the device, so work that finished while
//! the process was stopped keeps its duration. If the poller is blocked, the aggregator times it
//! out. All our driver calls that could disturb a capture are made in relaxed capture mode.
//!
//! # Driver calls
//!
//! At entry and at exit we ask for the current context, so as never to change it, ask whether the
//! stream is capturing, so as never to break a graph, and record an event. Neither answer can be
//! kept, since your code may change both inside the span.

// Each file imports only those above it.

// Plain data.
mod cost;
mod coverage;
mod dial;
mod fields;
mod gpu_time;
mod labels;
mod plain_span;
mod position;
mod slices;
mod source;
mod status;
mod step_root;
mod weight;

mod annotations;
mod request;

mod their_span;

mod message;

mod outgoing;

// Where results go.
mod inbox;
mod output;
mod resolved;
mod usage_totals;

mod recorder;

// The aggregator's thread.
mod pending_entry;
mod waiting_spans;

mod lane_watch;
mod usage;

mod stalls;

mod aggregator;

mod gauges;

// The application's threads.
mod entry;
mod hand_over;

mod span_stack;

mod adoption;
mod span_state;

mod open_spans;
mod set_up_check;

mod unfinished;

mod filter;
mod layer;
mod processor;

mod batch;

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use opentelemetry::metrics::Meter;
use opentelemetry_sdk::trace::SpanProcessor;
use tracing::Subscriber;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

pub use adoption::Adopted;
pub use batch::share_batch;
pub use filter::Selection;
pub use labels::LabelNames;
pub use layer::TimingLayer;
pub use open_spans::OpenSpans;
pub use resolved::{Callback, ResolvedSpan};
pub use slices::{Slice, SliceSink};
pub use status::{SpanProgress, Status, StreamStatus};
pub use step_root::step_root_id;
pub use their_span::TraceIds;
#[cfg(feature = "_otlp")]
pub use {
    adoption::was_stored,
    annotations::{is_device_child, make_room},
    fields::as_integer,
    outgoing::Outgoing,
    output::SpanQueue,
    source::Source,
    usage_totals::MAX_GPU_TIME_SERIES,
    weight::weight,
};

use crate::base::{Deadline, Error, Notices, finish_by, lock};
use crate::device::Polling;
use crate::gauges::Allocators;
use crate::stats::Statistics;
use aggregator::Aggregator;
use hand_over::{Directory, EndHandOver, HandOver};
use processor::WrappedProcessor;
use recorder::Recorder;
use resolved::ResolvedQueue;
use set_up_check::{CheckThread, SetUpCheck};
use unfinished::{LayerSpans, UNFINISHED_WITHIN};

pub type BoxedLayer<S = Registry> = Box<dyn Layer<S> + Send + Sync>;

/// What the wait for the application's processor leaves of shutdown, to warn of what is lost.
const WARNING_RESERVE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Options {
    pub max_pending: usize,
    pub pending_timeout: Duration,
    pub stall_after: Duration,
    /// This is `None` if nobody has chosen, and then all are timed.
    pub time_one_in: Option<u64>,
    pub synchronizes: bool,
    pub adopted: Vec<String>,
    pub adopts_one_in: u64,
    pub labels: LabelNames,
    pub on_resolved: Option<Callback>,
    pub trace_ids: Option<TraceIds>,
}

/// Which of the builder's three calls started us.
#[derive(Clone, Copy, PartialEq)]
pub enum SetUp {
    Init,
    Layer,
    Parts,
}

/// What our threads could not pass on by the end.
pub struct Leftovers {
    pub spans: u64,
    pub resolved: u64,
    /// We may still call the driver about a raw stream that has been dropped.
    pub holds_streams: bool,
}

/// Which spans this rank exports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpanExport {
    None,
    Own,
    WithStepRoots,
}

pub struct Timing {
    pub spans: SpanExport,
    pub allocators: Arc<Allocators>,
    pub selection: Selection,
    /// The spans of `init`'s subscriber, whose fields its console shows.
    pub open_spans: Arc<OpenSpans>,
    options: Options,
    check: CheckThread,
    aggregator: Arc<Aggregator>,
    directory: Arc<Directory>,
    /// The layers whose spans are exported by us, and by the application.
    own_layer: Arc<Mutex<Option<LayerSpans>>>,
    listed_layers: Arc<Mutex<Vec<LayerSpans>>>,
    wrapped_processors: Arc<Mutex<Vec<Weak<dyn SpanProcessor>>>>,
    polling: Polling,
}

impl Timing {
    /// No thread runs until [`Self::start`].
    pub fn new(
        options: &Options,
        selection: Selection,
        spans: SpanExport,
        statistics: Arc<Statistics>,
        slices: Option<Arc<dyn SliceSink>>,
        notices: Arc<Notices>,
    ) -> Self {
        crate::sys::guard_global_locks();
        let mut recorder =
            Recorder::new(statistics, notices.clone(), slices, options.labels.clone());
        recorder.resolved =
            options.on_resolved.as_ref().map(|_| ResolvedQueue::new(notices.clone()));
        if let Some(one_in) = options.time_one_in {
            recorder.set_time_one_in(one_in);
        }
        let aggregator = Aggregator::new(
            recorder,
            options.max_pending,
            options.pending_timeout,
            options.stall_after,
        );
        Self {
            spans,
            allocators: Arc::new(Allocators::new(notices.clone())),
            selection,
            open_spans: OpenSpans::new(),
            options: options.clone(),
            check: CheckThread::default(),
            directory: Arc::new(Directory::new(aggregator.inbox.clone(), notices)),
            aggregator,
            own_layer: Arc::default(),
            listed_layers: Arc::default(),
            wrapped_processors: Arc::default(),
            polling: Polling::new(),
        }
    }

    pub fn start(&self, set_up: SetUp) -> Result<(), Error> {
        self.polling.begin();
        self.notices().start()?;
        self.statistics().activity.start()?;
        // Only an application that has a span processor of its own needs the delivery thread.
        if set_up == SetUp::Parts {
            self.aggregator.output.start_delivery()?;
        }
        if let Some((queue, callback)) = self.resolved().zip(self.options.on_resolved.clone()) {
            queue.start(callback, self.options.labels.clone())?;
        }
        if set_up != SetUp::Init {
            self.check.start(SetUpCheck {
                sightings: self.selection.sightings.clone(),
                statistics: self.statistics().clone(),
                notices: self.notices().clone(),
                exports_spans: self.spans != SpanExport::None,
                expects_subscriber: set_up == SetUp::Layer,
            })?;
        }
        self.aggregator.start()
    }

    fn resolved(&self) -> Option<&Arc<ResolvedQueue>> {
        self.aggregator.recorder.resolved.as_ref()
    }

    /// Whether the application exports its spans by itself, and we only their children.
    pub fn has_trace_ids(&self) -> bool {
        self.options.trace_ids.is_some()
    }

    /// The layer of `build_parts`, with its own filter.
    pub fn layer<S>(&self) -> impl Layer<S> + Send + Sync + use<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let hand_over = HandOver::Listed(self.directory.clone());
        self.bare_layer(hand_over, false).with_filter(self.selection.for_timing(false))
    }

    /// The timing layer together with those that are `exporting` for us, with no filter.
    pub fn layers_with<S>(&self, exporting: Vec<BoxedLayer<S>>, has_console: bool) -> BoxedLayer<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        if exporting.is_empty() {
            return self.layer_alone(has_console).boxed();
        }
        self.selection.sightings.subscriber.note();
        let end = EndHandOver(self.aggregator.inbox.clone());
        self.bare_layer(HandOver::Direct, true).and_then(exporting).and_then(end).boxed()
    }

    /// The timing layer where none exports for us, with no filter.
    pub fn layer_alone(&self, has_console: bool) -> TimingLayer {
        self.selection.sightings.subscriber.note();
        let ids = self.options.trace_ids.clone().filter(|_| self.aggregator.output.has_queue());
        self.bare_layer(ids.map_or(HandOver::Nothing, HandOver::Theirs), has_console)
    }

    /// Returns what to call if the subscriber turns out to have another OpenTelemetry layer.
    #[cfg(feature = "_otlp")]
    pub fn on_rival_layer(&self) -> impl Fn() + Send + Sync + use<> {
        let (own_layer, notices) = (self.own_layer.clone(), self.notices().clone());
        move || {
            // Shutdown would otherwise end that layer's open spans.
            lock(&own_layer).take();
            let message = "no span is exported with its GPU time: the subscriber has an \
                           OpenTelemetry layer of its own, so give the builder trace_ids";
            notices.once("set-up", "rival", message);
        }
    }

    fn bare_layer(&self, hand_over: HandOver, keeps_values: bool) -> TimingLayer {
        let is_own = !matches!(hand_over, HandOver::Listed(_));
        let spans = if is_own { self.open_spans.clone() } else { OpenSpans::new() };
        let layer = LayerSpans { spans, subscriber: Arc::default() };
        match hand_over {
            HandOver::Nothing | HandOver::Theirs(_) => {}
            HandOver::Direct => *lock(&self.own_layer) = Some(layer.clone()),
            HandOver::Listed(_) => lock(&self.listed_layers).push(layer.clone()),
        }
        TimingLayer {
            spans: layer.spans,
            recorder: self.aggregator.recorder.clone(),
            inbox: self.aggregator.inbox.clone(),
            output: self.aggregator.output.clone(),
            sightings: self.selection.sightings.clone(),
            allocators: self.allocators.clone(),
            adopted: self.selection.adopted().clone(),
            synchronizes: self.options.synchronizes,
            hand_over,
            keeps_values: keeps_values || self.aggregator.recorder.slices.is_some(),
            subscriber: layer.subscriber,
        }
    }

    /// The spans that the aggregator finishes go there.
    #[cfg(feature = "_otlp")]
    pub fn set_span_queue(&self, queue: Arc<dyn SpanQueue>) {
        self.aggregator.output.set_queue(queue);
    }

    /// The span processor of our own pipeline, which ends in `queue`.
    #[cfg(feature = "_otlp")]
    pub fn own_processor<Q: SpanQueue + 'static>(
        &self,
        queue: Arc<Q>,
    ) -> impl SpanProcessor + use<Q> {
        let adds_step_roots = self.spans == SpanExport::WithStepRoots;
        processor::OwnProcessor { queue, aggregator: self.aggregator.clone(), adds_step_roots }
    }

    pub fn wrap_processor(&self, inner: impl SpanProcessor + 'static) -> WrappedProcessor {
        WrappedProcessor {
            inner: Arc::new(inner),
            all_wrapped: self.wrapped_processors.clone(),
            layers: self.listed_layers.clone(),
            directory: self.directory.clone(),
            aggregator: self.aggregator.clone(),
            adds_step_roots: self.spans == SpanExport::WithStepRoots,
        }
    }

    /// This is for a process that ends without shutting its own provider down. It may hang. With
    /// `ends_by`, they also get the spans that are open.
    pub fn flush_wrapped_processors(&self, ends_by: Option<Deadline>) {
        let processors = lock(&self.wrapped_processors).clone();
        for processor in processors.iter().filter_map(Weak::upgrade) {
            if let Some(deadline) = ends_by {
                let layers = &self.listed_layers;
                processor::deliver_open_spans(&self.aggregator, layers, &*processor, deadline);
            }
            self.aggregator.output.call(|| processor.force_flush());
        }
    }

    pub fn register_metrics(&self, meter: &Meter) {
        let Aggregator { recorder, output, .. } = &*self.aggregator;
        recorder.register_metrics(meter);
        output.register_metrics(meter);
        gauges::register(&self.aggregator, meter);
    }

    /// It waits for the driver and the application's allocators only for a moment.
    pub fn status(&self) -> Status {
        const PATIENCE: Duration = Duration::from_millis(500);
        let memory = self.allocators.all_memory_by(Deadline::after(PATIENCE));
        let streams = self.aggregator.fresh_streams(Deadline::after(PATIENCE));
        Status { rank: self.statistics().rank, streams, memory }
    }

    pub fn notices(&self) -> &Arc<Notices> {
        &self.aggregator.recorder.notices
    }

    pub fn statistics(&self) -> &Arc<Statistics> {
        &self.aggregator.recorder.statistics
    }

    /// Whether no GPU span is known to be unfinished. One that is merely open may be around a whole run.
    pub fn is_gpu_quiet(&self) -> bool {
        self.aggregator.is_quiet()
    }

    pub fn set_time_one_in(&self, one_in: u64) {
        self.aggregator.recorder.set_time_one_in(one_in);
    }

    pub fn add_bytes(&self, name: &str, sent: u64, received: u64) {
        let (recorder, is_counted) =
            (&self.aggregator.recorder, !self.statistics().clock.is_paused());
        recorder.record_bytes(&recorder.row(name), [sent, received], is_counted);
    }

    /// Waits for every entry that has ended, and for all that follows from its result. Returns
    /// whether that happened in time, with no span lost meanwhile.
    pub fn flush(&self, deadline: Deadline) -> bool {
        let Aggregator { recorder, output, .. } = &*self.aggregator;
        let lost = || output.lost() + self.resolved().map_or(0, |queue| queue.lost());
        let lost_before = lost();
        let is_done = self.aggregator.settle(deadline)
            & self.polling.await_releases(deadline)
            & recorder.flush(deadline)
            & output.flush(deadline)
            & self.resolved().is_none_or(|queue| queue.flush(deadline));
        self.notices().flush(deadline);
        is_done && lost() == lost_before
    }

    /// Settles every entry, with or without its result, early enough for it to be exported.
    pub fn close(&self, deadline: Deadline) {
        self.selection.adopted().report_unmatched(self.notices());
        self.check.finish(deadline.within(deadline.remaining() / 8));
        self.aggregator.close(deadline);
        if let Some(layer) = lock(&self.own_layer).take().filter(|layer| !layer.spans.is_empty()) {
            finish_by(
                deadline.within(UNFINISHED_WITHIN.min(deadline.remaining() / 4)),
                move || layer.end_all(),
            );
        }
        self.polling.end();
        self.statistics().activity.stop(deadline);
        self.aggregator.recorder.stop(deadline);
    }

    /// Waits for our threads to end.
    pub fn join(&self, deadline: Deadline) -> Leftovers {
        let for_theirs = deadline.leaving(WARNING_RESERVE);
        self.aggregator.output.stop(for_theirs);
        let resolved = self.resolved().map_or(0, |queue| queue.stop(for_theirs));
        self.notices().stop(deadline);
        let holds_streams = !self.polling.join(deadline);
        Leftovers { spans: self.aggregator.output.lost(), resolved, holds_streams }
    }
}

impl Drop for Timing {
    /// Set-up may have failed after our threads were started.
    fn drop(&mut self) {
        let now = Deadline::after(Duration::ZERO);
        self.aggregator.close(now);
        self.statistics().activity.stop(now);
        self.aggregator.recorder.stop(now);
        self.aggregator.output.stop(now);
        if let Some(queue) = self.resolved() {
            queue.stop(now);
        }
        self.check.stop(now);
        self.notices().stop(now);
    }
}
