//! The one layer for an application's own subscriber.
//!
//! The layers inside it are typed by their subscriber, so they are made only when it joins one. That
//! leaves this type free of parameters, and so fit for any branch of the application's set-up.

use std::any::{Any, TypeId, type_name};
use std::fmt;
use std::sync::Arc;

use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Dispatch, Event, Metadata, Subscriber};
use tracing_log::NormalizeEvent;
use tracing_subscriber::filter::Filtered;
use tracing_subscriber::layer::{Context, Identity};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use super::handle::Handle;
use crate::timing::{BoxedLayer, Selection, TimingLayer};

/// Timers and export, for a subscriber of your own; from
/// [`Builder::build_layer`](crate::Builder::build_layer).
///
/// It has its own filter, so it changes nothing that your other layers see. Do not put it inside a
/// `reload::Layer`, which hides it from [`share_batch`](crate::share_batch).
///
/// It sets none of OpenTelemetry's globals, so set your propagator yourself. `fmt().finish()` takes
/// the layer, but filters the whole subscriber, so with it nothing can be adopted.
///
/// # When a set-up cannot work
///
/// Each of these gets one warning with its fix, within 3 s or at shutdown. If your filter hides the
/// warning too, it goes straight to standard error.
///
/// - A filter on the whole subscriber hides every GPU span, or the steps. If it is added after our
///   layer and the program has no steps, the warning can take a minute.
/// - The layer was never added, or `trace_ids` has no endpoint or gives ids of zeros.
/// - You have an OpenTelemetry layer of our release, and no `trace_ids`. Ours then exports no span.
/// - `build_parts` finds no GPU span in an OpenTelemetry layer of our release.
/// - `share_batch` is given a span that is filtered out.
///
/// We cannot see a layer of another release, so without `trace_ids` each span is exported twice, in
/// two traces. Nor can we see into a `reload::Layer`: keep ours out of one, and if yours is in one,
/// `trace_ids` is a must, since two layers of one release panic.
#[must_use = "nothing is timed until this is added to a subscriber, with `.with(layer)`"]
pub struct GpuLayer {
    /// This is taken when the layers are made.
    handle: Option<Handle>,
    /// A [`BoxedLayer`] for the subscriber's type.
    layers: Option<Box<dyn Any + Send + Sync>>,
    /// The timing layer, if it is the only one. It knows its own spans, so it gets their entries, exits
    /// and closes directly. For each of those, the filter would look in the registry.
    timers: Option<Arc<TimingLayer>>,
    /// `and_then` asks whether we have a filter before there is a subscriber, and this answers.
    stand_in: Filtered<Identity, Selection, Registry>,
    /// This is for a subscriber that takes no filter of a layer's own.
    by_hand: Option<Selection>,
}

/// What the timing layer still gets through the filter, if it is the only one.
struct Openings(Arc<TimingLayer>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Openings {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        Layer::<S>::on_register_dispatch(&*self.0, subscriber);
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        self.0.on_new_span(attributes, id, context);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        self.0.on_record(id, values, context);
    }
}

impl GpuLayer {
    pub(super) fn new(handle: Handle) -> Self {
        let stand_in = Identity::new().with_filter(handle.running().timing.selection.clone());
        Self { handle: Some(handle), layers: None, timers: None, stand_in, by_hand: None }
    }

    #[inline]
    fn with<S: Subscriber, T>(&self, call: impl FnOnce(&BoxedLayer<S>) -> T) -> Option<T> {
        self.layers.as_ref()?.downcast_ref().map(call)
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a> + Send + Sync> Layer<S> for GpuLayer {
    fn on_layer(&mut self, subscriber: &mut S) {
        let Some(handle) = self.handle.take() else { return };
        let (timing, pipeline) = (&handle.running().timing, &handle.running().pipeline);
        let exporting = pipeline.as_ref().map_or_else(Vec::new, |own| own.layers(timing));
        let selection = timing.selection.for_timing(!exporting.is_empty());
        // What `fmt().finish()` returns panics if it is given a filter, and only its name says so.
        let mut layers = if type_name::<S>().contains("tracing_subscriber::fmt::Subscriber<") {
            self.by_hand = Some(selection);
            timing.layers_with(exporting, false)
        } else if exporting.is_empty() {
            let timers = self.timers.insert(Arc::new(timing.layer_alone(false)));
            Openings(timers.clone()).with_filter(selection).boxed()
        } else {
            timing.layers_with(exporting, false).with_filter(selection).boxed()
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
        self.with::<S, _>(|layers| layers.max_level_hint())?
    }

    fn enabled(&self, metadata: &Metadata<'_>, context: Context<'_, S>) -> bool {
        self.with(|layers| layers.enabled(metadata, context)).unwrap_or(true)
    }

    fn event_enabled(&self, event: &Event<'_>, context: Context<'_, S>) -> bool {
        self.with(|layers| layers.event_enabled(event, context)).unwrap_or(true)
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if self.by_hand.as_ref().is_none_or(|selection| selection.passes(attributes.metadata())) {
            self.with(|layers| layers.on_new_span(attributes, id, context));
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let passes = |selection: &Selection| {
            selection.passes(event.normalized_metadata().as_ref().unwrap_or(event.metadata()))
        };
        if self.by_hand.as_ref().is_none_or(passes) {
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
        match &self.timers {
            Some(timers) => timers.on_enter(id, context),
            None => _ = self.with(|layers| layers.on_enter(id, context)),
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        match &self.timers {
            Some(timers) => timers.on_exit(id, context),
            None => _ = self.with(|layers| layers.on_exit(id, context)),
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        match &self.timers {
            Some(timers) => timers.on_close(id, context),
            None => _ = self.with(|layers| layers.on_close(id, context)),
        }
    }

    #[inline]
    #[expect(unsafe_code)]
    unsafe fn downcast_raw(&self, id: TypeId) -> Option<*const ()> {
        // Every close of a handle searches the subscriber for this, several times.
        if id == TypeId::of::<Registry>() {
            return None;
        }
        if id == TypeId::of::<Self>() {
            return Some(std::ptr::from_ref(self).cast());
        }
        // SAFETY: each layer lives as long as `self`, and vouches for its own answer.
        unsafe {
            if let Some(timers) = self.timers.as_deref() {
                return Layer::<S>::downcast_raw(timers, id).or(self.stand_in.downcast_raw(id));
            }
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
