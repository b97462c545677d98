//! A span that we time, and how it is found in the registry's extensions.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use foldhash::HashMap;
use smallvec::SmallVec;
use tracing::span::Id;
use tracing::{Dispatch, Span};
use tracing_subscriber::Registry;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::adoption::Stored;
use super::core::LayerCore;
use super::state::{ExportedIds, SpanState};
use crate::base::{UniqueId, Values, lock};
use crate::usage::Account;

pub struct TimedSpan {
    pub core: Arc<LayerCore>,
    /// The aggregator knows it by this, which is never reused.
    pub id: UniqueId,
    /// Its id in the subscriber.
    pub span: Id,
    /// The nearest timed span among its ancestors.
    pub parent: Weak<TimedSpan>,
    /// It has a lock of its own, since the registry's must not be held while we call anyone.
    state: Mutex<SpanState>,
    is_open: Mutex<bool>,
}

impl TimedSpan {
    pub fn new(
        core: &Arc<LayerCore>,
        span: &Id,
        parent: Option<&Arc<Self>>,
        state: SpanState,
    ) -> Arc<Self> {
        let (core, span, parent) =
            (core.clone(), span.clone(), parent.map_or_else(Weak::new, Arc::downgrade));
        let (state, is_open) = (Mutex::new(state), Mutex::new(true));
        Arc::new(Self { core, id: UniqueId::next(), span, parent, state, is_open })
    }

    /// While this is held, call neither CUDA nor the application's code.
    pub fn state(&self) -> MutexGuard<'_, SpanState> {
        lock(&self.state)
    }

    /// Its account, which this opens if need be, with those of its ancestors.
    pub fn account(&self) -> Arc<Account> {
        if let Some(account) = &self.state().account {
            return account.clone();
        }
        let (mut lacking, mut parent, mut next) = (Vec::new(), None, self.parent.upgrade());
        while let Some(ancestor) = next.take() {
            let state = ancestor.state();
            if state.has_closed || state.account.is_some() {
                parent = state.account.clone();
            } else {
                drop(state);
                next = ancestor.parent.upgrade();
                lacking.push(ancestor);
            }
        }
        for ancestor in lacking.iter().rev() {
            let mut state = ancestor.state();
            if !state.has_closed {
                parent = Some(state.open_account(ancestor.id, parent));
            }
        }
        self.state().open_account(self.id, parent)
    }

    /// Keeps the span from closing while `ask` runs, since asking OpenTelemetry about a closed span
    /// would panic. This is for a thread that has no handle of it.
    pub fn while_open<T>(&self, ask: impl FnOnce() -> Option<T>) -> Option<T> {
        let is_open = lock(&self.is_open);
        is_open.then(ask)?
    }

    /// The timed span of a handle, in the first of our layers that has it.
    pub fn of(span: &Span) -> Option<Arc<Self>> {
        span.with_subscriber(|(id, subscriber)| {
            let span = span_in(subscriber, id)?;
            let extensions = span.extensions();
            let timed = extensions.get::<Extension>()?.0.iter().find_map(Tracked::timed)?;
            (!timed.core.shared.origin.is_inherited()).then(|| timed.clone())
        })?
    }
}

pub fn span_in<'a>(subscriber: &'a Dispatch, id: &Id) -> Option<SpanRef<'a, Registry>> {
    subscriber.downcast_ref::<Registry>()?.span(id)
}

/// Gives `read` the fields of a span, if one of our layers keeps them.
///
/// A forked child may have inherited their lock locked, and then gets none in place of waiting.
pub fn kept_fields<T>(span: &SpanRef<'_, Registry>, read: impl FnOnce(&Values) -> T) -> Option<T> {
    let extensions = span.extensions();
    let mut all = extensions.get::<Extension>()?.0.iter().filter_map(Tracked::timed);
    let timed = all.find(|timed| timed.core.keeps_fields)?;
    let state = match timed.core.shared.origin.is_inherited() {
        true => timed.state.try_lock().ok(),
        false => Some(timed.state()),
    };
    Some(read(state.as_ref().map_or(&Values::default(), |state| &state.fields)))
}

/// The timed spans that have not closed, by their layer's id and their own in its subscriber.
///
/// Shutdown exports those that are left, and the registry cannot list them. Ancestors and closing
/// spans are found here too, and not in their extensions. tracing-subscriber's console locks those
/// while it formats a field, which may open a span, or panic and so poison the lock.
#[derive(Default)]
pub struct OpenSpans(Mutex<HashMap<(UniqueId, Id), Weak<TimedSpan>>>);

impl OpenSpans {
    pub(super) fn add(&self, timed: &Arc<TimedSpan>) {
        lock(&self.0).insert((timed.core.id, timed.span.clone()), Arc::downgrade(timed));
    }

    pub(super) fn get(&self, layer: &LayerCore, span: &Id) -> Option<Arc<TimedSpan>> {
        lock(&self.0).get(&(layer.id, span.clone()))?.upgrade()
    }

    pub(super) fn close(&self, layer: &LayerCore, span: &Id) -> Option<Arc<TimedSpan>> {
        let timed = lock(&self.0).remove(&(layer.id, span.clone()))?.upgrade()?;
        *lock(&timed.is_open) = false;
        Some(timed)
    }

    /// The oldest comes first.
    pub(super) fn all(&self) -> Vec<Arc<TimedSpan>> {
        let mut all = Vec::from_iter(lock(&self.0).values().filter_map(Weak::upgrade));
        all.sort_unstable_by_key(|timed| timed.id);
        all
    }
}

/// What one layer keeps of a span.
#[derive(Clone)]
pub enum Tracked {
    Timed(Arc<TimedSpan>),
    /// A span that a model keeps and enters on each call. Only `Builder::adopt` makes these.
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
            Self::Timed(timed) => timed.core.id == layer.id,
            Self::Stored(stored) => stored.layer == layer.id,
        };
        span.extensions().get::<Extension>()?.0.iter().find(is_of_layer).cloned()
    }

    fn timed(&self) -> Option<&Arc<TimedSpan>> {
        if let Self::Timed(timed) = self { Some(timed) } else { None }
    }
}

impl Drop for Extension {
    /// The registry drops this once every layer has seen the span close. If our span processor has
    /// not had the span by then, it never will.
    fn drop(&mut self) {
        let all = self.0.iter().filter_map(Tracked::timed);
        for timed in all.filter(|timed| !timed.core.shared.origin.is_inherited()) {
            let exported = std::mem::take(&mut timed.state().exported);
            if let ExportedIds::Registered(id) = exported {
                timed.core.shared.span_join.unregister(id);
            }
        }
    }
}
