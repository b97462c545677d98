//! Adds up the GPU time of the spans inside a request, for its whole cost.
//!
//! A span is not known to be a request until it joins a batch, which is after its prefill. So each
//! GPU span adds to a sum of its parent's, which in turn goes to that span's parent. A sum is
//! complete when its last holder releases it, and only one that reaches a request is ever read.

use std::sync::{Arc, Mutex, PoisonError};

use smallvec::SmallVec;

use crate::analysis::NameId;
use crate::base::{UniqueId, lock};

/// Further names count only in the total.
const MAX_PARTS: usize = 16;

/// GPU seconds, by the name of the timer that spent them.
#[derive(Clone, Default)]
pub struct Cost {
    parts: SmallVec<[(NameId, f64); 2]>,
    total: f64,
    /// A sum with a part missing would look like the whole.
    lacks_a_part: bool,
}

impl Cost {
    /// `seconds` is `None` for a part that could not be timed.
    pub fn add_part(&mut self, name: NameId, seconds: Option<f64>) {
        self.lacks_a_part |= seconds.is_none();
        self.total += seconds.unwrap_or(0.0);
        self.name_part(name, seconds.unwrap_or(0.0));
    }

    fn name_part(&mut self, name: NameId, seconds: f64) {
        match self.parts.iter().position(|&(known, _)| known == name) {
            Some(at) => self.parts[at].1 += seconds,
            None if self.parts.len() < MAX_PARTS => self.parts.push((name, seconds)),
            None => {}
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.lacks_a_part |= other.lacks_a_part;
        self.total += other.total;
        other.parts.iter().for_each(|&(name, seconds)| self.name_part(name, seconds));
    }

    pub fn mark_incomplete(&mut self) {
        self.lacks_a_part = true;
    }

    pub fn total(&self) -> Option<f64> {
        (!self.lacks_a_part).then_some(self.total)
    }

    pub fn parts(&self) -> &[(NameId, f64)] {
        &self.parts
    }
}

/// What the spans inside one span have cost so far.
#[derive(Default)]
pub struct CostSum(Mutex<(Cost, Recipient)>);

#[derive(Default)]
enum Recipient {
    #[default]
    Nobody,
    /// With a name, the whole sum counts as that one part.
    Parent(Arc<CostSum>, Option<NameId>),
    Request(UniqueId),
}

/// A request, and the complete cost of the spans inside it.
pub type InnerCost = (UniqueId, Cost);

impl CostSum {
    fn release(mut self: Arc<Self>) -> Option<InnerCost> {
        loop {
            let Self(sum) = Arc::into_inner(self)?;
            match sum.into_inner().unwrap_or_else(PoisonError::into_inner) {
                (_, Recipient::Nobody) => return None,
                (cost, Recipient::Request(request)) => return Some((request, cost)),
                (cost, Recipient::Parent(parent, name)) => {
                    match name {
                        Some(name) => lock(&parent.0).0.add_part(name, cost.total()),
                        None => lock(&parent.0).0.add(&cost),
                    }
                    self = parent;
                }
            }
        }
    }

    /// Returns the cost if it is complete. Otherwise it comes later, as an [`InnerCost`].
    pub fn send_to_request(self: Arc<Self>, request: UniqueId) -> Option<Cost> {
        lock(&self.0).1 = Recipient::Request(request);
        self.release().map(|(_, cost)| cost)
    }
}

/// A closed span's own sum, and its parent's.
#[derive(Default)]
pub struct CostLinks {
    pub inner: Option<Arc<CostSum>>,
    pub parent: Option<Arc<CostSum>>,
    /// An entry ran inside its parent and on that span's stream, so the parent's GPU time has it.
    pub has_entry_in_parents_time: bool,
    pub has_entry_outside_it: bool,
}

impl CostLinks {
    pub fn note_entry(&mut self, is_in_parents_time: bool) {
        self.has_entry_in_parents_time |= is_in_parents_time;
        self.has_entry_outside_it |= !is_in_parents_time;
    }

    pub fn is_in_parents_time(&self) -> bool {
        self.has_entry_in_parents_time && !self.has_entry_outside_it
    }

    /// For a span that is no request. If it was on a stream, `own` is its name and GPU time.
    pub fn pass_on(self, own: Option<(NameId, Option<f64>)>) -> Option<InnerCost> {
        let mut cost = Cost::default();
        if let Some((name, seconds)) = own.filter(|_| !self.is_in_parents_time()) {
            // With entries of both kinds, we do not know how much the parent's time lacks.
            cost.add_part(name, seconds.filter(|_| !self.has_entry_in_parents_time));
        }
        self.pass_on_as(&cost, own.map(|(name, _)| name))
    }

    pub fn pass_on_as(self, own: &Cost, name: Option<NameId>) -> Option<InnerCost> {
        let parent = self.parent?;
        let Some(inner) = self.inner else {
            lock(&parent.0).0.add(own);
            return parent.release();
        };
        let mut sum = lock(&inner.0);
        sum.0.add(own);
        sum.1 = Recipient::Parent(parent, name);
        drop(sum);
        inner.release()
    }
}

#[test]
fn a_request_gets_its_sum_from_whichever_span_inside_it_is_timed_last() {
    let [prefill, copy, vision] = [0, 1, 2].map(NameId::new);
    for seed in 0..50 {
        let [request, handler, of_prefill] = [(); 3].map(|()| Arc::<CostSum>::default());
        let links = |inner: Option<&Arc<CostSum>>, parent: &Arc<CostSum>| CostLinks {
            inner: inner.cloned(),
            parent: Some(parent.clone()),
            ..CostLinks::default()
        };
        let mut spans = vec![
            (links(Some(&handler), &request), None),
            (links(Some(&of_prefill), &handler), Some((prefill, Some(8.0)))),
            (links(None, &of_prefill), Some((copy, Some(1.0)))),
            (links(None, &request), Some((vision, Some(2.0)))),
        ];
        drop((handler, of_prefill));
        assert!(request.send_to_request(UniqueId::next()).is_none());
        fastrand::Rng::with_seed(seed).shuffle(&mut spans);
        let deliveries = Vec::from_iter(spans.into_iter().map(|(links, own)| links.pass_on(own)));
        let [None, None, None, Some((_, cost))] = &deliveries[..] else { panic!("seed {seed}") };
        assert_eq!((cost.total(), cost.parts().len()), (Some(11.0), 2));
        assert!(cost.parts().contains(&(prefill, 9.0)));
    }
}
