//! The two events around one entry of a span.

use std::sync::Arc;
use std::time::Instant;

use super::clock::{AnchorClaim, Moment};
use super::context::Context;
use super::events::Event;
use super::fault::Fault;
use super::registry::DeviceStream;
use crate::base::lock;

/// Beyond this, drift between the clocks matters, and a pair's end is placed on its own.
const SHORT_SECONDS: f64 = 0.25;

/// A recorded event, which goes back to its store when dropped.
struct Mark {
    stream: Arc<DeviceStream>,
    event: Option<Event>,
    recorded: Instant,
}

impl Mark {
    fn record(stream: Arc<DeviceStream>) -> Result<Self, Fault> {
        let context = stream.bind()?;
        let (event, recorded) = context.run(|| {
            let event = context.events.lend()?;
            let recorded = Instant::now();
            // SAFETY: a `DeviceStream` keeps its stream alive.
            let result = unsafe {
                // An event recorded during a capture would join the graph and never happen.
                (context.driver.ensure_not_capturing(stream.raw))
                    .and_then(|()| context.events.record(&event, stream.raw))
            };
            match result {
                Ok(()) => Ok((event, recorded)),
                Err(fault) => {
                    context.events.give_back(event);
                    Err(fault)
                }
            }
        })?;
        Ok(Self { stream, event: Some(event), recorded })
    }

    fn place(&self, context: &Context) -> Option<Moment> {
        let mut moment =
            lock(&context.clock).place(&context.events, self.event.as_ref()?, self.recorded)?;
        // No event happens before it is recorded; an earlier answer is the anchor's error.
        if moment.instant < self.recorded {
            moment = moment.plus((self.recorded - moment.instant).as_secs_f64())?;
        }
        Some(moment)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let context = self.stream.context().filter(|context| !context.origin.is_inherited());
        if let (Some(context), Some(event)) = (context, self.event.take()) {
            context.events.give_back(event);
        }
    }
}

/// A pair whose start is recorded. End it on the same thread: the per-thread stream is a
/// different one on each.
pub struct StartedPair {
    start: Mark,
    _anchor: AnchorClaim,
}

impl StartedPair {
    pub fn start(stream: Arc<DeviceStream>) -> Result<Self, Fault> {
        let _anchor = stream.bind()?.claim_next_anchor()?;
        Ok(Self { start: Mark::record(stream)?, _anchor })
    }

    pub fn end(self) -> Result<EventPair, Fault> {
        Ok(EventPair { end: Mark::record(self.start.stream.clone())?, started: self })
    }
}

pub struct EventPair {
    started: StartedPair,
    end: Mark,
}

/// What a finished pair says.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// Always from the pair itself: a difference of two placements would be far coarser.
    pub seconds: f64,
    /// When the host recorded the start.
    pub entered: Instant,
    /// When the stream reached the start and the end, if the clock could tell.
    pub ran: Option<(Moment, Moment)>,
}

impl EventPair {
    pub fn stream(&self) -> &DeviceStream {
        &self.end.stream
    }

    pub fn ended_at(&self) -> Instant {
        self.end.recorded
    }

    /// The outcomes of `pairs`, which are of one stream, up to the first that the stream has not
    /// finished or that is not `good_enough` yet. It never waits.
    pub fn read_in_order<'a>(
        mut pairs: impl Iterator<Item = &'a Self> + Clone,
        mut good_enough: impl FnMut(&Measurement) -> bool,
    ) -> Vec<Result<Measurement, Fault>> {
        let (Some(first), mut outcomes) = (pairs.clone().next(), Vec::new()) else {
            return Vec::new();
        };
        let mut read_all = |context: &Context| {
            while let Some(pair) = pairs.next()
                && let Some(measurement) = pair.read(context)?.filter(&mut good_enough)
            {
                outcomes.push(Ok(measurement));
            }
            Ok(())
        };
        let end =
            first.end.stream.bind().and_then(|context| context.run_relaxed(|| read_all(context)));
        outcomes.extend(end.err().map(Err));
        outcomes
    }

    /// Needs the context to be current, in relaxed capture mode.
    fn read(&self, context: &Context) -> Result<Option<Measurement>, Fault> {
        let (start, end) = (&self.started.start, &self.end);
        let (Some(first), Some(second)) = (&start.event, &end.event) else { return Ok(None) };
        // Only the query is sure to report that the work in between has failed.
        if !context.events.has_happened(second)? {
            return Ok(None);
        }
        let Some(seconds) = context.events.seconds_between(first, second)? else {
            return Ok(None);
        };
        let ran = start.place(context).and_then(|began| {
            let ended =
                if seconds <= SHORT_SECONDS { began.plus(seconds) } else { end.place(context) };
            Some((began, ended?))
        });
        Ok(Some(Measurement { seconds, entered: start.recorded, ran }))
    }
}
