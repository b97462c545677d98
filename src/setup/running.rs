//! Everything that runs in the background, and the order in which it stops.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use opentelemetry::metrics::Meter;

use super::job::role::Role;
use super::options::Options;
use super::set_up_check::SetUp;
use super::timing::{Ending, Timing};
use crate::base::{Deadline, Error, Notices};
use crate::device::Origin;
#[cfg(feature = "prometheus")]
use crate::export::PrometheusText;
use crate::export::timeline::Timeline;
use crate::export::{ExportedSpans, Pipeline};
use crate::gauges::Gauges;
use crate::layer::Selection;
use crate::reclaim::{self, Reclaimer, Schedule};
use crate::stats::Statistics;
use crate::step::Progress;
use crate::sys::{Deliver, stop_watching, watch_for_ending};

/// The last gauge reading may hang, and must leave this much of the deadline for export.
const EXPORT_RESERVE: Duration = Duration::from_secs(4);

pub struct Running {
    pub timing: Arc<Timing>,
    pub pipeline: Option<Pipeline>,
    #[cfg(feature = "prometheus")]
    pub prometheus: PrometheusText,
    pub gauges: Arc<Gauges>,
    pub progress: Arc<Progress>,
    /// Whether this rank logs throughput and timers.
    pub logs: bool,
    timeline: Option<Arc<Timeline>>,
    /// It is absent until the start, and so in a forked child.
    schedule: Option<Schedule>,
    metrics: Once,
    flushes_on_signal: bool,
    is_watched: AtomicBool,
    is_stopping: AtomicBool,
    ending: OnceLock<Ending>,
    origin: Origin,
    after_fork: OnceLock<Box<Self>>,
}

impl Running {
    /// No thread runs yet. The builder starts `timing` and the pipeline, and then calls [`Self::start`].
    pub fn new(
        options: &Options,
        set_up: SetUp,
        role: Role,
        selection: Selection,
        timeline: Option<Arc<Timeline>>,
        notices: Arc<Notices>,
    ) -> Self {
        let statistics = Arc::new(Statistics::new(options.warm_up, role.rank));
        let gauges = Arc::new(Gauges::new(options.gauges));
        let reclaimer = Arc::new(Reclaimer::new(options.reclaim, notices.clone()));
        let log_every = if role.logs { options.log_every } else { 0 };
        let progress = Progress::new(
            reclaimer,
            statistics.clone(),
            gauges.clone(),
            log_every,
            role.shared_steps,
        );
        let consumer = timeline.clone().map(|timeline| timeline as _);
        let timing = Timing::new(
            &options.timing,
            set_up,
            selection,
            role.spans,
            statistics,
            consumer,
            notices,
        );
        Self {
            timing: Arc::new(timing),
            pipeline: None,
            #[cfg(feature = "prometheus")]
            prometheus: PrometheusText::new(role.rank),
            gauges,
            progress: Arc::new(progress),
            logs: role.logs,
            timeline,
            schedule: None,
            metrics: Once::new(),
            flushes_on_signal: options.flushes_on_signal,
            is_watched: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            ending: OnceLock::new(),
            origin: Origin::here(),
            after_fork: OnceLock::new(),
        }
    }

    /// Starts the gauges, the timeline and the reclaim timer.
    pub fn start(mut self, options: &Options) -> Result<Arc<Self>, Error> {
        let (statistics, notices) = (self.timing.statistics(), self.timing.notices());
        let allocators = self.timing.shared.allocators.clone();
        self.gauges.start(statistics.clone(), allocators, notices.clone())?;
        if let Some(timeline) = &self.timeline {
            timeline.start(self.gauges.clone(), statistics.clone(), notices.clone())?;
        }
        self.schedule = Some(Schedule::start(self.progress.reclaimer.clone())?);
        if let Some(meter) = self.pipeline.as_ref().and_then(Pipeline::meter) {
            self.register_metrics(&meter);
        }
        #[cfg(feature = "prometheus")]
        self.report_to(&self.prometheus.meter());
        let exports = self.pipeline.is_some()
            || self.timeline.is_some()
            || options.timing.on_resolved.is_some();
        let running = Arc::new(self);
        if exports {
            running.watch_for_ending()?;
        }
        Ok(running)
    }

    /// Call this once there is somewhere to deliver to.
    pub fn watch_for_ending(self: &Arc<Self>) -> Result<(), Error> {
        let is_over = self.origin.is_inherited() || self.is_stopping.load(Ordering::Relaxed);
        if is_over || self.is_watched.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        watch_for_ending(self.clone(), self.flushes_on_signal)
    }

    /// A forked child may have inherited our locks locked, so it gets an empty one with no threads.
    pub fn usable(&self) -> &Self {
        if !self.origin.is_inherited() {
            return self;
        }
        self.after_fork.get_or_init(|| {
            let reclaim = reclaim::Options { every: Some(0), ..self.progress.reclaimer.options };
            let options = Options { reclaim, warm_up: 0, ..Options::default() };
            let (rank, spans) = (self.timing.statistics().rank, ExportedSpans::None);
            let role = Role { rank, spans, logs: false, shared_steps: None };
            let selection = self.timing.shared.selection.clone();
            let empty = Self::new(&options, SetUp::Init, role, selection, None, Arc::default());
            Box::new(Self { origin: self.origin, ..empty })
        })
    }

    /// Takes the meter of our pipeline or of the application, whichever comes first.
    pub fn register_metrics(&self, meter: &Meter) {
        self.metrics.call_once(|| self.report_to(meter));
    }

    fn report_to(&self, meter: &Meter) {
        self.pipeline.iter().for_each(|pipeline| pipeline.register_metrics(meter));
        self.gauges.register_metrics(meter);
        self.timing.register_metrics(meter);
        self.progress.register_metrics(meter);
        self.progress.reclaimer.register_metrics(meter);
    }

    pub fn flush(&self, deadline: Deadline) -> bool {
        if self.origin.is_inherited() {
            return false;
        }
        // With a stream that never finishes, everything else must still get out.
        let for_device = if self.pipeline.is_some() || self.timeline.is_some() {
            deadline.leaving(Duration::from_secs(1))
        } else {
            deadline
        };
        let resolved = self.timing.flush(for_device);
        let sent = self.pipeline.as_ref().is_none_or(|pipeline| pipeline.flush(deadline));
        let written = self.timeline.as_ref().is_none_or(|timeline| timeline.write_now(deadline));
        resolved && sent && written
    }

    pub fn shutdown(&self, deadline: Deadline) -> Ending {
        let Some(schedule) = &self.schedule else { return Ending::default() };
        let ending = self.stop_once(deadline, || {
            // First, so that its span is exported; but a stuck hook must leave time for the rest.
            let has_stepped = self.progress.last_step().is_some();
            schedule.finish(has_stepped, deadline.within(deadline.remaining() / 4));
            let ending = self.stop(deadline, true);
            self.timing.shared.allocators.clear();
            ending
        });
        stop_watching(self, deadline);
        ending
    }

    /// The guard, `exit` and a signal can all come at once. The first stops us, and the others wait.
    fn stop_once(&self, deadline: Deadline, stop: impl FnOnce() -> Ending) -> Ending {
        if !self.is_stopping.swap(true, Ordering::Relaxed) {
            return *self.ending.get_or_init(stop);
        }
        deadline.poll(|| self.ending.get().is_some());
        self.ending.get().copied().unwrap_or(Ending { holds_streams: true, ..Ending::default() })
    }

    /// Only a shutdown that `is_orderly`, and no exit or signal, waits for NVML.
    fn stop(&self, deadline: Deadline, is_orderly: bool) -> Ending {
        self.timing.close(deadline);
        let active = &self.timing.statistics().active;
        if is_orderly {
            active.await_last_samples(deadline.within(deadline.remaining() / 3));
        }
        self.gauges.finish(deadline.leaving(EXPORT_RESERVE));
        active.finish();
        if let Some(timeline) = &self.timeline {
            timeline.close();
        }
        // The warnings so far are exported as logs. Later ones reach only the console.
        self.timing.notices().flush(deadline.leaving(EXPORT_RESERVE));
        let lost = self.pipeline.as_ref().map(|p| p.shutdown(deadline)).unwrap_or_default();
        let slices_lost = self.timeline.as_ref().map_or(0, |timeline| timeline.join(deadline));
        let mut ending = Ending { lost, slices_lost, ..Ending::default() };
        self.timing.join(deadline, &mut ending);
        ending
    }
}

impl Deliver for Running {
    fn finish(&self, deadline: Deadline) {
        if let Some(schedule) = &self.schedule {
            schedule.abandon();
        }
        self.stop_once(deadline, || self.stop(deadline, false));
        self.timing.processors.flush_wrapped(Some(deadline));
    }

    fn flush(&self, deadline: Deadline) {
        Running::flush(self, deadline);
        self.timing.processors.flush_wrapped(None);
    }
}
