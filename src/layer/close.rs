//! When a timed span closes, its host time is counted, and the aggregator gets the rest.
//!
//! The host time crosses no queue on its way to the summary. That is why it is exact under any
//! load, and why `summary()` has a span that closed just before the call.

use std::time::Instant;

use super::core::{ExportMode, Shared};
use super::exported_ids;
use super::state::{ExportedIds, Extras, SpanState};
use super::timed_span::TimedSpan;
use crate::aggregator::ClosedSpan;
use crate::export::spans::PendingExport;
use crate::records::{FinishedEntry, FinishedSpan, GpuTime, Outcome, Position};

pub fn close(timed: &TimedSpan) {
    let shared = &timed.core.shared;
    // A span that was never entered can be registered only now, and only if our layer comes first.
    exported_ids::register_for_join(timed);

    let mut state = timed.state();
    let fields = timed.core.keeps_fields.then(|| std::mem::take(&mut state.fields));
    let (annotations, corrections) = (state.annotations(), state.corrections(fields));
    let mut span = count(timed, &mut state);
    let has_child = span.record.is_on_a_stream || corrections.is_request;
    let registered_as = match (&state.exported, timed.core.export()) {
        (ExportedIds::External(ids), ExportMode::External(_, queue)) if has_child => {
            let name = corrections.name.clone().unwrap_or_else(|| state.row.name.clone());
            span.export =
                Some(PendingExport::of_child((**ids).clone(), name, annotations, queue.clone()));
            None
        }
        (ExportedIds::Registered(id), _) => Some((*id, annotations)),
        _ => None,
    };
    // This may be the last holder of a stream, which is not to be released under the lock.
    let _stream = state.runs_on.take();
    drop(state);

    if has_cost_for_parent(&span)
        && let Some(parent) = timed.parent.upgrade()
    {
        span.cost.parent = Some(parent.state().cost.inner.get_or_insert_default().clone());
    }
    match registered_as {
        // It waits there until OpenTelemetry has ended the span too, and `processor.rs` brings that.
        Some((id, annotations)) => shared.span_join.add_closed(id, span, annotations, corrections),
        None => shared.aggregator.add_closed(span),
    }
}

/// Counts the host time, and takes from `state` what the aggregator needs.
fn count(timed: &TimedSpan, state: &mut SpanState) -> Box<ClosedSpan> {
    // The exported span also ends at its last exit, however long a handle outlives that. Only a
    // request, which is a span given to `share_batch`, is held and not entered while its work is done.
    let end = state.last_exit.filter(|_| !state.is_request()).unwrap_or_else(Instant::now);
    let (host_seconds, is_on_a_stream) =
        ((end - state.created).as_secs_f64(), state.entries.begun > 0);
    let Extras { own_step, suspended, batching, bytes, .. } =
        state.extras.take().map(|extras| *extras).unwrap_or_default();
    if bytes != [0; 2] {
        state.row.add_bytes(bytes, state.is_counted);
    }
    if let Some((since, depth)) = suspended.filter(|_| own_step.is_none()) {
        publish_suspension(&timed.core.shared, state, since, depth);
    }
    let record = FinishedSpan {
        row: state.row.clone(),
        generation: state
            .is_counted
            .then(|| state.row.close(state.created, host_seconds, is_on_a_stream)),
        host_seconds,
        step: own_step.or_else(|| state.step.as_ref()?.totals.upgrade()),
        labels: state.labels.clone(),
        is_on_a_stream,
        gpu: GpuTime::untimed(state.entries.untimed()),
        request: None,
        was_exported_early: false,
    };
    let (entries, cost) = (state.entries.ended, std::mem::take(&mut state.cost));
    Box::new(ClosedSpan { id: timed.id, record, entries, batching, cost, export: None })
}

/// An async step waits for a future between that future's polls too.
fn publish_suspension(shared: &Shared, state: &SpanState, since: Instant, depth: u16) {
    let step = state.step.as_ref().and_then(|step| step.work.upgrade());
    let Some(until) = state.last_exit.filter(|_| step.is_some_and(|step| step.is_async)) else {
        return;
    };
    shared.aggregator.outputs.publish_entry(&FinishedEntry {
        position: Position { name: state.row.id, is_in_loop: true, depth, ..Position::default() },
        host: since..until,
        step: None,
        labels: None,
        details: None,
        outcome: Outcome::Suspended,
    });
}

/// Whether it has GPU time that its parent's own does not cover. A batch's goes to its requests.
fn has_cost_for_parent(ClosedSpan { record, batching, cost, .. }: &ClosedSpan) -> bool {
    let has_own = record.is_on_a_stream && !cost.is_in_parents_time();
    let is_in_a_window = !record.is_on_a_stream && cost.is_in_parents_time();
    (has_own || cost.inner.is_some() && !is_in_a_window || batching.is_request())
        && batching.requests.is_none()
}
