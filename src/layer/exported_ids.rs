//! Finds out under which ids a timed span is exported.
//!
//! Asking starts the OpenTelemetry span, after which `set_parent` no longer works. So we ask only
//! once it has been left, put in a batch or closed.

use opentelemetry::trace::TraceContextExt;
use tracing::Span;
use tracing_opentelemetry::get_otel_context;

use super::core::ExportMode;
use super::state::ExportedIds;
use super::timed_span::TimedSpan;
use crate::aggregator::exported_id;
use crate::compat::{handle_if_current, unless_thread_is_ending};

/// Call this inside an entry that is on a stream. It keeps a handle for `trace_ids`, if there is one.
pub fn keep_handle_for_trace_ids(timed: &TimedSpan) {
    if matches!(timed.core.export(), ExportMode::External(..))
        && is_unknown(timed)
        && let Some(handle) = handle_if_current(&timed.span, || timed.core.subscriber())
    {
        set(timed, ExportedIds::ToBeAsked(handle));
    }
}

/// Finds the ids at the first exit. The close is too late if the application has put its own
/// OpenTelemetry layer before ours, since that layer's span is gone by then.
pub fn find_at_exit(timed: &TimedSpan) {
    let mut state = timed.state();
    let is_on_a_stream = state.entries.begun > 0;
    match std::mem::take(&mut state.exported) {
        ExportedIds::ToBeAsked(handle) => {
            drop(state);
            ask_application(timed, &handle);
        }
        ExportedIds::Unknown => {
            drop(state);
            if register_for_join(timed) == Some(false) && is_on_a_stream {
                timed.core.shared.selection.evidence.unexported_span.set();
            }
        }
        known => state.exported = known,
    }
}

/// Registers the span's exported id, if our span processor will get the span. Without this it would
/// leave with no GPU time. If it had to look for the OpenTelemetry span, it returns whether there is one.
pub fn register_for_join(timed: &TimedSpan) -> Option<bool> {
    let core = &timed.core;
    if !matches!(core.export(), ExportMode::Joined) || !is_unknown(timed) {
        return None;
    }
    let Some(context) = get_otel_context(&timed.span, &core.subscriber()?) else {
        return Some(false);
    };
    core.shared.selection.evidence.exported_span.set();
    let (is_recording, id) =
        (context.span().is_recording(), exported_id(context.span().span_context()));
    let is_sampled = context.span().span_context().is_sampled();
    let mut state = timed.state();
    if matches!(state.exported, ExportedIds::Unknown) {
        let is_registered = is_recording && core.shared.span_join.register(id);
        state.exported =
            if is_registered { ExportedIds::Registered(id) } else { ExportedIds::NotExported };
        state.sampled_ids = (is_recording && is_sampled).then_some(id);
    }
    Some(true)
}

/// Whether the application exports the span by itself. Its `trace_ids` is asked only once.
pub fn is_external(timed: &TimedSpan, handle: &Span) -> bool {
    if matches!(timed.state().exported, ExportedIds::Unknown | ExportedIds::ToBeAsked(_)) {
        ask_application(timed, handle);
    }
    matches!(timed.state().exported, ExportedIds::External(_))
}

fn ask_application(timed: &TimedSpan, handle: &Span) {
    if let ExportMode::External(ids, _) = timed.core.export()
        && let Some(ids) = unless_thread_is_ending(|| ids.ask(handle, timed.core.shared.notices()))
    {
        timed.state().sampled_ids = ids.as_ref().map(exported_id);
        set(
            timed,
            ids.map_or(ExportedIds::NotExported, |ids| ExportedIds::External(Box::new(ids))),
        );
    }
}

fn is_unknown(timed: &TimedSpan) -> bool {
    matches!(timed.state().exported, ExportedIds::Unknown)
}

/// Dropping a handle calls the subscriber, so the former value is dropped after the lock.
fn set(timed: &TimedSpan, ids: ExportedIds) {
    let _former = std::mem::replace(&mut timed.state().exported, ids);
}
