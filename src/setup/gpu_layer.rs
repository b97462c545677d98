//! Our one layer: the timers and, if anything is exported, OpenTelemetry's layers after them.
//!
//! The layers inside it are typed by their subscriber, so they are made only when it joins one. That
//! leaves this type free of parameters, and so fit for any branch of the application's set-up.

use std::any::{Any, TypeId};
use std::fmt;
use std::sync::Arc;

use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Dispatch, Event, Metadata, Subscriber};
use tracing_log::NormalizeEvent;
use tracing_subscriber::filter::Filtered;
use tracing_subscriber::layer::{Context, Filter, Identity};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use super::timing::Timing;
use crate::compat::takes_layer_filters;
use crate::export::ExportLayers;
use crate::export::spans::TraceIds;
use crate::layer::{ExportMode, Selection};

pub type BoxedLayer<S = Registry> = Box<dyn Layer<S> + Send + Sync>;

/// Timers and export, for a subscriber of your own; from
/// [`Builder::build_layer`](crate::Builder::build_layer).
///
/// It has its own filter, so it changes nothing that your other layers see. Do not put it inside a
/// `reload::Layer`, through which tracing-subscriber lets nobody find an OpenTelemetry layer. There
/// it still has its summary, logs and metrics, but exports no span. Reload your filters instead.
///
/// It sets none of OpenTelemetry's globals, so set your propagator yourself. `fmt().finish()` takes
/// the layer, but filters the whole subscriber, so with it nothing can be adopted.
///
/// # When a set-up cannot work
///
/// Each of these gets one warning with its fix, within 3 s or at shutdown. If your filter hides the
/// warning too, it goes straight to standard error.
///
/// - A filter on the whole subscriber hides every GPU span, or the steps, from the start or once
///   it is reloaded. If it is added after our
///   layer and the program has no steps, the warning can take a minute.
/// - The layer was never added, is inside a `reload::Layer`, or was put in by a reload.
/// - `trace_ids` has no endpoint or gives ids of zeros.
/// - You have an OpenTelemetry layer of our release, and no `trace_ids`. Ours then exports no span.
/// - `build_parts` finds no GPU span in an OpenTelemetry layer of our release.
/// - `share_batch` is given a span that is filtered out.
///
/// We cannot see a layer of another release, so without `trace_ids` each span is exported twice, in
/// two traces. Nor can we see into a `reload::Layer`: if yours is in one,
/// `trace_ids` is a must, since two layers of one release panic.
#[must_use = "nothing is timed until this is added to a subscriber, with `.with(layer)`"]
pub struct GpuLayer {
    /// These are taken when the layers are made.
    inputs: Option<LayerInputs>,
    /// A [`BoxedLayer`] for the subscriber's type.
    layers: Option<Box<dyn Any + Send + Sync>>,
    /// `and_then` asks whether we have a filter before there is a subscriber, and this answers.
    stand_in: Filtered<Identity, Selection, Registry>,
    /// This is for a subscriber that takes no filter of a layer's own.
    manual_filter: Option<Selection>,
}

struct LayerInputs {
    timing: Arc<Timing>,
    export: Option<ExportLayers>,
    trace_ids: Option<TraceIds>,
}

impl LayerInputs {
    /// The timing layer comes first, so that it can still ask about a span as that closes.
    #[cfg(feature = "_otlp")]
    fn into_layers<S>(self) -> Vec<BoxedLayer<S>>
    where
        S: Subscriber + for<'a> LookupSpan<'a> + Send + Sync,
    {
        use crate::compat::Conflict;

        let Self { timing, export, trace_ids } = self;
        let layer = timing.new_layer(
            match (export.as_ref().and_then(|own| own.span_queue.clone()), trace_ids) {
                (None, _) => ExportMode::Off,
                (Some(_), None) => ExportMode::Joined,
                (Some(queue), Some(ids)) => ExportMode::External(ids, queue),
            },
        );
        let core = layer.core.clone();
        let mut layers = vec![layer.boxed()];
        let Some(export) = export else { return layers };
        let on_conflict = move |conflict| {
            core.disable_export();
            let message = match conflict {
                Conflict::AnotherLayer => {
                    "no span is exported with its GPU time: the subscriber has an OpenTelemetry \
                     layer of its own, so give the builder trace_ids"
                }
                Conflict::InsideReload => {
                    "no span is exported: our layer is inside a reload::Layer, where tracing-subscriber \
                     hides it from OpenTelemetry; add it with `.with(layer)`, and reload only filters"
                }
            };
            core.shared.notices().once("set-up", "conflict", message);
        };
        let selection = &timing.shared.selection;
        layers.extend(export.for_spans(on_conflict).map(|spans| {
            // This second filter hides the stored spans, which only the timing layer may see.
            match selection.has_stored_spans() && takes_layer_filters::<S>() {
                true => spans.with_filter(selection.clone()).boxed(),
                false => spans.boxed(),
            }
        }));
        layers.extend(export.for_logs().map(Layer::boxed));
        layers
    }

    #[cfg(not(feature = "_otlp"))]
    fn into_layers<S: Subscriber + for<'a> LookupSpan<'a>>(self) -> Vec<BoxedLayer<S>> {
        let Self { timing, export: None, trace_ids: _unused } = self;
        vec![timing.new_layer(ExportMode::Off).boxed()]
    }
}

impl GpuLayer {
    pub(super) fn new(
        timing: &Arc<Timing>,
        export: Option<ExportLayers>,
        trace_ids: Option<TraceIds>,
    ) -> Self {
        let stand_in = Identity::new().with_filter(timing.shared.selection.clone());
        let inputs = Some(LayerInputs { timing: timing.clone(), export, trace_ids });
        Self { inputs, layers: None, stand_in, manual_filter: None }
    }

    fn with<S: Subscriber, T>(&self, call: impl FnOnce(&BoxedLayer<S>) -> T) -> Option<T> {
        self.layers.as_ref()?.downcast_ref().map(call)
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a> + Send + Sync> Layer<S> for GpuLayer {
    fn on_layer(&mut self, subscriber: &mut S) {
        let Some(inputs) = self.inputs.take() else { return };
        let (selection, layers) = (inputs.timing.shared.selection.clone(), inputs.into_layers());
        selection.evidence.subscriber.set();
        // The timing layer alone has no use for events.
        let selection = selection.for_timing(layers.len() > 1);
        let mut layers: BoxedLayer<S> = if takes_layer_filters::<S>() {
            layers.with_filter(selection).boxed()
        } else {
            self.manual_filter = Some(selection);
            layers.boxed()
        };
        layers.on_layer(subscriber);
        self.layers = Some(Box::new(layers));
    }

    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.with::<S, _>(|layers| layers.on_register_dispatch(subscriber));
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.with::<S, _>(|layers| layers.register_callsite(metadata)).unwrap_or(Interest::always())
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        if let Some(selection) = &self.manual_filter {
            return Filter::<S>::max_level_hint(selection);
        }
        self.with::<S, _>(|layers| layers.max_level_hint())?
    }

    fn enabled(&self, metadata: &Metadata<'_>, context: Context<'_, S>) -> bool {
        self.with(|layers| layers.enabled(metadata, context)).unwrap_or(true)
    }

    fn event_enabled(&self, event: &Event<'_>, context: Context<'_, S>) -> bool {
        self.with(|layers| layers.event_enabled(event, context)).unwrap_or(true)
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(inputs) = &self.inputs {
            inputs.timing.shared.selection.evidence.swapped_in.set();
        }
        if self
            .manual_filter
            .as_ref()
            .is_none_or(|selection| selection.passes(attributes.metadata()))
        {
            self.with(|layers| layers.on_new_span(attributes, id, context));
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let passes = |selection: &Selection| {
            selection.passes(event.normalized_metadata().as_ref().unwrap_or(event.metadata()))
        };
        if self.manual_filter.as_ref().is_none_or(passes) {
            self.with(|layers| layers.on_event(event, context));
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        self.with(|layers| layers.on_record(id, values, context));
    }

    fn on_follows_from(&self, id: &Id, follows: &Id, context: Context<'_, S>) {
        self.with(|layers| layers.on_follows_from(id, follows, context));
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        self.with(|layers| layers.on_enter(id, context));
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        self.with(|layers| layers.on_exit(id, context));
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        self.with(|layers| layers.on_close(id, context));
    }

    #[expect(unsafe_code)]
    unsafe fn downcast_raw(&self, id: TypeId) -> Option<*const ()> {
        if id == TypeId::of::<Self>() {
            return Some(std::ptr::from_ref(self).cast());
        }
        // SAFETY: each layer lives as long as `self`, and vouches for its own answer.
        unsafe {
            let inner = self.with::<S, _>(|layers| layers.downcast_raw(id));
            inner.unwrap_or_else(|| self.stand_in.downcast_raw(id))
        }
    }
}

impl fmt::Debug for GpuLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuLayer").finish_non_exhaustive()
    }
}
