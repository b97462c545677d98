//! One entry on its own, on the host or on the device.

use std::sync::Arc;
use std::time::Instant;

use crate::base::Weigh;
use crate::device::Device;
use crate::records::{EntryDetails, FinishedEntry, Outcome};
use crate::usage::EntryTime;

/// Slices of one thread, or of one thread on one stream, come in the order of their exits.
pub struct Slice {
    pub details: Arc<EntryDetails>,
    /// When the host entered the span.
    pub entered: Instant,
    pub start: Instant,
    pub end: Instant,
    pub on_stream: Option<OnStream>,
}

pub struct OnStream {
    pub id: i64,
    pub name: Option<Arc<str>>,
    pub device: Arc<Device>,
    pub seconds: f64,
    pub parts: EntryTime,
    pub placement_error: Option<f64>,
}

impl Slice {
    /// Returns `None` for an answer of the device that cannot be placed on the host's clock.
    pub fn of(entry: &FinishedEntry) -> Option<Self> {
        let (details, entered) = (entry.details.clone()?, entry.host.start);
        let time = match &entry.outcome {
            Outcome::Measured(time) => time,
            Outcome::Unanswered(_) => return None,
            _ => {
                return Some(Self {
                    details,
                    entered,
                    start: entered,
                    end: entry.host.end,
                    on_stream: None,
                });
            }
        };
        let (start, end) = time.measurement.ran?;
        let on_stream = Some(OnStream {
            id: time.stream.id(),
            name: time.stream.name(),
            device: time.device.clone(),
            seconds: time.measurement.seconds,
            parts: time.parts,
            placement_error: time.measurement.placement_error,
        });
        Some(Self { details, entered, start: start.instant, end: end.instant, on_stream })
    }
}

impl Weigh for Slice {
    fn weight(&self) -> usize {
        self.details.fields.bytes()
    }
}
