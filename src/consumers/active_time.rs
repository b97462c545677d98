//! Gives each segment to the estimate of active time, and exports that as two counters.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

use crate::analysis::CardTime;
use crate::base::names::{GPU_ACTIVE_TIME, GPU_UNKNOWN_TIME, HW_ID, TIMER_NAME};
use crate::records::Consumer;
use crate::stats::{HeldTime, Statistics};
use crate::usage::{SHARED, Segment};

pub struct ActiveTimeConsumer(pub Arc<Statistics>);

impl ActiveTimeConsumer {
    fn register(
        &self,
        meter: &Meter,
        [name, description]: [&'static str; 2],
        of: fn(CardTime) -> f64,
    ) {
        let statistics = self.0.clone();
        meter
            .f64_observable_counter(name)
            .with_unit("s")
            .with_description(description)
            .with_callback(move |counter| {
                for (device, timer, time) in statistics.active.since_start() {
                    let timer = timer.map_or_else(|| SHARED.into(), |id| statistics.rows.name(id));
                    let attributes =
                        [KeyValue::new(TIMER_NAME, timer), KeyValue::new(HW_ID, device)];
                    counter.observe(of(time), &attributes);
                }
            })
            .build();
    }
}

impl Consumer for ActiveTimeConsumer {
    fn take_segment(&self, segment: &Segment<'_>) {
        let at = |moment| self.0.clock.wall_time_at(moment);
        let time = HeldTime {
            seconds: segment.seconds,
            queued_seconds: segment.queued_seconds(),
            backlog: at(segment.backlog.start)..at(segment.backlog.end),
        };
        self.0.active.add(segment.device, time, segment.timers.clone());
    }

    fn register_metrics(self: Arc<Self>, meter: &Meter) {
        let active = [GPU_ACTIVE_TIME, "Estimate of the held time in which the GPU had work"];
        self.register(meter, active, |time| time.active);
        let unknown = [GPU_UNKNOWN_TIME, "Held time that may or may not have been active"];
        self.register(meter, unknown, CardTime::unknown);
    }
}
