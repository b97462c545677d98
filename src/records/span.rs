//! The record of a closed span, which gains its GPU time and then its cost.

use std::sync::Arc;
use std::time::Instant;

use opentelemetry::trace::{SpanId, TraceId};

use super::gpu_time::GpuTime;
use crate::base::Untimed;
use crate::stats::{AdoptedEntry, CallsInside, Generation, Row, StepRecord};
use crate::usage::{LabelScope, RequestCost};

/// Consumers get this three times for each span: closed, timed and complete. If it has nothing to wait
/// for, all three come as it closes.
pub struct FinishedSpan {
    /// Its timer's totals, which have had its host time since it closed.
    pub row: Arc<Row>,
    /// A span that began during a pause has none, which keeps it out of the summary.
    pub generation: Option<Generation>,
    /// Its host time runs from then.
    pub created: Instant,
    pub host_seconds: f64,
    /// Those, less the timers that its thread entered inside it.
    pub self_seconds: f64,
    /// It has these only if it is sampled, so that they lead to a span in the backend.
    pub ids: Option<(TraceId, SpanId)>,
    /// Timing an adopted model may have made it noticeably longer than it would have been.
    pub is_slowed: bool,
    /// The seconds of its host time that went into timing adopted spans.
    pub timing_cost: f64,
    pub adopted: Option<AdoptedEntry>,
    pub calls: CallsInside,
    pub memory: Option<Box<TrackedMemory>>,
    /// The step lacks its totals for as long as this is held, which is until the span is timed.
    pub step: Option<Arc<StepRecord>>,
    pub labels: Option<Arc<LabelScope>>,
    pub is_on_a_stream: bool,
    pub gpu: GpuTime,
    /// Only a request has this.
    pub request: Option<Box<RequestCost>>,
    /// It is a request that is still open at shutdown, and comes only as complete.
    pub is_unfinished: bool,
    /// There was no room for its exported form to wait, so that went without the GPU time.
    pub was_exported_early: bool,
}

/// The bytes that were allocated at the first entry of a span with `gpu.memory.track`, and at its last exit.
#[derive(Clone, Default)]
pub struct TrackedMemory {
    pub before: Option<i64>,
    pub after: Option<i64>,
    /// Its `hw.id`, unless they are those of all devices.
    pub device: Option<Arc<str>>,
}

impl TrackedMemory {
    pub fn change(&self) -> Option<i64> {
        Some(self.after? - self.before?)
    }
}

impl FinishedSpan {
    /// Its GPU time or why that is unknown, if it was on a stream.
    pub fn gpu_outcome(&self) -> Option<Result<f64, Untimed>> {
        self.is_on_a_stream.then(|| self.gpu.seconds())
    }

    pub fn gpu_seconds(&self) -> Option<f64> {
        self.gpu_outcome()?.ok()
    }
}
