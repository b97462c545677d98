//! Everything that runs in the background, and the order in which it stops.

use std::sync::Mutex;
use std::time::Duration;

use opentelemetry::metrics::Meter;

use crate::base::{Deadline, Error, lock};
use crate::export::{Lost, Pipeline};
use crate::gauges::Gauges;
use crate::timing::Timing;

/// What the last gauge reading, which may hang, leaves for export.
const EXPORT_RESERVE: Duration = Duration::from_secs(4);

pub struct Running {
    pub timing: Timing,
    pub pipeline: Option<Pipeline>,
    pub reclaim_every: u64,
    gauges: Mutex<GaugeState>,
}

enum GaugeState {
    NotStarted,
    Started(Gauges),
    Stopped,
}

impl Running {
    pub fn new(timing: Timing, pipeline: Option<Pipeline>, reclaim_every: u64) -> Self {
        Self { timing, pipeline, reclaim_every, gauges: Mutex::new(GaugeState::NotStarted) }
    }

    pub fn register_metrics(&self, meter: &Meter) -> Result<(), Error> {
        let mut gauges = lock(&self.gauges);
        if matches!(*gauges, GaugeState::NotStarted) {
            *gauges = GaugeState::Started(Gauges::start(meter, self.timing.notices())?);
            self.timing.register_metrics(meter);
        }
        Ok(())
    }

    pub fn flush(&self, deadline: Deadline) -> bool {
        // With a stream that never finishes, everything else must still get out.
        let for_device = if self.pipeline.is_some() {
            deadline.leaving(Duration::from_secs(1))
        } else {
            deadline
        };
        let resolved = self.timing.flush(for_device);
        self.pipeline.as_ref().is_none_or(|pipeline| pipeline.flush(deadline)) && resolved
    }

    pub fn shutdown(&self, deadline: Deadline) -> Lost {
        self.timing.close(deadline, self.pipeline.is_none());
        let gauges = std::mem::replace(&mut *lock(&self.gauges), GaugeState::Stopped);
        if let GaugeState::Started(mut gauges) = gauges {
            gauges.finish(deadline.leaving(EXPORT_RESERVE));
        }
        self.timing.notices().deliver();
        let lost = self.pipeline.as_ref().map(|pipeline| pipeline.shutdown(deadline));
        self.timing.join(deadline);
        // These are about the last export, so only the console will show them.
        self.timing.notices().deliver();
        lost.unwrap_or_default()
    }
}
