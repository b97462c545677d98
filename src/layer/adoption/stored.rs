//! What is kept of a stored span, to make its stand-ins from.

use std::cell::Cell;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use tracing::field::{Field, Value, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Dispatch, Metadata};

use super::budget::Budget;
use crate::base::names::OTEL_NAME;
use crate::base::{UniqueId, debug_text, lock, read, write};
use crate::stats::Occupant;

/// Past so many live spans of one callsite that begin calls, the further ones share a budget.
const MAX_BUDGETS: usize = 256;

type Kept = Arc<dyn Value + Send + Sync>;

/// What the spans of one callsite share. Each holds a clone, so the clones tell how many are alive.
///
/// A span takes over the budget of one that has been dropped, or else a span that is made for
/// each call would be in its first calls for ever.
#[derive(Debug, Default)]
pub struct Callsite {
    budgets: Mutex<Vec<Arc<Mutex<Budget>>>>,
}

thread_local! {
    /// The adopted span that this thread made last, until it enters any.
    static JUST_MADE: Cell<Option<UniqueId>> = const { Cell::new(None) };
    static MAKES_STAND_IN: Cell<bool> = const { Cell::new(false) };
}

/// Tells a stand-in from its stored span, while it is being filtered and created.
pub fn is_making_stand_in() -> bool {
    MAKES_STAND_IN.get()
}

/// Puts the flag back, also if another layer panics.
struct MakingStandIn(bool);

impl Drop for MakingStandIn {
    fn drop(&mut self) {
        MAKES_STAND_IN.set(self.0);
    }
}

pub fn has_just_made_one() -> bool {
    JUST_MADE.get().is_some()
}

pub struct Stored {
    pub id: UniqueId,
    /// The id of the layer that keeps it.
    pub layer: UniqueId,
    metadata: &'static Metadata<'static>,
    callsite: Arc<Callsite>,
    values: RwLock<Vec<Option<Kept>>>,
    /// Its first `otel.name`.
    name: OnceLock<String>,
    budget: OnceLock<Arc<Mutex<Budget>>>,
    /// How many of its entries were outside any other adopted one.
    outermost_entries: AtomicU64,
    /// It was entered as soon as it was made, so it is no numbered layer of a loaded model.
    was_made_for_entry: AtomicBool,
    /// That entry has been its only one.
    is_new: AtomicBool,
    /// It has begun a call that went on after it.
    has_followers: AtomicBool,
    life: Arc<()>,
}

impl Stored {
    pub fn new(attributes: &Attributes<'_>, layer: UniqueId, callsite: Arc<Callsite>) -> Arc<Self> {
        let metadata = attributes.metadata();
        let stored = Self {
            id: UniqueId::next(),
            layer,
            metadata,
            callsite,
            values: RwLock::new(vec![None; metadata.fields().len()]),
            name: OnceLock::new(),
            budget: OnceLock::new(),
            outermost_entries: 0.into(),
            was_made_for_entry: false.into(),
            is_new: false.into(),
            has_followers: false.into(),
            life: Arc::default(),
        };
        attributes.record(&mut stored.visitor());
        JUST_MADE.set(Some(stored.id));
        Arc::new(stored)
    }

    pub fn visitor(&self) -> impl Visit {
        Keep(self)
    }

    /// Makes a span with its callsite and fields, unless the subscriber's filters refuse that.
    ///
    /// A contextual parent would be the stored span, whose ancestors are those of load time. With no
    /// timed `parent`, though, only a contextual one continues an attached OpenTelemetry context.
    pub fn make_stand_in(&self, parent: Option<Id>, subscriber: &Dispatch) -> Option<Id> {
        let kept = read(&self.values).clone();
        let values: Vec<_> = kept.iter().map(|kept| Some(kept.as_deref()? as &dyn Value)).collect();
        let values = self.metadata.fields().value_set_all(&values);
        let attributes = match parent {
            Some(parent) => Attributes::child_of(parent, self.metadata, &values),
            None => Attributes::new(self.metadata, &values),
        };
        let _making = MakingStandIn(MAKES_STAND_IN.replace(true));
        subscriber.enabled(self.metadata).then(|| subscriber.new_span(&attributes))
    }

    pub fn note_entry(&self) {
        let is_new = JUST_MADE.take() == Some(self.id);
        self.is_new.store(is_new, Ordering::Relaxed);
        self.was_made_for_entry.fetch_or(is_new, Ordering::Relaxed);
    }

    /// What identifies it in the model's next call. A span that was made for this entry may not live
    /// until then, and its address would pass to another layer's.
    pub fn address(&self) -> Option<usize> {
        (!self.is_new.load(Ordering::Relaxed)).then(|| std::ptr::from_ref(self).addr())
    }

    /// Returns the number of this one, from 1.
    pub fn count_outermost_entry(&self) -> u64 {
        self.outermost_entries.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn note_followers(&self) {
        self.has_followers.store(true, Ordering::Relaxed);
    }

    /// Whether a call that it begins is likely to go on after it, as it does after one of many blocks.
    pub fn may_have_followers(&self) -> bool {
        // The table of callsites holds one clone.
        let has_twins = Arc::strong_count(&self.callsite) > 2;
        self.has_followers.load(Ordering::Relaxed) || has_twins && self.occupant().is_some()
    }

    pub fn occupant(&self) -> Option<Occupant> {
        let is_a_layer = !self.was_made_for_entry.load(Ordering::Relaxed);
        is_a_layer.then(|| Occupant { id: self.id, life: Arc::downgrade(&self.life) })
    }

    pub fn name(&self) -> &str {
        self.name.get().map_or(self.metadata.name(), |own| own)
    }

    /// The budget of the calls that begin with this span.
    pub fn budget(&self) -> &Mutex<Budget> {
        self.budget.get_or_init(|| {
            let mut all = lock(&self.callsite.budgets);
            let free = all.iter().position(|budget| Arc::strong_count(budget) == 1);
            if free.is_none() && all.len() < MAX_BUDGETS {
                all.push(Arc::default());
            }
            all[free.unwrap_or(all.len() - 1)].clone()
        })
    }
}

struct Keep<'a>(&'a Stored);

impl Keep<'_> {
    fn keep(&self, field: &Field, value: impl Value + Send + Sync + 'static) {
        if let Some(slot) = write(&self.0.values).get_mut(field.index()) {
            *slot = Some(Arc::new(value));
        }
    }

    fn keep_if_name(&self, field: &Field, text: &str) {
        if field.name() == OTEL_NAME {
            self.0.name.get_or_init(|| text.to_owned());
        }
    }
}

macro_rules! keep_as_it_is {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(&mut self, field: &Field, value: $type) {
            self.keep(field, value);
        }
    )*};
}

impl Visit for Keep<'_> {
    keep_as_it_is!(record_f64: f64, record_i64: i64, record_u64: u64);
    keep_as_it_is!(record_i128: i128, record_u128: u128, record_bool: bool);

    fn record_str(&mut self, field: &Field, value: &str) {
        self.keep_if_name(field, value);
        self.keep(field, value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = debug_text(value);
        self.keep_if_name(field, &text);
        self.keep(field, tracing::field::display(text));
    }
}
