//! What the application's threads tell the aggregator. Each message owns all that it says.
//!
//! One thread's messages arrive in their order, but a span's may come from several threads and then
//! arrive in any. So a closed span says how many entries and shares there are to wait for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use opentelemetry_sdk::trace::{SpanData, SpanProcessor};

use super::annotations::Annotations;
use super::cost::CostLinks;
use super::labels::LabelScope;
use super::position::Position;
use super::slices::SliceLabel;
use super::their_span::TheirSpan;
use crate::analysis::NameId;
use crate::base::{UniqueId, Untimed};
use crate::device::{DeviceStream, Fault, Mark, StreamLabel};
use crate::stats::{Generation, Row, StepRecord, StepWork};

pub enum Message {
    Entered {
        entry: UniqueId,
        stream: Arc<DeviceStream>,
        start: Mark,
        position: Position,
    },
    Exited {
        entry: UniqueId,
        end: Mark,
        exit: Exit,
    },
    /// The entry will have no end: that could not be recorded, or the span moved to another stream.
    Cancelled {
        entry: UniqueId,
    },
    /// A mark could not be recorded, since earlier work has failed and ended the stream's context.
    Failed {
        stream: Arc<StreamLabel>,
        fault: Fault,
    },
    Closed {
        span: UniqueId,
        closed: Closed,
    },
    /// The application exports the span by itself. Its `Closed` comes next, and has no room for this:
    /// a box would be freed by another thread, which slows the heap of the one that made it.
    Theirs {
        span: UniqueId,
        theirs: TheirSpan,
    },
    /// The span will not come as an [`Ended`] after all.
    NotExported {
        span: UniqueId,
    },
}

/// What an entry's thread knows when the entry ends.
pub struct Exit {
    pub span: UniqueId,
    /// The span may have been renamed since it was entered.
    pub name: NameId,
    /// The step that it ran in is not complete for as long as this is held.
    pub step: Option<Arc<StepWork>>,
    pub slice: Option<Box<SliceLabel>>,
    pub labels: Option<Arc<LabelScope>>,
}

/// What a span's own thread knows when the span closes.
pub struct Closed {
    pub host: HostTime,
    /// How many of its entries have been sent as `Exited`.
    pub entries: u64,
    /// How many times it is among the requests of a batch.
    pub shares: u64,
    /// It is in a batch that has no record of it, so the sum of its shares would be short.
    pub lacks_a_share: bool,
    pub requests: Option<Box<Requests>>,
    /// Whether it also comes as an [`Ended`], a `Theirs` or a `NotExported`.
    pub is_exported: bool,
    pub cost: CostLinks,
}

/// A closed span's host time, which is already counted, and where its GPU time is to be counted.
pub struct HostTime {
    pub row: Arc<Row>,
    /// A span that began during a pause has none, which keeps it out of the summary.
    pub generation: Option<Generation>,
    pub seconds: f64,
    /// The step lacks its totals for as long as this is held.
    pub step: Option<Arc<StepRecord>>,
    pub labels: Option<Arc<LabelScope>>,
    pub is_on_a_stream: bool,
    /// Why one of its entries could not be recorded.
    pub untimed: Option<Untimed>,
}

/// The exported form of a span, which has ended and waits for the aggregator's results.
pub struct Ended {
    pub span: UniqueId,
    pub data: SpanData,
    pub annotations: Annotations,
    pub weight: usize,
    /// The application's processor, unless the span goes to our own queue.
    pub processor: Option<Arc<dyn SpanProcessor>>,
}

/// How many requests all unfinished batches may list together. A request that generates tokens is
/// in a batch for each.
pub const MAX_LISTED_REQUESTS: usize = 1 << 20;
static LISTED_REQUESTS: AtomicUsize = AtomicUsize::new(0);

/// The requests of a batch.
#[derive(Default)]
pub struct Requests {
    /// These two also count requests that are not listed, such as those that are not traced.
    pub count: u64,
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

    pub fn lists_any(&self) -> bool {
        !self.listed.is_empty()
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
