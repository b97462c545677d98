//! Puts the timers together: the layer's shared parts, the aggregator and the consumers.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::metrics::Meter;

use super::idle_calls::IdleCalls;
use super::set_up_check::{CheckThread, SetUp, SetUpCheck};
use crate::aggregator::{Aggregator, Outputs, SpanJoin, Status, register_gauges};
use crate::base::{Deadline, Error, Notices};
use crate::consumers::{
    ActiveTimeConsumer, Callback, CallbackConsumer, Exemplars, GpuTimeMetrics, MemoryConsumer,
    SummaryConsumer, TimerMetrics, VerdictConsumer, duration_bounds,
};
use crate::device::{Origin, Polling, Timeout};
use crate::export::{ExportedSpans, Lost, Signal};
use crate::gauges::Allocators;
use crate::layer::{
    ExportMode, LayerCore, OpenSpans, Processors, Selection, Shared, TimingLayer, TimingSampler,
    close_aggregator, end_open_spans,
};
use crate::records::Consumer;
use crate::stats::Statistics;
use crate::usage::LabelNames;

/// The wait for the application's processor leaves this much of the deadline, to warn of what is lost.
const WARNING_RESERVE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Options {
    pub max_pending: usize,
    pub pending_timeout: Timeout,
    pub stall_after: Duration,
    /// This is `None` if nobody has chosen, and then all are timed.
    pub time_one_in: Option<u64>,
    pub synchronizes: bool,
    pub adopted: Vec<String>,
    /// This is `None` if nobody has chosen, and then the cost of timing decides.
    pub adopts_one_in: Option<u64>,
    pub labels: LabelNames,
    pub on_resolved: Option<Callback>,
}

/// How a shutdown went.
#[derive(Clone, Copy, Default)]
pub struct Ending {
    pub lost: Lost,
    pub slices_lost: u64,
    pub resolved_lost: u64,
    /// We may still call the driver about a raw stream that has been dropped.
    pub holds_streams: bool,
}

pub struct Timing {
    pub shared: Arc<Shared>,
    pub processors: Arc<Processors>,
    pub spans: ExportedSpans,
    pub exemplars: Arc<Exemplars>,
    set_up: SetUp,
    callback: Option<Arc<CallbackConsumer>>,
    open_spans: Arc<OpenSpans>,
    idle_calls: IdleCalls,
    check: CheckThread,
    polling: Polling,
}

impl Timing {
    /// No thread runs until [`Self::start`].
    pub fn new(
        options: &Options,
        set_up: SetUp,
        selection: Selection,
        spans: ExportedSpans,
        statistics: Arc<Statistics>,
        timeline: Option<Arc<dyn Consumer>>,
        notices: Arc<Notices>,
    ) -> Self {
        crate::sys::guard_global_locks();
        let (rows, labels) = (&statistics.rows, &options.labels);
        let callback = (options.on_resolved.clone()).map(|callback| {
            Arc::new(CallbackConsumer::new(callback, labels.clone(), notices.clone()))
        });
        let exemplars = Arc::new(Exemplars::new(duration_bounds()));
        let mut consumers: Vec<Arc<dyn Consumer>> = vec![
            Arc::new(SummaryConsumer(statistics.clone())),
            Arc::new(VerdictConsumer(statistics.clone())),
            Arc::new(ActiveTimeConsumer(statistics.clone())),
            Arc::new(MemoryConsumer::default()),
            Arc::new(TimerMetrics::new(rows.clone(), notices.clone())),
            exemplars.clone(),
            Arc::new(GpuTimeMetrics::new(rows.clone(), labels.clone(), notices.clone())),
        ];
        consumers.extend(timeline);
        consumers.extend(callback.clone().map(|callback| callback as _));

        let has_details = consumers.iter().any(|consumer| consumer.wants_details());
        let outputs = Outputs::new(consumers, statistics, notices.clone());
        let Options { max_pending, pending_timeout, stall_after, synchronizes, .. } = *options;
        let aggregator =
            Arc::new(Aggregator::new(outputs, max_pending, pending_timeout, stall_after));
        let shared = Arc::new(Shared {
            span_join: SpanJoin::new(aggregator.clone()),
            aggregator,
            selection,
            sampler: TimingSampler::new(),
            cards: Default::default(),
            allocators: Arc::new(Allocators::new(notices)),
            synchronizes,
            has_details,
            origin: Origin::here(),
        });
        let open_spans = Arc::<OpenSpans>::default();
        let adds_step_roots = spans == ExportedSpans::WithStepRoots;
        let timing = Self {
            processors: Processors::new(shared.clone(), open_spans.clone(), adds_step_roots),
            idle_calls: IdleCalls::new(shared.selection.adopted().clone()),
            shared,
            spans,
            exemplars,
            set_up,
            callback,
            open_spans,
            check: CheckThread::default(),
            polling: Polling::default(),
        };
        options.time_one_in.inspect(|&one_in| timing.set_time_one_in(one_in));
        timing
    }

    pub fn start(&self) -> Result<(), Error> {
        self.polling.begin();
        self.notices().start()?;
        self.statistics().activity.start()?;
        if self.set_up == SetUp::Parts {
            self.outputs().delivery.start()?;
        }
        self.callback.iter().try_for_each(CallbackConsumer::start)?;
        let adopted = self.shared.selection.adopted();
        if !adopted.is_empty() {
            self.idle_calls.start()?;
        }
        if self.set_up != SetUp::Init || !adopted.is_empty() {
            self.check.start(SetUpCheck {
                set_up: self.set_up,
                exports_spans: self.spans != ExportedSpans::None,
                evidence: self.shared.selection.evidence.clone(),
                adopted: adopted.clone(),
                statistics: self.statistics().clone(),
                notices: self.notices().clone(),
            })?;
        }
        self.shared.aggregator.start()
    }

    /// Returns a layer whose open spans will be exported at shutdown.
    pub fn new_layer(&self, export: ExportMode) -> TimingLayer {
        // The console prints the fields, and our own export restores those that the SDK has dropped.
        let keeps_fields = match self.set_up {
            SetUp::Init => true,
            SetUp::Layer => matches!(export, ExportMode::Joined),
            SetUp::Parts => false,
        };
        let core = LayerCore::new(self.shared.clone(), export, keeps_fields);
        TimingLayer { core, open_spans: self.open_spans.clone() }
    }

    fn outputs(&self) -> &Outputs {
        &self.shared.aggregator.outputs
    }

    pub fn notices(&self) -> &Arc<Notices> {
        self.shared.notices()
    }

    pub fn statistics(&self) -> &Arc<Statistics> {
        self.shared.statistics()
    }

    pub fn register_metrics(&self, meter: &Meter) {
        for consumer in &self.outputs().consumers {
            consumer.clone().register_metrics(meter);
        }
        if self.set_up == SetUp::Parts {
            Signal::Traces.register_losses(self.outputs().delivery.lost().clone(), meter);
        }
        self.shared.sampler.register_gauge(meter);
        register_gauges(&self.shared.aggregator, meter);
    }

    /// It waits for the driver and the application's allocators only for a moment.
    pub fn status(&self) -> Status {
        const PATIENCE: Duration = Duration::from_millis(500);
        let memory = self.shared.allocators.all_memory_by(Deadline::after(PATIENCE));
        let streams = self.shared.aggregator.fresh_streams(Deadline::after(PATIENCE));
        Status { rank: self.statistics().rank, streams, memory }
    }

    pub fn set_time_one_in(&self, one_in: u64) {
        self.statistics().activity.set_partial(one_in != 1, || self.shared.sampler.set(one_in));
    }

    /// Waits for every entry that has ended, and for all that follows from its result. Returns
    /// whether that happened in time, with no span lost meanwhile.
    pub fn flush(&self, deadline: Deadline) -> bool {
        let Outputs { delivery, consumers, notices, .. } = self.outputs();
        let lost = || delivery.lost().total() + self.callback.as_ref().map_or(0, |own| own.lost());
        let lost_before = lost();
        self.idle_calls.flush(deadline);
        let mut is_done = self.shared.aggregator.settle(deadline)
            & self.polling.await_releases(deadline)
            & delivery.flush(deadline);
        for consumer in consumers {
            is_done &= consumer.flush(deadline);
        }
        notices.flush(deadline);
        is_done && lost() == lost_before
    }

    /// Settles every entry, with or without its result, early enough for it to be exported.
    pub fn close(&self, deadline: Deadline) {
        self.shared.selection.adopted().report_unmatched(self.notices());
        let soon = deadline.within(deadline.remaining() / 8);
        self.idle_calls.stop(soon);
        self.check.finish(soon);
        close_aggregator(&self.shared.aggregator, &self.open_spans, deadline);
        if self.set_up != SetUp::Parts {
            end_open_spans(&self.open_spans, deadline.within(deadline.remaining() / 4));
        }
        self.polling.end();
        self.outputs().consumers.iter().for_each(|consumer| consumer.stop(deadline));
    }

    /// Waits for the threads that run the application's code, which export must not wait for. Adds
    /// to `ending` what they could not pass on.
    pub fn join(&self, deadline: Deadline, ending: &mut Ending) {
        let (for_theirs, delivery) = (deadline.leaving(WARNING_RESERVE), &self.outputs().delivery);
        delivery.stop(for_theirs);
        ending.resolved_lost =
            self.callback.as_ref().map_or(0, |callback| callback.join(for_theirs));
        self.notices().stop(deadline);
        ending.holds_streams = !self.polling.join(deadline);
        ending.lost.spans += delivery.lost().total();
    }
}

impl Drop for Timing {
    /// Set-up may have failed after our threads were started.
    fn drop(&mut self) {
        let now = Deadline::after(Duration::ZERO);
        self.shared.aggregator.close(now, Vec::new);
        self.outputs().consumers.iter().for_each(|consumer| consumer.stop(now));
        self.outputs().delivery.stop(now);
        self.callback.iter().for_each(|callback| _ = callback.join(now));
        self.idle_calls.stop(now);
        self.check.stop(now);
        self.notices().stop(now);
    }
}
