//! Turns device time into host time.
//!
//! CUDA gives only the time between two events, as an `f32` of milliseconds that is coarse to
//! 8 ms after a day, from a clock that drifts by up to 100 ppm. So one event of known host time
//! is not enough. We record an *anchor* every second on a private, idle stream, and measure
//! each event from the anchor nearest to it. Where that stream has to queue behind the
//! application's work there is no anchor, and `brackets.rs` takes over.
//!
//! An anchor is discarded if the host's times before and after it are more than 200 µs apart, and
//! attempts then back off to one in 4 s. Anchors are kept for a minute, so the start of a long
//! entry is placed without its end.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use crate::cuda::driver::{Driver, Raw, check};
use crate::cuda::events::{Event, EventMark, EventStore};
use crate::fault::Fault;
use crate::measurement::{Measurement, Moment};

const INTERVAL: Duration = Duration::from_secs(1);
/// A busy host spoils an attempt now and then, so the first few are repeated soon. After those the
/// device is the cause, each attempt is one more event in its queue, and the pause doubles.
const RETRY: Duration = Duration::from_millis(10);
const QUICK_RETRIES: u32 = 6;
const LONGEST_RETRY: Duration = Duration::from_secs(4);
/// An anchor is taken to lie in the middle of its bracket.
const WIDEST_BRACKET: Duration = Measurement::ANCHOR_ERROR.saturating_mul(2);
/// At 100 ppm, this much distance from an anchor adds 250 µs of error.
const REACH_SECONDS: f64 = 2.5;
/// The poller places a mark within seconds of its happening, so this is ample.
const KEPT_FOR: Duration = Duration::from_secs(64);

struct Anchor {
    event: Event,
    at: Moment,
}

/// The anchors of one context. Every method needs that context current, in relaxed capture mode.
#[derive(Default)]
pub struct Anchors {
    stream: Option<Raw>,
    anchors: VecDeque<Anchor>,
    /// An attempt that the device has not reached yet. More would only queue behind it.
    stuck: Option<Event>,
    last_attempt: Option<Instant>,
    misses: u32,
    wanted_early: bool,
}

impl Anchors {
    /// Takes a new anchor if one is due.
    pub fn tick(&mut self, driver: &Driver, events: &EventStore) -> Result<(), Fault> {
        let fresh = self.anchors.back().is_some_and(|last| last.at.instant.elapsed() < INTERVAL);
        let doublings = self.misses.saturating_sub(QUICK_RETRIES);
        let pause = RETRY.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_RETRY);
        if fresh && !self.wanted_early || self.last_attempt.is_some_and(|at| at.elapsed() < pause) {
            return Ok(());
        }
        self.last_attempt = Some(Instant::now());
        let stream = self.private_stream(driver)?;
        let event = match self.stuck.take() {
            None => events.take()?,
            Some(event) if events.has_happened(&event).unwrap_or(true) => event,
            Some(event) => {
                self.stuck = Some(event);
                return Ok(());
            }
        };
        match record_anchor(events, &event, stream) {
            Ok(Some(at)) => {
                self.anchors.push_back(Anchor { event, at });
                (self.misses, self.wanted_early) = (0, false);
                self.expire(events);
                Ok(())
            }
            missed => {
                (self.stuck, self.misses) = (Some(event), self.misses.saturating_add(1));
                missed.map(drop)
            }
        }
    }

    fn private_stream(&mut self, driver: &Driver) -> Result<Raw, Fault> {
        // A blocking stream would order itself against the application's legacy stream.
        const NON_BLOCKING: u32 = 1;
        if let Some(stream) = self.stream {
            return Ok(stream);
        }
        let mut stream = Raw::NULL;
        // SAFETY: the pointer is to a live local.
        check("cuStreamCreate", unsafe { (driver.api.create_stream)(&mut stream, NON_BLOCKING) })?;
        Ok(*self.stream.insert(stream))
    }

    fn expire(&mut self, events: &EventStore) {
        let expired = self.anchors.partition_point(|anchor| anchor.at.instant.elapsed() > KEPT_FOR);
        events.give_back(self.anchors.drain(..expired).map(|anchor| anchor.event));
    }

    /// When the device reached `mark`. `None` means that no anchor is near enough, perhaps only
    /// not yet.
    pub fn place(&mut self, events: &EventStore, mark: &EventMark) -> Option<Moment> {
        let EventMark { event, recorded } = mark;
        let (mut moment, mut distance) = self.measure(events, event, *recorded)?;
        if distance > INTERVAL.as_secs_f64() {
            // The stream was far behind the host; the first answer shows where to look.
            (moment, distance) = self.measure(events, event, moment.instant)?;
        }
        if distance > REACH_SECONDS {
            // Another anchor helps only an event that lies after all those we have.
            self.wanted_early |= self.anchors.back().is_some_and(|a| a.at.instant < moment.instant);
            return None;
        }
        Some(moment)
    }

    pub fn place_start(&mut self, events: &EventStore, start: &EventMark) -> Option<Moment> {
        let moment = self.place(events, start)?;
        // No event happens before it is recorded; an earlier answer is the anchor's error.
        moment.plus(start.recorded.saturating_duration_since(moment.instant).as_secs_f64())
    }

    /// Places `event` from the anchor nearest to `near`, and gives its distance from that anchor.
    fn measure(&self, events: &EventStore, event: &Event, near: Instant) -> Option<(Moment, f64)> {
        let next = self.anchors.partition_point(|anchor| anchor.at.instant < near);
        let neighbours = self.anchors.iter().skip(next.saturating_sub(1)).take(2);
        let anchor = neighbours.min_by_key(|a| a.at.instant.max(near) - a.at.instant.min(near))?;
        let offset = events.distance(&anchor.event, event)?;
        Some((anchor.at.plus(offset)?, offset.abs()))
    }

    pub fn is_running(&self) -> bool {
        self.stream.is_some()
    }

    /// Gives back every event and destroys the private stream.
    pub fn stop(self, driver: &Driver, events: &EventStore) {
        let Self { stream, anchors, stuck, .. } = self;
        events.give_back(anchors.into_iter().map(|anchor| anchor.event).chain(stuck));
        if let Some(stream) = stream {
            // SAFETY: the stream is ours, and its handle has just been forgotten.
            unsafe { (driver.api.destroy_stream)(stream) };
        }
    }
}

/// Records `event` and returns when it happened, if that is known closely enough. This polls
/// because even an event synchronise makes the application's pool release its spare memory.
fn record_anchor(events: &EventStore, event: &Event, stream: Raw) -> Result<Option<Moment>, Fault> {
    let before = Moment { instant: Instant::now(), wall: SystemTime::now() };
    // SAFETY: the stream is the clock's own, which only `stop` destroys.
    unsafe { events.record(event, stream) }?;
    loop {
        let happened = events.has_happened(event)?;
        let width = before.instant.elapsed();
        if width > WIDEST_BRACKET {
            return Ok(None);
        }
        if happened {
            return Ok(before.plus(width.as_secs_f64() / 2.0));
        }
        std::hint::spin_loop();
    }
}
