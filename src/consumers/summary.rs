//! Adds GPU times to the summary, and each span to the totals of its step and of its layer.

use std::sync::Arc;

use crate::base::lock;
use crate::records::{Consumer, FinishedEntry, FinishedSpan, Outcome};
use crate::stats::{AdoptedEntry, Statistics};

pub struct SummaryConsumer(pub Arc<Statistics>);

impl Consumer for SummaryConsumer {
    fn take_entry(&self, entry: &FinishedEntry) {
        if let Outcome::Measured(time) = &entry.outcome {
            self.0.note_device(&time.device);
        }
    }

    fn take_timed_span(&self, span: &FinishedSpan) {
        if let Some((generation, outcome)) = span.generation.zip(span.gpu_outcome()) {
            let (surplus, own) = (span.gpu.surplus_seconds, span.gpu.own_seconds);
            span.row.add_gpu(span.created, generation, outcome, surplus, own);
        }
        span.adopted.iter().for_each(|entry| self.add_adopted(span, entry));
        if span.calls.all > 0 && span.gpu_seconds().is_some() && is_counted(span) {
            lock(&self.0.rows.calibration).add_span_around(span.calls, span.gpu.own_seconds);
        }
        if let Some(step) = &span.step {
            step.add(&span.row.name, span.host_seconds, span.gpu_outcome());
        }
    }
}

fn is_counted(span: &FinishedSpan) -> bool {
    span.generation.is_some_and(|generation| span.row.is_current(generation))
}

impl SummaryConsumer {
    fn add_adopted(&self, span: &FinishedSpan, entry: &AdoptedEntry) {
        let (AdoptedEntry { call, place, is_outermost }, gpu) = (entry, span.gpu_seconds());
        gpu.filter(|_| *is_outermost).inspect(|&seconds| call.add_gpu_time(seconds));
        if !is_counted(span) {
            return;
        }
        if let Some(place) = place {
            place.add((span.host_seconds, span.self_seconds), gpu.zip(Some(span.gpu.own_seconds)));
        }
        if gpu.is_some() != span.is_on_a_stream {
            return;
        }
        // A call that is left out does not pay for timing, which cannot delay a stream that has a backlog.
        let host = (span.host_seconds - span.timing_cost).max(0.0);
        let held = gpu.map_or(0.0, |seconds| (seconds - span.gpu.surplus_seconds).max(0.0));
        let delay = span.timing_cost.min(held - span.gpu.queued_seconds).max(0.0);
        span.row.add_sample(call.weight, [host, held, delay]);
        if *is_outermost {
            lock(&self.0.rows.calibration).add_outermost_entry(call.weight, held, delay);
        }
    }
}
