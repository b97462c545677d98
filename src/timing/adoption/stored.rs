//! What is kept of a stored span, to make its stand-ins from.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock, Weak};

use tracing::Metadata;
use tracing::field::{Field, Value, ValueSet, Visit};
use tracing::span::Record;

use crate::base::{Notices, Values, debug_text, read, write};
use crate::timing::timer::Timer;

type Kept = Arc<dyn Value + Send + Sync>;

pub struct Stored {
    /// As in `Key`.
    pub layer: usize,
    pub metadata: &'static Metadata<'static>,
    /// The timer that was open when it was made.
    pub made_in: Option<Weak<Timer>>,
    values: RwLock<Vec<Option<Kept>>>,
    /// Its entries that were outside any other adopted one.
    trees: AtomicU64,
}

impl Stored {
    pub fn new(
        layer: usize,
        metadata: &'static Metadata<'static>,
        made_in: Option<Weak<Timer>>,
    ) -> Self {
        let values = RwLock::new(vec![None; metadata.fields().len()]);
        Self { layer, metadata, made_in, values, trees: AtomicU64::new(0) }
    }

    pub fn visitor(&self) -> impl Visit {
        Keep(self)
    }

    pub fn with_values<T>(&self, borrow: impl FnOnce(&ValueSet<'_>) -> T) -> T {
        let kept = read(&self.values).clone();
        let values: Vec<_> = kept.iter().map(|kept| Some(kept.as_deref()? as &dyn Value)).collect();
        borrow(&self.metadata.fields().value_set_all(&values))
    }

    pub fn values(&self) -> Values {
        let mut values = Values::default();
        self.with_values(|kept| Record::new(kept).record(&mut values));
        values
    }

    /// Returns whether to sample the tree that starts with this entry.
    ///
    /// Each span counts its own entries, so that a model with no span around all its layers is
    /// still sampled in whole calls. A span made anew for each call has only a first entry, which
    /// is therefore left to chance.
    pub fn begin_tree(&self, one_in: u64, notices: &Notices) -> bool {
        match self.trees.fetch_add(1, Ordering::Relaxed) + 1 {
            1 => fastrand::u64(..one_in) == 0,
            number => {
                if number.is_power_of_two() {
                    self.warn_if_holding_open(notices);
                }
                number.is_multiple_of(one_in)
            }
        }
    }

    /// The registry gives a span its parent before any layer sees it, so this cannot be prevented.
    fn warn_if_holding_open(&self, notices: &Notices) {
        let made_in = self.made_in.as_ref().and_then(Weak::upgrade);
        if let Some(name) = made_in.filter(|timer| timer.has_exited()).map(|timer| timer.name()) {
            let message = format_args!(
                "the span {name:?} cannot close or be exported while {}'s stored spans live, \
                 since they were made inside it; load the model outside any span",
                self.metadata.target()
            );
            notices.once("adoption", "holds open", message);
        }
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
