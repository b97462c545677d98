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

    match registered_as {
        // It waits there until OpenTelemetry has ended the span too, and `processor.rs` brings that.
        Some((id, annotations)) => shared.span_join.add_closed(id, span, annotations, corrections),
        None => shared.aggregator.add_closed(span),
    }
}

/// Counts the host time, and takes from `state` what the aggregator needs.
fn count(timed: &TimedSpan, state: &mut SpanState) -> Box<ClosedSpan> {
    // The exported span also ends at its last exit, however long a handle outlives that. Only a
    // span that is given to `share_batch` is held and not entered while its work is done.
    let is_held = state.batching().is_in_a_batch();
    let mut span =
        describe(timed, state, state.last_exit.filter(|_| !is_held).unwrap_or_else(Instant::now));
    state.has_closed = true;
    let Extras { own_step, suspended, bytes, .. } =
        state.extras.take().map(|extras| *extras).unwrap_or_default();
    if bytes != [0; 2] {
        state.row.add_bytes(bytes, state.is_counted);
    }
    if let Some((since, depth)) = suspended.filter(|_| own_step.is_none()) {
        publish_suspension(&timed.core.shared, state, since, depth);
    }
    let FinishedSpan { host_seconds, self_seconds, is_on_a_stream, .. } = span.record;
    span.record.generation = state
        .is_counted
        .then(|| state.row.close(state.created, [host_seconds, self_seconds], is_on_a_stream));
    span.record.step = own_step.or_else(|| state.step.as_ref()?.totals.upgrade());
    Box::new(span)
}

/// The span as it would be if it had ended at `end`. This counts nothing.
pub fn describe(timed: &TimedSpan, state: &SpanState, end: Instant) -> ClosedSpan {
    let host_seconds = (end - state.created).as_secs_f64();
    let noticeable_cost = &timed.core.shared.selection.adopted().noticeable_cost;
    let record = FinishedSpan {
        row: state.row.clone(),
        generation: None,
        created: state.created,
        host_seconds,
        self_seconds: (host_seconds - state.seconds_inside).clamp(0.0, host_seconds),
        ids: state.sampled_ids,
        is_slowed: noticeable_cost.has_slowed(state.noticeable_cost_before, host_seconds),
        timing_cost: state.timing_cost.as_secs_f64(),
        adopted: state.adopted.clone(),
        calls: state.extras.as_ref().map(|extras| extras.calls).unwrap_or_default(),
        memory: state.memory(),
        step: None,
        labels: state.labels.clone(),
        is_on_a_stream: state.entries.begun > 0,
        gpu: GpuTime::untimed(state.entries.untimed()),
        request: None,
        is_unfinished: false,
        was_exported_early: false,
    };
    ClosedSpan {
        id: timed.id,
        record,
        entries: state.entries.ended,
        batching: state.batching(),
        account: state.account.clone(),
        is_sampled: state.sample_group.is_some(),
        is_covered: !state.entries.is_uncovered,
        export: None,
    }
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
