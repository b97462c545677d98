//! What is kept of a stored span, to make its stand-ins from.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};

use tracing::Metadata;
use tracing::field::{Field, Value, ValueSet, Visit};
use tracing::span::Attributes;

use crate::base::{UniqueId, debug_text, read, write};

type Kept = Arc<dyn Value + Send + Sync>;

pub struct Stored {
    /// The id of the layer that keeps it.
    pub layer: UniqueId,
    pub metadata: &'static Metadata<'static>,
    values: RwLock<Vec<Option<Kept>>>,
    /// How many of its entries were outside any other adopted one.
    trees: AtomicU64,
}

impl Stored {
    pub fn new(attributes: &Attributes<'_>, layer: UniqueId) -> Arc<Self> {
        let metadata = attributes.metadata();
        let values = RwLock::new(vec![None; metadata.fields().len()]);
        let stored = Self { layer, metadata, values, trees: AtomicU64::new(0) };
        attributes.record(&mut stored.visitor());
        Arc::new(stored)
    }

    pub fn visitor(&self) -> impl Visit {
        Keep(self)
    }

    pub fn with_values<T>(&self, borrow: impl FnOnce(&ValueSet<'_>) -> T) -> T {
        let kept = read(&self.values).clone();
        let values: Vec<_> = kept.iter().map(|kept| Some(kept.as_deref()? as &dyn Value)).collect();
        borrow(&self.metadata.fields().value_set_all(&values))
    }

    /// Returns the number, from 1, of the tree that begins with this entry. Each span counts its
    /// own, so that a model with no span around all its layers is still sampled in whole calls.
    pub fn count_tree(&self) -> u64 {
        self.trees.fetch_add(1, Ordering::Relaxed) + 1
    }
}

struct Keep<'a>(&'a Stored);

impl Keep<'_> {
    fn keep(&self, field: &Field, value: impl Value + Send + Sync + 'static) {
        if let Some(slot) = write(&self.0.values).get_mut(field.index()) {
            *slot = Some(Arc::new(value));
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
        self.keep(field, value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.keep(field, tracing::field::display(debug_text(value)));
    }
}
