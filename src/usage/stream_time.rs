//! Divides each stream's time among its entries, for `gpu.time` and `gpu.stream.busy`.

use std::ops::Range;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::coverage::{Coverage, Segment};
use crate::device::{LaneKey, Measurement};

/// Compacting looks at every pending entry, so it also waits for as many to have been added.
const COMPACT_AFTER: usize = 4096;

#[derive(Default)]
struct LaneCoverage {
    running: Coverage,
    /// From the host's beginning of each entry to the device's end of it.
    busy: Coverage,
    is_in_use: bool,
}

#[derive(Default)]
pub struct StreamTime {
    lanes: HashMap<LaneKey, LaneCoverage>,
    added_since_compacting: usize,
}

impl StreamTime {
    /// Takes an entry whose marks were recorded at the ends of `host`. Returns the seconds that no
    /// other entry on its lane has taken: of its running, and of the lane's being busy with it.
    pub fn add(
        &mut self,
        lane: LaneKey,
        host: Range<Instant>,
        measurement: Measurement,
    ) -> (f64, f64) {
        let (lane, seconds) = (self.lanes.entry(lane).or_default(), measurement.seconds);
        lane.is_in_use = true;
        self.added_since_compacting += 1;

        let ran = measurement.ran.map(|(start, end)| (start.instant, end.instant));
        // Without an anchor, the places of two entries say less of their overlap than their order does.
        let anchored = ran.filter(|_| measurement.placement_error.is_none());
        let own =
            lane.running.add(Segment { first: host.start, last: host.end, seconds, ran: anchored });

        // With no placement, it is taken to have ended as early as it could have.
        let after = |moment: Instant, seconds| {
            moment.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
        };
        let earliest = || after(lane.busy.end()?, own).max(Some(host.end));
        let end = ran.map(|(_, end)| end).or_else(earliest).max(after(host.start, seconds));
        (own, lane.busy.add(Segment::between(host.start, end.unwrap_or(host.end))))
    }

    /// Forgets what is not needed for the `pending` entries, given by their lanes and beginnings.
    pub fn compact_if_due(&mut self, pending: impl ExactSizeIterator<Item = (LaneKey, Instant)>) {
        if self.added_since_compacting < COMPACT_AFTER.max(pending.len()) {
            return;
        }
        self.added_since_compacting = 0;
        let mut beginnings = HashMap::<LaneKey, Vec<Instant>>::default();
        for (lane, entered) in pending {
            beginnings.entry(lane).or_default().push(entered);
        }
        self.lanes.retain(|key, lane| {
            let mut beginnings = beginnings.remove(key).unwrap_or_default();
            beginnings.sort_unstable();
            lane.running.compact(&beginnings);
            lane.busy.compact(&beginnings);
            std::mem::take(&mut lane.is_in_use) || !beginnings.is_empty()
        });
    }
}
