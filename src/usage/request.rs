//! What the aggregator adds up for a request: its shares of batches, its whole cost and its work.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::account::Sum;
use super::batch::Batching;
use super::cost::{Cost, Estimates, Missing};
use super::holds::Holds;
use super::waits::Waits;
use super::work::Work;
use crate::base::UniqueId;
use crate::stats::Rows;

#[derive(Default)]
pub struct Request {
    /// This is known once it has closed.
    batching: Option<Batching>,
    shares: u64,
    share: Cost,
    /// The sum of its account, which is the work of its own spans.
    own: Option<Cost>,
    has_account: bool,
    /// From the start of its first batch on the device to the end of its last.
    ran: Option<(SystemTime, SystemTime)>,
    work: Work,
    /// A batch may list it several times, and is still one batch.
    last_batch: Option<UniqueId>,
}

/// What a request has cost, in GPU seconds. A sum that lacks a part is `None`.
#[derive(Clone)]
pub struct RequestCost {
    /// Its shares of its batches.
    pub share: Option<f64>,
    /// Those, with its own GPU time and that of the spans inside it.
    pub whole: Option<f64>,
    /// The whole, by the name of the timer that spent it.
    pub parts: Vec<(Arc<str>, f64)>,
    /// Spans that `time_one_in` left out are counted as others of their names.
    pub is_estimate: bool,
    /// From the start of its first batch on the device to the end of its last.
    pub ran: Option<(SystemTime, SystemTime)>,
    /// These are found only for a request that has closed, and is exported.
    pub waits: Waits,
}

impl Request {
    pub fn add_share(&mut self, batch: &Sum, fraction: f64) {
        self.shares += 1;
        self.share.add_fraction(&batch.cost, fraction);
        self.ran =
            self.ran.into_iter().chain(batch.ran).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        if self.last_batch.replace(batch.span) != Some(batch.span) {
            self.work.add(&batch.work);
        }
    }

    pub fn add_own(&mut self, sum: Sum) {
        self.own = Some(sum.cost);
        self.work.add(&sum.work);
    }

    pub fn add_work(&mut self, work: &Work) {
        self.work.add(work);
    }

    /// With `has_account`, it is still to get its own cost.
    pub fn close(&mut self, batching: Batching, has_account: bool) {
        (self.batching, self.has_account) = (Some(batching), has_account);
        self.share.mark_incomplete(batching.lacks_a_share.then_some(Missing::Untimed));
        // If it is a batch too, its own work has gone to that batch's requests.
        self.work.is_incomplete |=
            batching.lacks_a_share || batching.encloses_a_member || batching.requests.is_some();
    }

    /// For one that is open at shutdown, whose cost is what it has had so far.
    pub fn cut_short(&mut self, batching: Batching) {
        self.close(Batching { shares: self.shares, ..batching }, self.own.is_some());
        self.own.iter_mut().chain([&mut self.share]).for_each(Cost::cut_short);
    }

    fn has_all_shares(&self) -> bool {
        self.batching.is_some_and(|batching| batching.shares == self.shares)
    }

    /// Whether nothing more is to come.
    pub fn is_complete(&self) -> bool {
        self.has_all_shares() && self.own.is_some() == self.has_account
    }

    pub fn lacks_a_share(&self) -> bool {
        self.share.lacks_a_part()
    }

    fn sum(&self) -> Cost {
        let mut sum = self.own.clone().unwrap_or_default();
        sum.add_fraction(&self.share, 1.0);
        sum
    }

    /// Whether it would have a cost, if only a span of some name had been timed.
    pub fn lacks_an_estimate(&self, estimates: &Estimates) -> bool {
        let sum = self.sum();
        !sum.lacks_a_part() && sum.with_estimates(estimates).is_none()
    }

    /// Returns `None` if it was in no batch, and other requests have paid for all the work inside it.
    pub fn cost(&self, estimates: &Estimates, rows: &Rows) -> Option<RequestCost> {
        let (sum, is_in_a_batch) = (self.sum(), self.batching?.is_in_a_batch());
        let whole = sum.with_estimates(estimates).filter(|_| self.is_complete());
        let share = self.share.with_estimates(estimates).filter(|_| self.has_all_shares());
        let parts = whole.iter().flat_map(Cost::parts);
        (is_in_a_batch || !sum.is_empty()).then(|| RequestCost {
            share: share.filter(|_| is_in_a_batch).and_then(|share| share.total()),
            whole: whole.as_ref().and_then(Cost::total),
            parts: parts.map(|&(name, seconds)| (rows.name(name), seconds)).collect(),
            is_estimate: sum.has_skipped_spans(),
            ran: self.ran,
            waits: Waits::default(),
        })
    }

    /// Its waits, given when it was `open`.
    pub fn waits(&self, open: Range<Instant>, holds: &Holds, rows: &Rows) -> Waits {
        match self.is_complete() {
            true => Waits::of(self.work.clone(), open, holds, rows),
            false => Waits::default(),
        }
    }
}
