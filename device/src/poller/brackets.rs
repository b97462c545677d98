//! Places marks on the host's clock when no anchor can be had, as behind a saturated GPU's queue.
//!
//! A mark happens after it was recorded, after the last query that said "not yet", and before the
//! first that succeeded. One such bracket is as wide as our polling is slow. But the device tells
//! exactly how far apart two marks are, so each bracket narrows those of all the others.
//!
//! A mark is placed at the earliest time that is left. That is nearly exact if its stream has lately
//! been idle, and it never claims a backlog that there was not.

use std::rc::Rc;
use std::time::Instant;

use crate::cuda::events::{EventMark, EventStore};
use crate::measurement::Moment;

/// The most by which the device's clock and the host's drift apart.
const DRIFT: f64 = 100e-6;
/// The time of a real card's event scatters by up to this much.
const NOISE: f64 = 30e-6;

/// When something happened, in seconds after a moment of the caller's choice.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub earliest: f64,
    pub latest: f64,
}

impl Bounds {
    /// Narrows these by the bounds of something that happened `distance` device seconds earlier. If
    /// the two contradict each other, as after a leap of either clock, the other is out of date.
    pub fn narrowed_by(self, other: Self, distance: f64) -> Self {
        let drift = distance.abs() * DRIFT;
        let earliest = self.earliest.max(other.earliest + distance - drift);
        let latest = self.latest.min(other.latest + distance + drift);
        if earliest <= latest { Self { earliest, latest } } else { self }
    }
}

/// A moment, with the seconds by which the truth may be later, unless an anchor placed it.
pub type Estimate = (Moment, Option<f64>);

/// Its methods need the context current, in relaxed capture mode.
pub struct Brackets {
    origin: Instant,
    /// The latest end so far. Its bounds have been narrowed by those of every earlier mark.
    reference: Option<(Rc<EventMark>, Bounds)>,
}

impl Brackets {
    pub fn new() -> Self {
        Self { origin: Instant::now(), reference: None }
    }

    /// Places a start that had happened by `seen`.
    pub fn place_start(
        &mut self,
        events: &EventStore,
        start: &EventMark,
        seen: Instant,
    ) -> Option<Estimate> {
        let (bounds, _) = self.narrow(events, start, start.recorded, seen);
        let (moment, error) = self.estimate(bounds)?;
        // No event happens before it is recorded.
        Some((moment.plus((start.recorded - moment.instant).as_secs_f64())?, error))
    }

    /// Places an end that happened between `pending` and `seen`.
    pub fn place_end(
        &mut self,
        events: &EventStore,
        end: &Rc<EventMark>,
        pending: Instant,
        seen: Instant,
    ) -> Option<Estimate> {
        let (bounds, distance) = self.narrow(events, end, pending, seen);
        // Keeping the reference recent keeps drift out of the bounds.
        if distance.is_none_or(|distance| distance >= 0.0) {
            self.forget(events);
            self.reference = Some((end.clone(), bounds));
        }
        self.estimate(bounds)
    }

    /// Returns the mark's bounds, and how long after the reference it happened.
    fn narrow(
        &mut self,
        events: &EventStore,
        mark: &EventMark,
        pending: Instant,
        seen: Instant,
    ) -> (Bounds, Option<f64>) {
        let own =
            Bounds { earliest: self.seconds(pending) - NOISE, latest: self.seconds(seen) + NOISE };
        let Some((reference, known)) = &mut self.reference else { return (own, None) };
        let distance = events.distance(&reference.event, &mark.event);
        let Some(seconds) = distance else { return (own, None) };
        *known = known.narrowed_by(own, -seconds);
        (own.narrowed_by(*known, seconds), distance)
    }

    fn seconds(&self, moment: Instant) -> f64 {
        (moment - self.origin).as_secs_f64() - (self.origin - moment).as_secs_f64()
    }

    fn estimate(&self, Bounds { earliest, latest }: Bounds) -> Option<Estimate> {
        Some((Moment::at(self.origin)?.plus(earliest)?, Some(latest - earliest + NOISE)))
    }

    /// Gives back the reference's event, unless its entry still has it.
    pub fn forget(&mut self, events: &EventStore) {
        let mark = self.reference.take().and_then(|(mark, _)| Rc::into_inner(mark));
        events.give_back(mark.map(|mark| mark.event));
    }
}

#[test]
fn wide_brackets_close_in_on_the_truth_and_never_lose_it() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let rate = 1.0 + (random.f64() * 2.0 - 1.0) * DRIFT * 0.999;
        let (mut truth, mut known) = (0.0, Bounds { earliest: -1.0, latest: 1.0 });
        for _ in 0..2000 {
            let gap = random.f64() * 2e-3;
            truth += gap;
            // The host polls every 10 ms.
            let earliest = (truth * 100.0).floor() / 100.0;
            known = Bounds { earliest, latest: earliest + 0.01 }.narrowed_by(known, gap * rate);
            assert!((known.earliest..=known.latest).contains(&truth), "seed {seed}");
        }
        assert!(known.latest - known.earliest < 500e-6, "seed {seed}: {known:?}");
    }
}
