//! What happens when an adopted span is entered: it joins a call, and is timed or left out with that.

use std::sync::Arc;

use tracing::Metadata;
use tracing::span::Id;

use super::stack::SpanStack;
use crate::analysis::{MAX_LAYER_DEPTH, MAX_LAYERS};
use crate::base::names::OTEL_NAME;
use crate::layer::adoption::calls::{self, Treatment};
use crate::layer::adoption::{Stored, entries, has_just_made_one};
use crate::layer::core::LayerCore;
use crate::layer::state::SpanState;
use crate::stats::TimedCall;

/// Begins an entry if it is one more of a call that is left out, and returns whether it is.
///
/// A service has hundreds of these in each token, so they are counted by their callsite's name.
/// Finding the stored span would cost several cache misses.
pub fn enter_if_left_out(span: &Id, metadata: &Metadata<'_>, layer: &LayerCore) -> bool {
    if !layer.adopted().includes(metadata) || metadata.fields().field(OTEL_NAME).is_some() {
        return false;
    }
    let is_counted = match entries::inherited(layer.id) {
        Some(Treatment::LeftOut { is_counted }) => Some(is_counted),
        None if !has_just_made_one() => {
            let around = SpanStack::with(|stack| Some(stack.innermost(layer)?.timed.id));
            calls::join_if_left_out(span, layer.id, around)
        }
        _ => None,
    };
    is_counted.map(|is_counted| leave_out(span, metadata.name(), is_counted, layer)).is_some()
}

fn leave_out(span: &Id, name: &str, is_counted: bool, layer: &LayerCore) {
    if is_counted {
        layer.shared.statistics().rows.named(name).add_left_out();
    }
    entries::enter_left_out(span, layer.id, is_counted);
}

/// Begins any other entry. If it is an outermost one, this returns how many of those the span has had.
///
/// It calls the whole subscriber, so no lock of ours may be held.
pub fn enter(span: &Id, stored: &Arc<Stored>, layer: &LayerCore) -> Option<u64> {
    let adopted = layer.adopted();
    let (around, parent) = SpanStack::with(|stack| {
        stack.innermost(layer).map(|frame| (frame.timed.id, frame.timed.span.clone()))
    })
    .unzip();
    stored.note_entry();
    let (treatment, number) = match entries::inherited(layer.id) {
        Some(treatment) => (treatment, None),
        None => {
            let number = stored.count_outermost_entry();
            let begin = || begin_call(adopted.begin_call(stored, number), layer);
            let (treatment, ended) = calls::join(span, stored, around, begin)?;
            ended.inspect(|span| adopted.call_spans.close(span));
            (treatment, Some(number))
        }
    };
    match treatment {
        Treatment::Timed(call) => {
            entries::enter_timed((span, stored), &call, parent, adopted, &layer.subscriber()?);
        }
        Treatment::LeftOut { is_counted } => leave_out(span, stored.name(), is_counted, layer),
    }
    number
}

/// Tells the timed span that this thread is inside of a new call, which is `timed` or left out.
fn begin_call(timed: Option<Arc<TimedCall>>, layer: &LayerCore) -> Treatment {
    SpanStack::with(|stack| {
        stack.innermost(layer)?.timed.state().extras().calls.add(timed.as_deref());
        Some(())
    });
    let is_counted = !layer.shared.statistics().clock.is_paused();
    timed.map_or(Treatment::LeftOut { is_counted }, Treatment::Timed)
}

/// Gives a new stand-in its call, and its place among the model's layers.
pub fn open_stand_in(state: &mut SpanState, layer: &LayerCore) {
    let model = &layer.shared.statistics().rows.layers;
    state.adopted = entries::describe_stand_in(layer.id, &state.row.name, model);
    if state.adopted.as_ref().is_some_and(|entry| entry.place.is_none()) {
        let message = format_args!(
            "the adopted model is too large for the summary's tree, which holds up to {MAX_LAYERS} \
             layers, {MAX_LAYER_DEPTH} deep. The rest count only in their timers; leave modules out \
             with TRACING_GPU_FILTER"
        );
        layer.shared.notices().once("adoption", "layers", message);
    }
    if let Some(one_in) = layer.adopted().one_in.filter(|&one_in| one_in > 1 && state.is_counted) {
        state.row.mark_as_sample(one_in);
    }
}
