//! What the aggregator adds up for a request: its shares of batches, and its whole cost.

use std::time::SystemTime;

use super::batch::Batching;
use super::cost::{Cost, CostLinks, InnerCost};
use crate::analysis::NameId;
use crate::base::UniqueId;

/// What a batch has to divide.
#[derive(Clone, Copy)]
pub struct BatchTime {
    pub name: NameId,
    pub seconds: Option<f64>,
    pub ran: Option<(SystemTime, SystemTime)>,
}

#[derive(Default)]
pub struct Request {
    /// How many shares it is to get, which is known once it has closed.
    expected: Option<u64>,
    shares: u64,
    share_seconds: f64,
    /// A sum with a part missing would look like the whole, so the request goes without.
    lacks_a_share: bool,
    cost: Cost,
    awaits_inner_cost: bool,
    links: CostLinks,
    /// From the start of its first batch on the device to the end of its last.
    pub ran: Option<(SystemTime, SystemTime)>,
}

impl Request {
    pub fn add_share(&mut self, batch: BatchTime, fraction: f64) {
        let seconds = batch.seconds.map(|seconds| seconds * fraction);
        self.shares += 1;
        self.share_seconds += seconds.unwrap_or(0.0);
        self.lacks_a_share |= seconds.is_none();
        self.cost.add_part(batch.name, seconds);
        let ran = self.ran.into_iter().chain(batch.ran);
        self.ran = ran.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    }

    /// If the request was on a stream itself, `own` is its name and GPU time.
    pub fn close(
        &mut self,
        id: UniqueId,
        batching: &Batching,
        own: Option<(NameId, Option<f64>)>,
        mut links: CostLinks,
    ) {
        self.expected = Some(batching.shares);
        self.lacks_a_share |= batching.lacks_a_share;
        if let Some((name, seconds)) = own {
            self.cost.add_part(name, seconds);
        }
        if let Some(inner) = links.inner.take() {
            self.awaits_inner_cost = true;
            if let Some(cost) = inner.send_to_request(id) {
                self.add_inner_cost(&cost);
            }
        }
        self.links = links;
    }

    pub fn add_inner_cost(&mut self, cost: &Cost) {
        self.cost.add(cost);
        self.awaits_inner_cost = false;
    }

    fn has_all_shares(&self) -> bool {
        self.expected == Some(self.shares)
    }

    /// Whether nothing more is to come.
    pub fn is_complete(&self) -> bool {
        self.has_all_shares() && !self.awaits_inner_cost
    }

    pub fn lacks_a_share(&self) -> bool {
        self.lacks_a_share
    }

    pub fn share(&self) -> Option<f64> {
        (self.has_all_shares() && !self.lacks_a_share).then_some(self.share_seconds)
    }

    pub fn whole_cost(&self) -> Option<f64> {
        self.cost.total().filter(|_| self.is_complete() && !self.lacks_a_share)
    }

    /// Gives its cost to its parent, which may be a request too. Only the first call does anything.
    pub fn pass_on(&mut self) -> Option<InnerCost> {
        let links = std::mem::take(&mut self.links);
        let mut cost = self.cost.clone();
        // With a part of it in its parent's GPU time already, that part would count twice.
        if self.whole_cost().is_none() || links.has_entry_in_parents_time {
            cost.mark_incomplete();
        }
        links.pass_on_as(&cost, None)
    }

    pub fn parts(&self) -> &[(NameId, f64)] {
        self.cost.parts()
    }
}
