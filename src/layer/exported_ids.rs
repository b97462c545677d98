//! Finds out under which ids a timer is exported.
//!
//! Asking starts the OpenTelemetry span, after which `set_parent` no longer works. So we ask only
//! once it has been left, put in a batch or closed.

use opentelemetry::trace::TraceContextExt;
use tracing::Span;
use tracing_opentelemetry::get_otel_context;

use super::core::ExportMode;
use super::state::ExportedIds;
use super::timer::Timer;
use crate::aggregator::exported_id;
use crate::compat::{handle_if_current, unless_thread_is_ending};

/// Call this inside an entry that is on a stream. It keeps a handle for `trace_ids`, if there is one.
pub fn prepare_to_ask(timer: &Timer) {
    if matches!(timer.core.export(), ExportMode::External(..))
        && is_unknown(timer)
        && let Some(handle) = handle_if_current(&timer.span, || timer.core.subscriber())
    {
        set(timer, ExportedIds::ToBeAsked(handle));
    }
}

/// If the OpenTelemetry layer comes before ours, its span is gone by the time we see the close.
pub fn find_at_exit(timer: &Timer) {
    let mut state = timer.state();
    let is_on_a_stream = state.entries.begun > 0;
    match std::mem::take(&mut state.exported) {
        ExportedIds::ToBeAsked(handle) => {
            drop(state);
            ask_application(timer, &handle);
        }
        ExportedIds::Unknown => {
            drop(state);
            if list(timer) == Some(false) && is_on_a_stream {
                timer.core.shared.selection.evidence.unexported_span.set();
            }
        }
        known => state.exported = known,
    }
}

/// Lists the timer for our span processor, if that will get it. If it had to look for the
/// OpenTelemetry span, it returns whether there is one.
pub fn list(timer: &Timer) -> Option<bool> {
    let core = &timer.core;
    if !matches!(core.export(), ExportMode::Joined) || !is_unknown(timer) {
        return None;
    }
    let Some(context) = get_otel_context(&timer.span, &core.subscriber()?) else {
        return Some(false);
    };
    core.shared.selection.evidence.exported_span.set();
    let (is_recording, id) =
        (context.span().is_recording(), exported_id(context.span().span_context()));
    let mut state = timer.state();
    if matches!(state.exported, ExportedIds::Unknown) {
        let is_listed = is_recording && core.shared.join.list(id);
        state.exported = if is_listed { ExportedIds::Listed(id) } else { ExportedIds::NotExported };
    }
    Some(true)
}

/// Whether the application exports the span by itself. Its `trace_ids` is asked only once.
pub fn is_external(timer: &Timer, handle: &Span) -> bool {
    if matches!(timer.state().exported, ExportedIds::Unknown | ExportedIds::ToBeAsked(_)) {
        ask_application(timer, handle);
    }
    matches!(timer.state().exported, ExportedIds::External(_))
}

fn ask_application(timer: &Timer, handle: &Span) {
    if let ExportMode::External(ids, _) = timer.core.export()
        && let Some(ids) = unless_thread_is_ending(|| ids.ask(handle, timer.core.shared.notices()))
    {
        set(
            timer,
            ids.map_or(ExportedIds::NotExported, |ids| ExportedIds::External(Box::new(ids))),
        );
    }
}

fn is_unknown(timer: &Timer) -> bool {
    matches!(timer.state().exported, ExportedIds::Unknown)
}

/// Dropping a handle calls the subscriber, so the former value is dropped after the lock.
fn set(timer: &Timer, ids: ExportedIds) {
    let _former = std::mem::replace(&mut timer.state().exported, ids);
}
