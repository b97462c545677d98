//! The sum of a span's entries on the device.

use std::sync::Arc;
use std::time::Instant;

use crate::base::{Throttle, Untimed};
use crate::summary::{OnDevice, Statistics};
use crate::sys::{Measurement, Moment, StreamLabel};

/// An entry is one enter and its exit; a future has one for each poll.
#[derive(Clone, Default)]
pub struct Tally {
    /// That of the first entry.
    pub stream: Option<Arc<StreamLabel>>,
    pub entries: u64,
    pub unresolved: u64,
    /// `None` if no reading covers the entries.
    pub throttle: Option<Throttle>,
    seconds: f64,
    untimed: Option<Untimed>,
    envelope: Option<Envelope>,
    has_unplaced_entry: bool,
}

/// From the start of the first entry to the end of the last, as the stream ran them.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub start: Moment,
    pub end: Moment,
    /// That of the first entry, in seconds.
    pub queue_delay: f64,
    entered: Instant,
}

impl Tally {
    /// A sum with a part missing would look like a result, so one untimed entry decides.
    pub fn seconds(&self) -> Result<f64, Untimed> {
        self.untimed.map_or(Ok(self.seconds), Err)
    }

    pub fn envelope(&self) -> Option<Envelope> {
        self.envelope.filter(|_| self.untimed.is_none() && !self.has_unplaced_entry)
    }

    pub fn on_device(&self) -> Option<OnDevice> {
        let Envelope { start, end, entered: queued, .. } = self.envelope()?;
        Some(OnDevice {
            stream: self.stream.as_ref()?.id(),
            queued,
            start: start.instant,
            end: end.instant,
        })
    }

    pub fn settle(&mut self, outcome: Result<Measurement, Untimed>, statistics: &Statistics) {
        self.unresolved = self.unresolved.saturating_sub(1);
        match outcome {
            Ok(measurement) => {
                self.add(measurement);
                self.note_throttle(measurement, statistics);
            }
            Err(reason) => self.untimed = self.untimed.or(Some(reason)),
        }
    }

    fn note_throttle(&mut self, measurement: Measurement, statistics: &Statistics) {
        let Some(device) = self.stream.as_ref().and_then(|stream| stream.device()) else { return };
        let ran = measurement.ran.map(|(start, end)| (start.instant, end.instant));
        let (start, end) = ran.unwrap_or_else(|| (measurement.entered, Instant::now()));
        let during = statistics.throttle_during(device, start, end);
        self.throttle = during.into_iter().chain(self.throttle).reduce(|a, b| a | b);
    }

    fn add(&mut self, Measurement { seconds, entered, ran }: Measurement) {
        self.seconds += seconds;
        let Some((start, end)) = ran else {
            self.has_unplaced_entry = true;
            return;
        };
        let queue_delay = start.instant.saturating_duration_since(entered).as_secs_f64();
        let own = Envelope { start, end: later(start, end), queue_delay, entered };
        let so_far = self.envelope.unwrap_or(own);
        let first = if so_far.entered <= entered { so_far } else { own };
        self.envelope = Some(Envelope {
            start: if so_far.start.wall <= start.wall { so_far.start } else { start },
            end: later(so_far.end, own.end),
            ..first
        });
    }
}

fn later(a: Moment, b: Moment) -> Moment {
    if a.wall > b.wall { a } else { b }
}
