//! Everything that runs in the background, and the order in which it stops.

use std::sync::{Arc, Once};
use std::time::Duration;

use opentelemetry::metrics::Meter;

use super::options::Options;
use super::role::Role;
use crate::base::{Deadline, Error};
use crate::export::timeline::Timeline;
use crate::export::{Lost, Pipeline};
use crate::gauges::{Gauges, Sources};
use crate::reclaim::{Reclaimer, Schedule};
use crate::step::Progress;
use crate::timing::Timing;

/// What the last gauge reading, which may hang, leaves for export.
const EXPORT_RESERVE: Duration = Duration::from_secs(4);

pub struct Running {
    pub timing: Timing,
    pub pipeline: Option<Pipeline>,
    pub gauges: Arc<Gauges>,
    pub progress: Arc<Progress>,
    /// Whether this rank logs throughput and timers.
    pub logs: bool,
    timeline: Option<Timeline>,
    schedule: Schedule,
    metrics: Once,
}

impl Running {
    pub fn start(
        timing: Timing,
        pipeline: Option<Pipeline>,
        timeline: Option<Timeline>,
        role: Role,
        options: &Options,
    ) -> Result<Self, Error> {
        let (statistics, notices) = (timing.statistics(), timing.notices());
        let gauges = Arc::new(Gauges::start(&Sources {
            options: options.gauges,
            statistics: statistics.clone(),
            allocators: timing.allocators.clone(),
            notices: notices.clone(),
        })?);
        if let Some(timeline) = &timeline {
            timeline.start(gauges.clone(), notices.clone())?;
        }
        let reclaimer = Arc::new(Reclaimer::new(options.reclaim, notices.clone()));
        let schedule = Schedule::start(reclaimer.clone())?;
        let progress = Arc::new(Progress::new(
            reclaimer,
            statistics.clone(),
            gauges.clone(),
            if role.logs { options.log_every } else { 0 },
            role.shared_steps,
        ));
        Ok(Self {
            timing,
            pipeline,
            gauges,
            progress,
            logs: role.logs,
            timeline,
            schedule,
            metrics: Once::new(),
        })
    }

    pub fn register_metrics(&self, meter: &Meter) {
        self.metrics.call_once(|| {
            self.gauges.register_metrics(meter);
            self.timing.register_metrics(meter);
            self.progress.register_metrics(meter);
            self.progress.reclaimer.register_metrics(meter);
        });
    }

    pub fn flush(&self, deadline: Deadline) -> bool {
        // With a stream that never finishes, everything else must still get out.
        let for_device = if self.pipeline.is_some() || self.timeline.is_some() {
            deadline.leaving(Duration::from_secs(1))
        } else {
            deadline
        };
        let resolved = self.timing.flush(for_device);
        let sent = self.pipeline.as_ref().is_none_or(|pipeline| pipeline.flush(deadline));
        let written = self.timeline.as_ref().is_none_or(|timeline| timeline.flush(deadline));
        resolved && sent && written
    }

    pub fn shutdown(&self, deadline: Deadline) -> Lost {
        // First, so that its span is exported; but a stuck hook must leave time for the rest.
        self.schedule
            .finish(self.progress.last_step().is_some(), deadline.within(deadline.remaining() / 4));
        self.timing.close(deadline, self.pipeline.is_none());
        self.gauges.finish(deadline.leaving(EXPORT_RESERVE));
        self.timeline.as_ref().inspect(|timeline| timeline.close());
        self.timing.allocators.clear();
        self.timing.notices().deliver();
        let lost = self.pipeline.as_ref().map(|pipeline| pipeline.shutdown(deadline));
        let slices = self.timeline.as_ref().map_or(0, |timeline| timeline.join(deadline));
        self.timing.join(deadline);
        // These are about the last export, so only the console will show them.
        self.timing.notices().deliver();
        Lost { slices, ..lost.unwrap_or_default() }
    }
}
