//! Adds GPU times to the summary, and each span to the totals of its step and of its layer.

use std::sync::Arc;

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
            span.row.add_gpu(generation, outcome, span.gpu.surplus_seconds, span.gpu.own_seconds);
        }
        span.adopted.iter().for_each(|entry| add_adopted(span, entry));
        if let Some(step) = &span.step {
            step.add(&span.row.name, span.host_seconds, span.gpu_outcome());
        }
    }
}

fn add_adopted(span: &FinishedSpan, AdoptedEntry { call, place, is_outermost }: &AdoptedEntry) {
    let (gpu, cost) = (span.gpu_seconds(), span.timing_cost);
    gpu.filter(|_| *is_outermost).inspect(|&seconds| call.add_gpu_time(seconds));
    if !span.generation.is_some_and(|generation| span.row.is_current(generation)) {
        return;
    }
    if let Some(place) = place {
        place.add((span.host_seconds, span.self_seconds), gpu.zip(Some(span.gpu.own_seconds)));
    }
    if gpu.is_some() == span.is_on_a_stream {
        // A call that is left out does not pay for its timing, which delays a stream only where that
        // has no backlog.
        let held = gpu.map_or(0.0, |seconds| {
            let delay = cost.min(seconds - span.gpu.queued_seconds);
            (seconds - span.gpu.surplus_seconds - delay).max(0.0)
        });
        span.row.add_sample(call.weight, (span.host_seconds - cost).max(0.0), held);
    }
}
