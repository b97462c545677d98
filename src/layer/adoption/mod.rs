//! Times spans that a library makes once, stores, and enters on every call.
//!
//! `tracing-opentelemetry` would export such a span once, when it is dropped, and file its children
//! under whichever trace was current at load. So a `stored` span is hidden from that layer, and
//! each timed entry gets a *stand-in*: an ordinary span with the same callsite and fields, which
//! lives for that entry alone. Timing, export, events and children then need no special case.
//!
//! Entries are grouped into `calls` of the model, and the `budget` says which of those are timed. The
//! entries of the others are `left_out`.

mod budget;
mod calls;
mod left_out;
mod stand_ins;
mod stored;
mod targets;

use std::sync::Arc;

use tracing::span::Id;
use tracing::{Dispatch, Metadata};

pub use calls::is_call_span;
pub use stand_ins::{describe_stand_in, is_making_stand_in, record, stored_behind, thread_cost};
pub use stored::Stored;
pub use targets::Adopted;

use crate::base::UniqueId;
use crate::base::names::OTEL_NAME;
use crate::stats::{Statistics, TimedCall};
use calls::Treatment;

/// What an entry needs of the layer that it is made in.
pub trait Surroundings {
    fn id(&self) -> UniqueId;
    fn adopted(&self) -> &Adopted;
    fn statistics(&self) -> &Statistics;
    fn subscriber(&self) -> Option<Dispatch>;
    /// The timed span that this thread is inside.
    fn innermost(&self) -> Option<(UniqueId, Id)>;
    /// Tells that span of a call that begins inside it, and that is `timed` or left out.
    fn note_call(&self, timed: Option<&TimedCall>);
}

/// Begins an entry if it is one more of a call that is left out, and returns whether it is.
pub fn enter_if_left_out(span: &Id, metadata: &Metadata<'_>, layer: &impl Surroundings) -> bool {
    if !layer.adopted().includes(metadata) || metadata.fields().field(OTEL_NAME).is_some() {
        return false;
    }
    let is_counted = left_out::innermost(layer.id()).or_else(|| {
        let is_outermost = stand_ins::innermost_call(layer.id()).is_none();
        let around = || layer.innermost().map(|own| own.0);
        (is_outermost && !stored::has_just_made_one())
            .then(|| calls::join_if_left_out(span, layer.id(), around()))?
    });
    let Some(is_counted) = is_counted else { return false };
    if is_counted {
        layer.statistics().rows.named(metadata.name()).add_left_out();
    }
    left_out::enter(span, layer.id(), is_counted);
    true
}

/// Begins any other entry. If it is an outermost one, this returns how many of those the span has had.
///
/// It calls the whole subscriber, so no lock of ours may be held.
pub fn enter(span: &Id, stored: &Arc<Stored>, layer: &impl Surroundings) -> Option<u64> {
    let (adopted, statistics) = (layer.adopted(), layer.statistics());
    let (around, parent) = layer.innermost().unzip();
    stored.note_entry();
    let inherited = left_out::innermost(layer.id())
        .map(|is_counted| Treatment::LeftOut { is_counted })
        .or_else(|| stand_ins::innermost_call(layer.id()).map(Treatment::Timed));
    let number = inherited.is_none().then(|| stored.count_outermost_entry());
    let treatment = inherited.or_else(|| {
        let begin = || {
            let call = adopted.begin_call(stored, number.unwrap_or_default());
            layer.note_call(call.as_deref());
            let left_out = || Treatment::LeftOut { is_counted: !statistics.clock.is_paused() };
            call.map_or_else(left_out, Treatment::Timed)
        };
        let (treatment, ended) = calls::join(span, stored, around, begin)?;
        ended.inspect(|span| adopted.call_spans.close(span));
        Some(treatment)
    })?;
    match treatment {
        Treatment::Timed(call) => {
            stand_ins::enter((span, stored), &call, parent, adopted, &layer.subscriber()?);
        }
        Treatment::LeftOut { is_counted } => {
            if is_counted {
                statistics.rows.named(stored.name()).add_left_out();
            }
            left_out::enter(span, layer.id(), is_counted);
        }
    }
    number
}

/// Ends the span's innermost entry on this thread. Returns false if it is no stored span, or has none.
pub fn exit(span: &Id, layer: &impl Surroundings) -> bool {
    left_out::exit(span, layer.id())
        || stand_ins::exit(span, layer.id(), layer.adopted(), || layer.subscriber())
}
