//! The sum of a span's entries on the device.

use std::time::{Instant, SystemTime};

use super::entry::Outcome;
use crate::analysis::Throttle;
use crate::base::Untimed;
use crate::device::{Measurement, Moment};

#[derive(Clone, Default)]
pub struct GpuTime {
    /// How many entries have been added, with or without their time.
    pub entries: u64,
    /// This is `None` if no reading of the device covers the entries.
    pub throttle: Option<Throttle>,
    /// These four are parts of its seconds, as in `EntryTime`.
    pub own_seconds: f64,
    pub queued_seconds: f64,
    pub shared_seconds: f64,
    pub surplus_seconds: f64,
    seconds: f64,
    untimed: Option<Untimed>,
    placement: Option<Placement>,
    has_unplaced_entry: bool,
}

/// When the stream ran a span, from the start of its first entry to the end of its last.
#[derive(Clone, Copy)]
pub struct Placement {
    pub start: Moment,
    pub end: Moment,
    /// When the host began the first entry, and how many seconds the stream then took to reach it.
    entered: Instant,
    pub queue_delay: f64,
    /// The largest of its entries', if any had no anchor.
    pub error: Option<f64>,
}

impl GpuTime {
    /// A sum of no entries, which is unknown if there is a `reason`.
    pub fn untimed(reason: Option<Untimed>) -> Self {
        Self { untimed: reason, ..Self::default() }
    }

    /// A sum with a part missing would look like a result, so one untimed entry decides.
    pub fn seconds(&self) -> Result<f64, Untimed> {
        self.untimed.map_or(Ok(self.seconds), Err)
    }

    pub fn placement(&self) -> Option<Placement> {
        self.placement.filter(|_| self.untimed.is_none() && !self.has_unplaced_entry)
    }

    /// When its placement starts and ends, on the clock of exported spans.
    pub fn wall_times(&self) -> Option<(SystemTime, SystemTime)> {
        self.placement().map(|placement| (placement.start.wall, placement.end.wall))
    }

    /// The first reason stands.
    pub fn or_untimed(&mut self, reason: Option<Untimed>) -> &Self {
        self.untimed = self.untimed.or(reason);
        self
    }

    /// Takes the aggregator's outcome of one entry.
    pub fn add(&mut self, outcome: &Outcome) {
        match *outcome {
            Outcome::Measured(ref time) => {
                self.own_seconds += time.parts.own;
                self.queued_seconds += time.parts.queued;
                self.shared_seconds += time.parts.shared;
                self.surplus_seconds += time.parts.surplus;
                self.throttle = time.throttle.into_iter().chain(self.throttle).reduce(|a, b| a | b);
                self.add_answer(Ok(time.measurement));
            }
            Outcome::Unanswered(reason) => self.add_answer(Err(reason)),
            _ => {}
        }
    }

    fn add_answer(&mut self, outcome: Result<Measurement, Untimed>) {
        self.entries += 1;
        self.or_untimed(outcome.err());
        let Ok(Measurement { seconds, entered, ran, placement_error: error }) = outcome else {
            return;
        };
        self.seconds += seconds;
        let Some((start, end)) = ran else {
            self.has_unplaced_entry = true;
            return;
        };
        let later = |a: Moment, b: Moment| if a.wall > b.wall { a } else { b };
        let queue_delay = start.instant.saturating_duration_since(entered).as_secs_f64();
        let own = Placement { start, end: later(start, end), entered, queue_delay, error };
        let so_far = self.placement.unwrap_or(own);
        self.placement = Some(Placement {
            start: if so_far.start.wall <= start.wall { so_far.start } else { start },
            end: later(so_far.end, own.end),
            error: so_far.error.into_iter().chain(error).reduce(f64::max),
            ..if so_far.entered <= entered { so_far } else { own }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn entries_add_up_in_any_order_and_one_that_is_unplaced_or_untimed_decides() {
        let zero = Instant::now();
        let at = |s| Moment {
            instant: zero + Duration::from_secs(s),
            wall: UNIX_EPOCH + Duration::from_secs(s),
        };
        let entry = |entered, start, end| Measurement {
            seconds: (end - start) as f64,
            entered: at(entered).instant,
            ran: Some((at(start), at(end))),
            placement_error: None,
        };
        let mut sum = GpuTime::default();
        sum.add_answer(Ok(entry(1, 2, 3)));
        sum.add_answer(Ok(entry(0, 5, 9)));
        let Placement { start, end, queue_delay, .. } = sum.placement().unwrap();
        assert_eq!((start.wall, end.wall, queue_delay), (at(2).wall, at(9).wall, 5.0));
        sum.add_answer(Ok(Measurement { ran: None, ..entry(2, 9, 10) }));
        assert_eq!((sum.seconds(), sum.placement().is_some()), (Ok(6.0), false));
        sum.add_answer(Err(Untimed::Capturing));
        sum.add_answer(Err(Untimed::Timeout));
        assert_eq!((sum.seconds(), sum.entries), (Err(Untimed::Capturing), 5));
    }
}
