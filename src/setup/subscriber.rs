//! Puts the layers of `init`'s subscriber together.
//!
//! A layer with a filter of its own costs a lookup in the registry for every callback. So layers
//! that want the same spans share a filter, and if all do it is the subscriber's.

use tracing::Dispatch;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry};

use super::console::{self, Console, ConsoleLayer};
use crate::export::Pipeline;
use crate::timing::{BoxedLayer, Timing};

/// Also returns the most verbose level at which any layer may want an event.
pub fn compose(
    timing: &Timing,
    pipeline: Option<&Pipeline>,
    console: Console,
    mut others: Vec<BoxedLayer>,
) -> (Dispatch, LevelFilter) {
    let selection = timing.selection.for_timing(true);
    let exporting = pipeline.map_or_else(Vec::new, |pipeline| pipeline.layers(timing));
    let mut ours = vec![timing.layers_with(exporting, console != Console::Off)];
    match console::layer(console, &selection, timing.open_spans.clone(), timing.notices()) {
        Some(ConsoleLayer::WithinSelection(console)) => ours.push(console),
        Some(ConsoleLayer::Filtered(console)) => others.insert(0, console),
        None => {}
    }
    let levels = others.iter().map(|layer| layer.max_level_hint().unwrap_or(LevelFilter::TRACE));
    let most_verbose = levels.fold(selection.most_verbose(), Ord::max);
    if others.is_empty() && !selection.has_stored_spans() {
        // A second `with` would search all these layers for the registry at every close.
        return (Registry::default().with(Layer::and_then(ours, selection)).into(), most_verbose);
    }
    others.insert(0, ours.with_filter(selection).boxed());
    (Registry::default().with(others).into(), most_verbose)
}
