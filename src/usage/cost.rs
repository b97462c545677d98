//! A sum of GPU time by timer, and the estimates for the spans that were not timed.

use std::sync::Mutex;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::analysis::NameId;
use crate::base::lock;

/// Further names count only in the total.
const MAX_PARTS: usize = 16;
/// An estimate is the mean of about so many of the latest spans.
const SPANS_AVERAGED: f64 = 16.0;

type ByName = SmallVec<[(NameId, f64); 2]>;

fn add_to(sums: &mut ByName, name: NameId, amount: f64, limit: usize) {
    match sums.iter().position(|&(known, _)| known == name) {
        Some(at) => sums[at].1 += amount,
        None if sums.len() < limit => sums.push((name, amount)),
        None => {}
    }
}

/// GPU seconds, by the name of the timer that spent them.
#[derive(Clone, Default)]
pub struct Cost {
    parts: ByName,
    total: f64,
    /// How many spans of each name `time_one_in` left out. A share of a batch is a fraction of one.
    skipped: ByName,
    /// A sum with a part missing would look like the whole.
    missing: Option<Missing>,
}

/// Why a sum lacks a part. The worse cause comes last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Missing {
    /// Shutdown did not wait for it, so the sum is still right for the time until then.
    AtShutdown,
    Untimed,
}

impl Cost {
    /// Time that several timers shared has no `name`.
    pub fn add_seconds(&mut self, name: Option<NameId>, seconds: f64) {
        self.total += seconds;
        if let Some(name) = name {
            add_to(&mut self.parts, name, seconds, MAX_PARTS);
        }
    }

    pub fn add_skipped(&mut self, name: NameId, spans: f64) {
        add_to(&mut self.skipped, name, spans, usize::MAX);
    }

    pub fn mark_incomplete(&mut self, why: Option<Missing>) {
        self.missing = self.missing.max(why);
    }

    /// Makes it the sum so far, of a request that is open at shutdown.
    pub fn cut_short(&mut self) {
        self.missing.take_if(|why| *why == Missing::AtShutdown);
    }

    pub fn add_fraction(&mut self, other: &Self, fraction: f64) {
        self.mark_incomplete(other.missing);
        self.total += other.total * fraction;
        for &(name, seconds) in &other.parts {
            add_to(&mut self.parts, name, seconds * fraction, MAX_PARTS);
        }
        other.skipped.iter().for_each(|&(name, spans)| self.add_skipped(name, spans * fraction));
    }

    /// Puts the whole sum under one `name`. If any of it was skipped, all of it is to be estimated.
    pub fn into_one_part(self, name: NameId) -> Self {
        let mut part = Self { missing: self.missing, ..Self::default() };
        match self.has_skipped_spans() {
            true => part.add_skipped(name, 1.0),
            false => part.add_seconds(Some(name), self.total),
        }
        part
    }

    /// Counts each skipped span at the mean of its name. Returns `None` if a name has no mean yet.
    pub fn with_estimates(&self, estimates: &Estimates) -> Option<Self> {
        let mut whole = Self { skipped: ByName::new(), ..self.clone() };
        for &(name, spans) in &self.skipped {
            whole.add_seconds(Some(name), spans * estimates.mean(name)?);
        }
        Some(whole)
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
            && self.total == 0.0
            && !self.has_skipped_spans()
            && !self.lacks_a_part()
    }

    pub fn has_skipped_spans(&self) -> bool {
        !self.skipped.is_empty()
    }

    pub fn lacks_a_part(&self) -> bool {
        self.missing.is_some()
    }

    pub fn total(&self) -> Option<f64> {
        (!self.lacks_a_part() && !self.has_skipped_spans()).then_some(self.total)
    }

    pub fn parts(&self) -> &[(NameId, f64)] {
        &self.parts
    }
}

/// What a span of each name has cost lately, with those inside it, and how many spans that is from.
#[derive(Default)]
pub struct Estimates(Mutex<HashMap<NameId, (f64, f64)>>);

impl Estimates {
    pub fn add(&self, name: NameId, seconds: f64) {
        let mut all = lock(&self.0);
        let (mean, count) = all.entry(name).or_default();
        *count = (*count + 1.0).min(SPANS_AVERAGED);
        *mean += (seconds - *mean) / *count;
    }

    fn mean(&self, name: NameId) -> Option<f64> {
        lock(&self.0).get(&name).map(|&(mean, _)| mean)
    }

    pub fn name_count(&self) -> usize {
        lock(&self.0).len()
    }
}

#[test]
fn a_skipped_span_costs_what_the_latest_of_its_name_did() {
    let (decode, estimates) = (NameId::new(0), Estimates::default());
    let (mut batch, mut request) = (Cost::default(), Cost::default());
    batch.add_seconds(Some(NameId::new(1)), 99.0);
    batch.add_skipped(NameId::new(2), 3.0);
    request.add_fraction(&batch.into_one_part(decode), 0.25);
    assert!(request.total().is_none() && request.with_estimates(&estimates).is_none());
    [2.0, 6.0].into_iter().for_each(|seconds| estimates.add(decode, seconds));
    assert_eq!(request.with_estimates(&estimates).unwrap().parts(), [(decode, 1.0)]);
    (0..200).for_each(|_| estimates.add(decode, 40.0));
    assert!((request.with_estimates(&estimates).unwrap().total().unwrap() - 10.0).abs() < 0.01);
}
