//! Places another clock's windows on the host's clock.
//!
//! A window starts after the host began it, and ends before its reading returns. With the device's
//! own start times, each window narrows those bounds for the next, as in `brackets.rs`. With durations
//! alone, a window at least starts after those that were queued wholly before it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::device_clock::ClockReading;
use crate::command::LaneKey;
use crate::measurement::{Measurement, Moment};
use crate::poller::brackets::Bounds;

/// A duration may exceed the time that the host saw pass by this factor and these seconds.
const RATE_SLACK: f64 = 1.01;
const SLACK: f64 = 2e-3;
/// A window with more than this many inside it is placed without its forerunner.
const ENDS_KEPT: usize = 256;

/// When the host began a window, ended it and got its reading.
pub struct HostTimes {
    pub entered: Instant,
    pub exited: Instant,
    pub seen: Instant,
}

pub struct WindowPlaces {
    origin: Instant,
    /// The last start that the device gave, and its bounds.
    reference: Option<(Duration, Bounds)>,
    /// The latest windows: when the host ended each, and the earliest that the device can have.
    ends: VecDeque<(LaneKey, Instant, f64)>,
}

impl WindowPlaces {
    /// No window begins before this is called.
    pub fn new() -> Self {
        Self { origin: Instant::now(), reference: None, ends: VecDeque::new() }
    }

    /// Returns `None` for a duration that cannot be true.
    pub fn place(
        &mut self,
        lane: LaneKey,
        HostTimes { entered, exited, seen }: HostTimes,
        reading: ClockReading,
    ) -> Option<Measurement> {
        let seconds = reading.duration.as_secs_f64();
        if seconds > (seen - entered).as_secs_f64() * RATE_SLACK + SLACK {
            return None;
        }
        let finished = reading.finished_by.map_or(seen, |time| time.min(seen));
        let [earliest, finished] = [entered, finished].map(|at| (at - self.origin).as_secs_f64());
        let mut bounds = Bounds { earliest, latest: (finished - seconds).max(earliest) };
        if let Some(start) = reading.start {
            if let Some((known_start, known)) = self.reference {
                let distance = start.as_secs_f64() - known_start.as_secs_f64();
                bounds = bounds.narrowed_by(known, distance);
            }
            self.reference = Some((start, bounds));
        } else {
            let before = self.ends.iter().rfind(|end| end.0 == lane && end.1 <= entered);
            bounds.earliest = before.map_or(earliest, |end| end.2.clamp(earliest, bounds.latest));
            if self.ends.len() == ENDS_KEPT {
                self.ends.pop_front();
            }
            self.ends.push_back((lane, exited, bounds.earliest + seconds));
        }
        let start = Moment::at(self.origin).and_then(|origin| origin.plus(bounds.earliest));
        Some(Measurement {
            seconds,
            entered,
            ran: start.and_then(|start| Some((start, start.plus(seconds)?))),
            placement_error: Some(bounds.latest - bounds.earliest),
        })
    }
}

#[test]
fn the_true_start_is_always_within_the_stated_error() {
    for seed in 0..200 {
        let (mut random, mut places) = (fastrand::Rng::with_seed(seed), WindowPlaces::new());
        let origin = places.origin;
        let at = |micros| origin + Duration::from_micros(micros);
        let (mut host, mut device, mut seen) = (0, 0, 0);
        for _ in 0..300 {
            let (entered, length) = (host + random.u64(1..900), random.u64(1..2000));
            let start = device.max(entered) + random.u64(0..50);
            (host, device) = (entered + random.u64(1..500), start + length);
            seen = seen.max(host).max(device) + random.u64(0..300);
            let mut reading = ClockReading::lasting(Duration::from_micros(length));
            if seed % 2 == 0 {
                reading = reading.starting_at(Duration::from_micros(start + 86_400_000_000));
            }
            if seed % 3 == 0 {
                reading = reading.finished_by(at(device + random.u64(0..20)));
            }
            let times = HostTimes { entered: at(entered), exited: at(host), seen: at(seen) };
            let placed = places.place((0, None), times, reading).unwrap();
            let too_early_by = (at(start) - origin).as_secs_f64()
                - (placed.ran.unwrap().0.instant - origin).as_secs_f64();
            let error = placed.placement_error.unwrap();
            assert!((-1e-8..=error + 1e-8).contains(&too_early_by), "seed {seed}");
        }
    }
}

#[test]
fn a_late_read_adds_no_error_if_it_says_when_the_window_had_finished() {
    let mut places = WindowPlaces::new();
    let at = |millis| places.origin + Duration::from_millis(millis);
    let reading = ClockReading::lasting(Duration::from_millis(5)).finished_by(at(8));
    let times = HostTimes { entered: at(1), exited: at(2), seen: at(900) };
    let error = places.place((0, None), times, reading).unwrap().placement_error.unwrap();
    assert!((error - 2e-3).abs() < 1e-9, "{error}");
}
