//! The span fields that `gpu.time` is divided by, such as a tenant.
//!
//! A span shares its ancestors' values and does not copy them, because a request's tenant is often
//! recorded only once it has been authenticated, after the spans inside it were made.

use std::fmt;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use smallvec::SmallVec;
use tracing::Metadata;
use tracing::field::{Field, Visit};

use super::SHARED;
use crate::base::{debug_text, lock};

/// Deeper than this, only a span with label fields or a batch adds a scope. Each GPU span's time
/// passes through all the scopes around it, and some programs chain spans without end.
const SHALLOW: usize = 64;

/// A value for each of the [`LabelNames`], in their order. It never ends in a `None`, so that equal
/// labels are equal lists.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LabelValues(pub SmallVec<[Option<Arc<str>>; 2]>);

/// Sets of labels, each with its fraction of some time. The fractions add up to 1.
pub type Division = SmallVec<[(LabelValues, f64); 1]>;

impl LabelValues {
    fn get(&self, at: usize) -> Option<&Arc<str>> {
        self.0.get(at)?.as_ref()
    }

    pub fn includes(&self, others: &Self) -> bool {
        others.iter().all(|(at, value)| self.get(at) == Some(value))
    }

    fn set(&mut self, at: usize, value: Arc<str>) {
        if self.0.len() <= at {
            self.0.resize(at + 1, None);
        }
        self.0[at] = Some(value);
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Arc<str>)> {
        self.0.iter().enumerate().filter_map(|(at, value)| Some((at, value.as_ref()?)))
    }

    /// Takes from `others` only what it lacks.
    fn fill_from(&mut self, others: &Self) {
        for (at, value) in others.iter() {
            if self.get(at).is_none() {
                self.set(at, value.clone());
            }
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct LabelNames(pub Arc<[Arc<str>]>);

impl LabelNames {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the span has a field for any label, with or without a value so far.
    pub fn are_declared_by(&self, span: &Metadata<'_>) -> bool {
        self.0.iter().any(|name| span.fields().field(&**name).is_some())
    }

    /// This formats the application's values, so no lock of ours may be held.
    pub fn read(&self, record: impl FnOnce(&mut dyn Visit)) -> LabelValues {
        let mut reader = Reader { names: self, values: LabelValues::default() };
        record(&mut reader);
        reader.values
    }
}

struct Reader<'a> {
    names: &'a LabelNames,
    values: LabelValues,
}

impl Visit for Reader<'_> {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let Some(at) = self.names.0.iter().position(|name| **name == *field.name()) else { return };
        // To Prometheus an empty label is a missing one, and the two series would collide.
        let text = debug_text(value);
        if !text.is_empty() {
            self.values.set(at, text.as_str().into());
        }
    }
}

/// The labels of a span that has label fields, children or requests, and of the spans inside it.
pub struct LabelScope {
    own: Mutex<Own>,
    outer: Option<Arc<LabelScope>>,
    depth: usize,
}

#[derive(Default)]
struct Own {
    values: LabelValues,
    /// A batch has the weight and the number of its requests with each set of labels.
    requests: HashMap<LabelValues, (f64, f64)>,
}

impl LabelScope {
    pub fn new(values: LabelValues, outer: Option<Arc<Self>>) -> Arc<Self> {
        let own = Mutex::new(Own { values, requests: HashMap::default() });
        let depth = outer.as_ref().map_or(0, |outer| outer.depth + 1);
        Arc::new(Self { own, outer, depth })
    }

    pub fn is_shallow(&self) -> bool {
        self.depth < SHALLOW
    }

    /// Whether nobody has been named to pay, here or further out.
    pub fn is_empty(&self) -> bool {
        let mut scopes = self.outwards().map(|scope| lock(&scope.own));
        scopes.all(|own| own.values.0.is_empty() && own.requests.is_empty())
    }

    pub fn record(&self, mut later: LabelValues) {
        let own = &mut lock(&self.own).values;
        later.fill_from(own);
        *own = later;
    }

    pub fn add_request(&self, labels: LabelValues, weight: u64) {
        let mut own = lock(&self.own);
        let (total_weight, count) = own.requests.entry(labels).or_default();
        *total_weight += weight as f64;
        *count += 1.0;
    }

    fn outwards(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.outer.as_deref())
    }

    /// Each label from the nearest span that has it.
    pub fn values(&self) -> LabelValues {
        let mut values = LabelValues::default();
        self.outwards().for_each(|scope| values.fill_from(&lock(&scope.own).values));
        values
    }

    /// Whose time it is. In a batch, a request's labels come after
    /// those of the spans inside the batch, and before the batch's own.
    fn divide(&self) -> Division {
        let mut parts = SmallVec::from_buf([(LabelValues::default(), 1.0)]);
        let mut is_divided = false;
        for own in self.outwards().map(|scope| lock(&scope.own)) {
            if !is_divided && !own.requests.is_empty() {
                is_divided = true;
                let (inner, _) = parts.remove(0);
                let (weights, counts) =
                    own.requests.values().fold((0.0, 0.0), |sum, of| (sum.0 + of.0, sum.1 + of.1));
                parts.extend(own.requests.iter().map(|(request, &(weight, count))| {
                    let mut labels = inner.clone();
                    labels.fill_from(request);
                    (labels, if weights > 0.0 { weight / weights } else { count / counts })
                }));
            }
            parts.iter_mut().for_each(|(labels, _)| labels.fill_from(&own.values));
        }
        parts
    }
}

/// Whose time it is, for an entry that may be in no scope.
pub fn divide(scope: Option<&LabelScope>) -> Division {
    scope.map_or_else(|| [(LabelValues::default(), 1.0)].into(), LabelScope::divide)
}

/// Whose time it is if any of several entries may have launched the work. A label on which they differ
/// is [`SHARED`], and an entry that lacks a label has no say in it.
pub fn divide_among_rivals(mut rivals: Vec<Division>) -> Division {
    // Only one batch's weights can stand.
    rivals.sort_by_key(Division::len);
    let mut parts = rivals.pop().unwrap_or_default();
    for rival in rivals {
        let labels = rival.iter().map(|(labels, _)| labels.0.len()).max().unwrap_or(0);
        for at in 0..labels {
            let Some(value) = rival.iter().find_map(|(labels, _)| labels.get(at)) else { continue };
            let all_have =
                |all: &Division, wanted| all.iter().all(|(own, _)| own.get(at) == wanted);
            let is_agreed = all_have(&rival, Some(value))
                && (all_have(&parts, Some(value)) || all_have(&parts, None));
            let value = if is_agreed { value.clone() } else { SHARED.into() };
            parts.iter_mut().for_each(|(labels, _)| labels.set(at, value.clone()));
        }
    }
    parts
}

#[cfg(test)]
fn of(text: &str) -> LabelValues {
    LabelValues(text.split(',').map(|one| (!one.is_empty()).then(|| one.into())).collect())
}

#[test]
fn rivals_share_only_the_labels_on_which_they_differ() {
    let divide = |rivals: &[&[&str]]| {
        let halves =
            |all: &&[&str]| all.iter().map(|own| (of(own), 1.0 / all.len() as f64)).collect();
        Vec::from_iter(
            divide_among_rivals(rivals.iter().map(halves).collect()).into_iter().map(|part| part.0),
        )
    };
    assert_eq!(divide(&[&["a,llama"], &["b,llama"], &[",llama,eu"]]), [of("(shared),llama,eu")]);
    assert_eq!(divide(&[&["a", "b"], &[",llama"]]), [of("a,llama"), of("b,llama")]);
    assert_eq!(divide(&[&["a", "b"], &["a"]]), [of("(shared)"), of("(shared)")]);
    assert_eq!(divide(&[&[",x", ",y"], &["a,x", "b,x"]]), [of("a,(shared)"), of("b,(shared)")]);
}

#[test]
fn a_batch_divides_by_weight_and_the_nearest_value_of_each_label_counts() {
    let batch = LabelScope::new(of("batch,llama"), Some(LabelScope::new(of(",old,eu"), None)));
    batch.add_request(of("a"), 1);
    batch.add_request(of("a"), 2);
    batch.add_request(LabelValues::default(), 1);
    let inner = LabelScope::new(LabelValues::default(), Some(batch));
    inner.record(of(",,us"));
    let mut parts = inner.divide();
    parts.sort_by(|a, b| a.1.total_cmp(&b.1));
    assert_eq!(parts[..], [(of("batch,llama,us"), 0.25), (of("a,llama,us"), 0.75)]);
    assert_eq!(inner.values(), of("batch,llama,us"));
}
