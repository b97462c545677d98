//! A span's part in batches, as a batch or as one of the requests.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::base::UniqueId;

#[derive(Clone, Copy, Default)]
pub struct Batching {
    /// Only a batch has this: how many requests it serves. Its account lists them.
    pub requests: Option<u64>,
    /// How many times it is among the requests of a batch.
    pub shares: u64,
    /// It is in a batch that has no record of it, so the sum of its shares would be short.
    pub lacks_a_share: bool,
    /// A span inside it is in a batch, of which it never hears. So its own waits are unknown.
    pub encloses_a_member: bool,
}

impl Batching {
    pub fn is_in_a_batch(&self) -> bool {
        self.shares > 0 || self.lacks_a_share
    }
}

/// How many requests all unfinished batches may list together. A request that generates tokens is
/// in a batch for each.
pub const MAX_LISTED_REQUESTS: usize = 1 << 20;
static LISTED_REQUESTS: AtomicUsize = AtomicUsize::new(0);

/// The requests of a batch.
#[derive(Default)]
pub struct Requests {
    /// These two also count requests that are not listed, such as those that are not traced.
    count: u64,
    total_weight: f64,
    listed: Vec<(UniqueId, u64)>,
}

impl Requests {
    /// Returns whether the request is listed, and so will get its part.
    pub fn add(&mut self, request: Option<UniqueId>, weight: u64) -> bool {
        self.count += 1;
        self.total_weight += weight as f64;
        let one_more = |listed| (listed < MAX_LISTED_REQUESTS).then_some(listed + 1);
        let has_room = |_: &UniqueId| {
            LISTED_REQUESTS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok()
        };
        request.filter(has_room).map(|request| self.listed.push((request, weight))).is_some()
    }

    /// Each listed request with its fraction of the batch. If all weights are 0, those are equal.
    pub fn fractions(&self) -> impl Iterator<Item = (UniqueId, f64)> {
        self.listed.iter().map(|&(request, weight)| match self.total_weight {
            0.0 => (request, 1.0 / self.count as f64),
            total => (request, weight as f64 / total),
        })
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        LISTED_REQUESTS.fetch_sub(self.listed.len(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_that_are_not_listed_keep_their_weight_and_weights_of_zero_are_equal() {
        let (mut batch, id) = (Requests::default(), Some(UniqueId::next()));
        assert!(batch.add(id, 1) && batch.add(id, 3) && !batch.add(None, 4));
        assert!(batch.fractions().map(|(_, fraction)| fraction).eq([0.125, 0.375]));
        batch = Requests::default();
        assert!(batch.add(id, 0) && !batch.add(None, 0));
        assert!(batch.fractions().map(|(_, fraction)| fraction).eq([0.5]));
    }
}
