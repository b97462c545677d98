//! The sum of a span's entries on the device.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use crate::base::Untimed;
use crate::sys::{DeviceStream, Measurement};

/// An entry is one enter and its exit; a future has one for each poll.
#[derive(Clone, Default)]
pub struct Tally {
    /// That of the first entry.
    pub stream: Option<Arc<DeviceStream>>,
    pub entries: u64,
    pub unresolved: u64,
    seconds: f64,
    untimed: Option<Untimed>,
    envelope: Option<Envelope>,
    has_unplaced_entry: bool,
}

/// From the start of the first entry to the end of the last, as the stream ran them.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub start: SystemTime,
    pub end: SystemTime,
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

    pub fn settle(&mut self, outcome: Result<Measurement, Untimed>) {
        self.unresolved = self.unresolved.saturating_sub(1);
        match outcome {
            Ok(measurement) => self.add(measurement),
            Err(reason) => self.untimed = self.untimed.or(Some(reason)),
        }
    }

    fn add(&mut self, Measurement { seconds, entered, ran }: Measurement) {
        self.seconds += seconds;
        let Some((start, end)) = ran else {
            self.has_unplaced_entry = true;
            return;
        };
        let queue_delay = start.instant.saturating_duration_since(entered).as_secs_f64();
        let own =
            Envelope { start: start.wall, end: end.wall.max(start.wall), queue_delay, entered };
        let so_far = self.envelope.unwrap_or(own);
        let first = if so_far.entered <= entered { so_far } else { own };
        self.envelope = Some(Envelope {
            start: so_far.start.min(own.start),
            end: so_far.end.max(own.end),
            ..first
        });
    }
}
