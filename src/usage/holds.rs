//! Which spans have held each GPU lately, so that a request can be told what it waited behind.
//!
//! A *hold* is an entry that is not just a part of its parent's, so it is a prefill and not each of
//! its layers. Those directly inside a request are holds too, since their names say more than its.
//!
//! A timer is named only if the holds that we still know of cover most of a wait. So
//! forgetting one can leave a wait unexplained, but never explained wrongly.

use std::ops::{Range, RangeInclusive};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use opentelemetry::trace::{SpanId, TraceId};

use super::work::{overlap, seconds};
use crate::analysis::NameId;
use crate::base::UniqueId;
use crate::device::{Device, LaneKey, Measurement};

/// At this many, a quarter are forgotten.
const MAX_HOLDS: usize = 16_384;

/// Where an entry ran.
#[derive(Clone, Copy, PartialEq)]
pub struct Location {
    card: usize,
    lane: LaneKey,
}

impl Location {
    pub fn of(device: &Device, lane: LaneKey) -> Self {
        Self { card: device.card(), lane }
    }

    /// On the CPU, each thread is a device of its own.
    fn is_on_the_device_of(&self, other: &Self) -> bool {
        self.card == other.card && (self.card != Device::CPU || self.lane.1 == other.lane.1)
    }
}

struct Hold {
    time: Range<Instant>,
    location: Location,
    name: NameId,
    /// How many spans its thread was inside.
    depth: u16,
    span: UniqueId,
    /// It has these once its span has closed, if that is sampled.
    ids: Option<(TraceId, SpanId)>,
}

/// They are in the order of their ends.
#[derive(Default)]
pub struct Holds(Vec<Hold>);

impl Holds {
    /// Returns when the hold ended, by which [`Self::set_ids`] finds it again.
    pub fn add(
        &mut self,
        (span, name, depth): (UniqueId, NameId, u16),
        location: Location,
        measurement: &Measurement,
    ) -> Option<Instant> {
        // It may have run later by its error, so only the rest is certain.
        let error = Duration::try_from_secs_f64(measurement.placement_error.unwrap_or(0.0)).ok()?;
        let (start, end) = measurement.ran?;
        let (start, end) = (start.instant.checked_add(error)?, end.instant);
        if start >= end {
            return None;
        }
        if self.0.len() >= MAX_HOLDS {
            self.forget_some(end);
        }
        let at = self.0.partition_point(|other| other.time.end <= end);
        self.0.insert(at, Hold { time: start..end, location, name, depth, span, ids: None });
        Some(end)
    }

    /// Those that are shortest for their age go, so a long prefill outlasts many later decodes.
    fn forget_some(&mut self, now: Instant) {
        let worth = |hold: &Hold| seconds(&hold.time) / seconds(&(hold.time.start..now));
        let mut all = Vec::from_iter(self.0.iter().map(worth));
        let (_, &mut least, _) = all.select_nth_unstable_by(MAX_HOLDS / 4, f64::total_cmp);
        self.0.retain(|hold| worth(hold) > least);
    }

    /// Gives its ids to the holds of a span, all of which ended within `ends`.
    pub fn set_ids(
        &mut self,
        span: UniqueId,
        ends: RangeInclusive<Instant>,
        ids: (TraceId, SpanId),
    ) {
        let from = self.0.partition_point(|hold| hold.time.end < *ends.start());
        let near = self.0[from..].iter_mut().take_while(|hold| ends.contains(&hold.time.end));
        near.filter(|hold| hold.span == span).for_each(|hold| hold.ids = Some(ids));
    }

    /// The timer that held one of the `used` streams, or else one of their devices, for most of
    /// `wait`. It comes with the ids of its span that did so, if that is sampled.
    pub(super) fn holder_during(
        &self,
        wait: &Range<Instant>,
        used: &[Location],
    ) -> Option<(NameId, Option<(TraceId, SpanId)>)> {
        let later = &self.0[self.0.partition_point(|hold| hold.time.end <= wait.start)..];
        let during = later.iter().filter(|hold| hold.time.start < wait.end);
        let on_devices =
            during.filter(|hold| used.iter().any(|own| own.is_on_the_device_of(&hold.location)));
        let on_streams = on_devices.clone().filter(|hold| used.contains(&hold.location));
        holder_among(on_streams, wait).or_else(|| holder_among(on_devices, wait))
    }
}

fn holder_among<'a>(
    holds: impl DoubleEndedIterator<Item = &'a Hold> + Clone,
    wait: &Range<Instant>,
) -> Option<(NameId, Option<(TraceId, SpanId)>)> {
    // Going back in time, each name keeps the part of the wait that is still ahead, so that holds
    // which overlap count once.
    let mut timers = HashMap::<NameId, (Range<Instant>, f64, u16)>::default();
    for hold in holds.clone().rev() {
        let (ahead, held, _) =
            timers.entry(hold.name).or_insert_with(|| (wait.clone(), 0.0, hold.depth));
        *held += seconds(&overlap(&hold.time, ahead));
        ahead.end = ahead.end.min(hold.time.start);
    }
    // If several held it for most of the wait, the innermost did the work, as a prefill does inside
    // a scheduler's turn.
    let majorities = timers.into_iter().filter(|(_, (_, held, _))| *held > seconds(wait) / 2.0);
    let (name, _) = majorities.max_by_key(|&(_, (_, held, depth))| (depth, (held * 1e9) as u64))?;

    // A sampled span stands for others of about its length, but not for a far longer one.
    let parts = holds.filter(|hold| hold.name == name);
    let parts = parts.map(|hold| (seconds(&overlap(&hold.time, wait)), hold.ids));
    let longest = parts.clone().map(|(part, _)| part).fold(0.0, f64::max);
    let sampled = parts.filter(|(part, ids)| ids.is_some() && *part > longest / 2.0);
    Some((name, sampled.max_by(|a, b| a.0.total_cmp(&b.0)).and_then(|(_, ids)| ids)))
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;
    use crate::device::Moment;

    const HERE: Location = Location { card: 0, lane: (1, None) };

    fn at(millis: u64) -> Instant {
        static ZERO: LazyLock<Instant> = LazyLock::new(Instant::now);
        *ZERO + Duration::from_millis(millis)
    }

    /// The span's id is the time of its start, which must not be 0 if it is sampled.
    fn hold(
        holds: &mut Holds,
        name: usize,
        location: Location,
        time: Range<u64>,
        is_sampled: bool,
    ) {
        let moment = |millis| Moment { instant: at(millis), wall: std::time::UNIX_EPOCH };
        let (span, ran) = (UniqueId::next(), Some((moment(time.start), moment(time.end))));
        let measurement = Measurement { seconds: 0.0, entered: at(0), ran, placement_error: None };
        let end = holds.add((span, NameId::new(name), 0), location, &measurement).unwrap();
        if is_sampled {
            holds.set_ids(span, end..=end, (TraceId::INVALID, time.start.into()));
        }
    }

    fn behind(holds: &Holds, wait: Range<u64>) -> Option<(NameId, Option<SpanId>)> {
        let (name, ids) = holds.holder_during(&(at(wait.start)..at(wait.end)), &[HERE])?;
        Some((name, ids.map(|(_, span)| span)))
    }

    #[test]
    fn a_long_hold_outlasts_many_short_ones_and_thousands_of_those_are_known_too() {
        let mut holds = Holds::default();
        hold(&mut holds, 1, HERE, 1..420, true);
        (42..100_000).for_each(|n| hold(&mut holds, 2, HERE, n * 10..n * 10 + 10, false));
        assert!(holds.0.capacity() <= MAX_HOLDS);
        assert_eq!(behind(&holds, 0..420), Some((NameId::new(1), Some(1.into()))));
        assert_eq!(behind(&holds, 800_000..1_000_000), Some((NameId::new(2), None)));
        assert_eq!(behind(&holds, 420..100_000), None);
    }

    #[test]
    fn holds_that_overlap_count_once_and_a_short_one_is_not_linked_for_a_long_one() {
        let mut holds = Holds::default();
        hold(&mut holds, 1, HERE, 10..50, false);
        hold(&mut holds, 1, Location { lane: (2, None), ..HERE }, 20..50, false);
        assert_eq!(behind(&holds, 0..100), None);
        hold(&mut holds, 1, HERE, 60..75, true);
        assert_eq!(behind(&holds, 0..100), Some((NameId::new(1), None)));
    }
}
