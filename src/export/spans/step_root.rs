//! The span that all ranks' steps of one number are children of. One rank exports it.

use opentelemetry::trace::{SpanContext, SpanId, TraceId};
use opentelemetry_sdk::trace::SpanData;

use super::outgoing::plain_span;
use crate::base::names::{JOB_STEP, STEP, STEP_EPOCH, STEP_NUMBER};

/// It follows from the trace's id, so a step's span shows by itself that it has such a parent.
pub fn step_root_id(trace: TraceId) -> SpanId {
    SpanId::from((u128::from_be_bytes(trace.to_bytes()) >> 64) as u64 | 1)
}

/// It has the times of this rank's step, since those of the others are not known here.
pub fn root_of(step: &SpanData) -> Option<SpanData> {
    let (own, id) = (&step.span_context, step.parent_span_id);
    let shared =
        step.attributes.iter().filter(|a| [STEP_NUMBER, STEP_EPOCH].contains(&a.key.as_str()));
    (step.name == STEP && id == step_root_id(own.trace_id())).then(|| {
        let root =
            SpanContext::new(own.trace_id(), id, own.trace_flags(), false, Default::default());
        let (scope, times) = (step.instrumentation_scope.clone(), (step.start_time, step.end_time));
        plain_span(root, SpanId::INVALID, JOB_STEP, scope, times, shared.cloned().collect())
    })
}
