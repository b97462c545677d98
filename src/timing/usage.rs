//! Works out, on the aggregator's thread, what each entry adds to `gpu.time` and `gpu.stream.busy`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::coverage::{Coverage, Stretch};
use super::labels::LabelValues;
use super::pending_entry::{Entries, PendingEntry};
use super::usage_totals::UsageTotals;
use crate::device::{LaneKey, Measurement};

/// Compacting looks at every pending entry, so it also waits for as many to have been added.
const COMPACT_AFTER: usize = 4096;

#[derive(Default)]
struct Lane {
    running: Coverage,
    /// From the host's beginning of each entry to the device's end of it.
    busy: Coverage,
    is_in_use: bool,
}

pub struct Usage {
    lanes: HashMap<LaneKey, Lane>,
    added_since_compacting: usize,
    totals: Arc<UsageTotals>,
}

impl Usage {
    pub fn new(totals: Arc<UsageTotals>) -> Self {
        Self { lanes: HashMap::default(), added_since_compacting: 0, totals }
    }

    /// Returns the entry's own seconds: those that no other entry on its stream has taken.
    pub fn add(&mut self, entry: &PendingEntry, measurement: Measurement) -> Option<f64> {
        let ((exited, exit), device) = (entry.exit.as_ref()?, entry.stream.label.device()?.id());
        let (lane, seconds) = (self.lanes.entry(entry.lane).or_default(), measurement.seconds);
        lane.is_in_use = true;
        self.added_since_compacting += 1;

        let ran = measurement.ran.map(|(start, end)| (start.instant, end.instant));
        // Without an anchor, the places of two entries say less of their overlap than their order does.
        let anchored = ran.filter(|_| measurement.placement_error.is_none());
        let own = lane.running.add(Stretch {
            first: entry.entered,
            last: *exited,
            seconds,
            ran: anchored,
        });
        match &exit.labels {
            None => self.totals.add_time((device.clone(), exit.name, LabelValues::default()), own),
            Some(scope) => scope.divide().into_iter().for_each(|(labels, fraction)| {
                self.totals.add_time((device.clone(), exit.name, labels), own * fraction)
            }),
        }

        // With no placement, it is taken to have ended as early as it could have.
        let after = |moment: Instant, seconds| {
            moment.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
        };
        let earliest = || after(lane.busy.end()?, own).max(Some(*exited));
        let end = ran.map(|(_, end)| end).or_else(earliest).max(after(entry.entered, seconds));
        let busy = lane.busy.add(Stretch::between(entry.entered, end.unwrap_or(*exited)));
        self.totals.add_busy((device.clone(), entry.stream.label.name()), busy);
        Some(own)
    }

    pub fn compact_if_due(&mut self, pending: &Entries) {
        if self.added_since_compacting < COMPACT_AFTER.max(pending.len()) {
            return;
        }
        self.added_since_compacting = 0;
        let mut beginnings = HashMap::<LaneKey, Vec<Instant>>::default();
        for entry in pending.values() {
            beginnings.entry(entry.lane).or_default().push(entry.entered);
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
