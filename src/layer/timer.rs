//! A span that we time, and how it is found in the registry's extensions.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use smallvec::SmallVec;
use tracing::span::Id;
use tracing::{Dispatch, Span};
use tracing_subscriber::Registry;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::adoption::Stored;
use super::core::LayerCore;
use super::state::{ExportedIds, SpanState};
use crate::base::{UniqueId, lock};

pub struct Timer {
    pub core: Arc<LayerCore>,
    /// The aggregator knows it by the first of these, and its subscriber by the second.
    pub id: UniqueId,
    pub span: Id,
    /// The nearest timer among its ancestors.
    pub parent: Weak<Timer>,
    /// It has a lock of its own, since the registry's must not be held while we call anyone.
    state: Mutex<SpanState>,
}

impl Timer {
    pub fn new(
        core: &Arc<LayerCore>,
        span: &Id,
        parent: Option<&Arc<Self>>,
        state: SpanState,
    ) -> Arc<Self> {
        let (core, span, parent) =
            (core.clone(), span.clone(), parent.map_or_else(Weak::new, Arc::downgrade));
        Arc::new(Self { core, id: UniqueId::next(), span, parent, state: Mutex::new(state) })
    }

    /// While this is held, call neither CUDA nor the application's code.
    pub fn state(&self) -> MutexGuard<'_, SpanState> {
        lock(&self.state)
    }

    /// The timer of a handle, in the first of our layers that has it.
    pub fn of(span: &Span) -> Option<Arc<Self>> {
        span.with_subscriber(|(id, subscriber)| {
            let span = span_in(subscriber, id)?;
            let extensions = span.extensions();
            let timer = extensions.get::<Extension>()?.0.iter().find_map(Tracked::timer)?;
            (!timer.core.shared.origin.is_inherited()).then(|| timer.clone())
        })?
    }
}

pub fn span_in<'a>(subscriber: &'a Dispatch, id: &Id) -> Option<SpanRef<'a, Registry>> {
    subscriber.downcast_ref::<Registry>()?.span(id)
}

/// What one layer keeps of a span.
#[derive(Clone)]
pub enum Tracked {
    Timer(Arc<Timer>),
    Stored(Arc<Stored>),
}

/// A span has one extension of each type, and a subscriber may have several of our layers.
struct Extension(SmallVec<[Tracked; 1]>);

impl Tracked {
    pub fn attach_to<S: for<'a> LookupSpan<'a>>(self, span: &SpanRef<'_, S>) {
        let mut extensions = span.extensions_mut();
        match extensions.get_mut::<Extension>() {
            Some(others) => others.0.push(self),
            None => extensions.insert(Extension([self].into())),
        }
    }

    pub fn find<S: for<'a> LookupSpan<'a>>(
        span: &SpanRef<'_, S>,
        layer: &LayerCore,
    ) -> Option<Self> {
        let is_of_layer = |tracked: &&Self| match tracked {
            Self::Timer(timer) => timer.core.id == layer.id,
            Self::Stored(stored) => stored.layer == layer.id,
        };
        span.extensions().get::<Extension>()?.0.iter().find(is_of_layer).cloned()
    }

    pub fn timer(&self) -> Option<&Arc<Timer>> {
        if let Self::Timer(timer) = self { Some(timer) } else { None }
    }
}

impl Drop for Extension {
    /// The registry drops this once every layer has seen the span close. If our span processor has
    /// not had the span by then, it never will.
    fn drop(&mut self) {
        let timers = self.0.iter().filter_map(Tracked::timer);
        for timer in timers.filter(|timer| !timer.core.shared.origin.is_inherited()) {
            let exported = std::mem::take(&mut timer.state().exported);
            if let ExportedIds::Listed(id) = exported {
                timer.core.shared.join.unlist(id);
            }
        }
    }
}
