//! The gauges of the aggregator: what is pending, and what has stalled.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

use super::Aggregator;
use super::stalls::SpanProgress;
use crate::base::names::{HW_ID, TIMER_NAME};

pub fn register_gauges(aggregator: &Arc<Aggregator>, meter: &Meter) {
    let inbox = Arc::downgrade(&aggregator.inbox);
    meter
        .u64_observable_gauge("tracing_gpu.pending")
        .with_unit("{entry}")
        .with_description("Span entries that are open or waiting for the device")
        .with_callback(move |gauge| {
            if let Some(inbox) = inbox.upgrade() {
                gauge.observe(inbox.entries.used() as u64, &[]);
            }
        })
        .build();
    let aggregator = Arc::downgrade(aggregator);
    meter
        .f64_observable_gauge("gpu.stall.age")
        .with_unit("s")
        .with_description("For how long a stream with unfinished work has made no progress")
        .with_callback(move |gauge| {
            let mut streams = aggregator.upgrade().map(|own| own.streams()).unwrap_or_default();
            // Of two streams with the same labels, the one that is observed last counts.
            streams.sort_by(|a, b| a.quiet_for.total_cmp(&b.quiet_for));
            for stream in streams.into_iter().filter(|stream| stream.raises_alert) {
                let mut labels = vec![
                    KeyValue::new(HW_ID, stream.device_id),
                    KeyValue::new(TIMER_NAME, stream.span),
                ];
                // A rank that is stuck before a collective must not pass for one that waits in it.
                let is_queued = stream.progress == SpanProgress::Queued;
                labels.extend(is_queued.then(|| KeyValue::new("gpu.stall.queued", true)));
                gauge.observe(stream.quiet_for, &labels);
            }
        })
        .build();
}
