//! Adds GPU times to the summary, and each span to the totals of its step.

use std::sync::Arc;

use crate::records::{Consumer, FinishedEntry, FinishedSpan, Outcome};
use crate::stats::Statistics;

pub struct SummaryConsumer(pub Arc<Statistics>);

impl Consumer for SummaryConsumer {
    fn take_entry(&self, entry: &FinishedEntry) {
        if let Outcome::Measured(time) = &entry.outcome {
            self.0.note_device(&time.device);
        }
    }

    fn take_timed_span(&self, span: &FinishedSpan) {
        if let Some((generation, outcome)) = span.generation.zip(span.gpu_outcome()) {
            span.row.add_gpu(generation, outcome, span.gpu.surplus_seconds);
        }
        if let Some(step) = &span.step {
            step.add(&span.row.name, span.host_seconds, span.gpu_outcome());
        }
    }
}
