//! The gauges of the timers themselves: how much is timed, what is pending, and what has stalled.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

use super::aggregator::Aggregator;
use super::status::SpanProgress;
use crate::base::names::{HW_ID, TIMER_NAME};

pub fn register(aggregator: &Arc<Aggregator>, meter: &Meter) {
    let recorder = Arc::downgrade(&aggregator.recorder);
    meter
        .f64_observable_gauge("tracing_gpu.timed")
        .with_unit("1")
        .with_description("Fraction of the steps and requests that GPU times cover")
        .with_callback(move |gauge| match recorder.upgrade().map(|own| own.dial.one_in()) {
            Some(0) => gauge.observe(0.0, &[]),
            Some(one_in) => gauge.observe(1.0 / one_in as f64, &[]),
            None => {}
        })
        .build();
    let (inbox, recorder) =
        (Arc::downgrade(&aggregator.inbox), Arc::downgrade(&aggregator.recorder));
    meter
        .u64_observable_gauge("tracing_gpu.pending")
        .with_unit("{entry}")
        .with_description("Span entries that are open or waiting for the device")
        .with_callback(move |gauge| {
            if let Some((inbox, recorder)) = inbox.upgrade().zip(recorder.upgrade()) {
                // A collection runs its callbacks before it reads its histograms.
                recorder.update_histogram();
                gauge.observe(inbox.pending() as u64, &[]);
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
            for stream in streams.into_iter().filter(|stream| stream.is_stalled) {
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
