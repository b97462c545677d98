//! Puts the layers of `init`'s subscriber together.
//!
//! A layer with a filter of its own costs a lookup in the registry for every callback. So layers
//! that want the same spans share a filter, and if all do it is the subscriber's.

use tracing::Dispatch;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry};

use super::console::{self, Console};
use crate::export::Pipeline;
use crate::timing::{BoxedLayer, Timing};

pub fn compose(
    timing: &Timing,
    pipeline: Option<&Pipeline>,
    mut others: Vec<BoxedLayer>,
) -> Dispatch {
    let selection = timing.selection.for_timing(true);
    let mut ours =
        timing.layers_with(pipeline.map_or_else(Vec::new, |p| p.layers(&timing.selection)));
    match console::layer(&selection, timing.open_spans.clone(), timing.notices()) {
        Console::WithinSelection(console) => ours.push(console),
        Console::Filtered(console) => others.insert(0, console),
    }
    if others.is_empty() && !selection.has_stored_spans() {
        // A second `with` would search all these layers for the registry at every close.
        return Registry::default().with(Layer::and_then(ours, selection)).into();
    }
    others.insert(0, ours.with_filter(selection).boxed());
    Registry::default().with(others).into()
}
