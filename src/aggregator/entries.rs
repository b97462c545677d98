//! The aggregator's record of each entry that is open, or that waits for the device.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::inbox::Exit;
use crate::base::{UniqueId, Untimed};
use crate::device::{DeviceStream, LaneKey, Measurement};
use crate::records::{DeviceTime, FinishedEntry, Outcome, Position};
use crate::stats::Statistics;
use crate::usage::StreamTime;

pub type Entries = HashMap<UniqueId, PendingEntry>;

pub struct PendingEntry {
    /// This keeps the stream and its context alive until the entry is settled.
    pub stream: Arc<DeviceStream>,
    pub lane: LaneKey,
    pub position: Position,
    /// When the host recorded the start mark and, with the exit, the end mark.
    pub entered: Instant,
    pub exit: Option<(Instant, Exit)>,
}

impl PendingEntry {
    pub fn exited(&self) -> Option<Instant> {
        self.exit.as_ref().map(|&(at, _)| at)
    }

    /// Makes its record from the device's answer, and returns that with the id of its span.
    pub fn finish(
        self,
        answer: Result<Measurement, Untimed>,
        stream_time: &mut StreamTime,
        statistics: &Statistics,
    ) -> Option<(UniqueId, FinishedEntry)> {
        let Self { stream, lane, position, entered, exit } = self;
        let (exited, Exit { span, step, labels, details, .. }) = exit?;
        let outcome = match (answer, stream.label.device().cloned()) {
            (Ok(measurement), Some(device)) => {
                let (own_seconds, busy_seconds) =
                    stream_time.add(lane, entered..exited, measurement);
                let ran = measurement.ran.map(|(start, end)| (start.instant, end.instant));
                let (start, end) = ran.unwrap_or_else(|| (entered, Instant::now()));
                let throttle = statistics.throttle_during(&device, start, end);
                let stream = stream.label.clone();
                Outcome::Measured(DeviceTime {
                    stream,
                    device,
                    lane,
                    measurement,
                    throttle,
                    own_seconds,
                    busy_seconds,
                })
            }
            (answer, _) => Outcome::Unanswered(answer.err().unwrap_or(Untimed::UnknownStream)),
        };
        Some((
            span,
            FinishedEntry { position, host: entered..exited, step, labels, details, outcome },
        ))
    }
}
