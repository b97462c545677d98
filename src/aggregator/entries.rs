//! The aggregator's record of each entry that is open, or that waits for the device.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use foldhash::HashMap;

use super::inbox::Exit;
use super::outputs::Outputs;
use crate::base::{UniqueId, Untimed};
use crate::device::{DeviceStream, Distances, LaneKey, Measurement};
use crate::records::{DeviceTime, FinishedEntry, Outcome, Position};
use crate::usage::{Account, Ledger, Segment};

pub type Entries = HashMap<UniqueId, Box<PendingEntry>>;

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

    /// Makes its record from the device's answer, and returns that with its span's account.
    pub fn finish(
        self,
        id: UniqueId,
        answer: Result<(Measurement, Option<Distances>), Untimed>,
        ledger: &mut Ledger,
        outputs: &Outputs,
    ) -> Option<(Arc<Account>, FinishedEntry)> {
        let Self { stream, lane, position, entered, exit } = self;
        let (exited, Exit { account, step, labels, details, .. }) = exit?;
        account.unanswered.fetch_sub(1, Ordering::Relaxed);
        let time = answer.and_then(|answer| {
            let measurement = answer.0;
            let publish = |segment: &Segment<'_>| outputs.publish_segment(segment);
            let parts =
                ledger.settle((&stream.label, lane), (id, entered..exited), answer, publish);
            let (parts, device) = parts.zip(stream.label.device()).ok_or(Untimed::UnknownStream)?;
            let ran = measurement.ran.map(|(start, end)| (start.instant, end.instant));
            let (start, end) = ran.unwrap_or_else(|| (entered, Instant::now()));
            let throttle = outputs.statistics.throttle_during(device, start, end);
            let (stream, device) = (stream.label.clone(), device.clone());
            Ok(DeviceTime { stream, device, lane, measurement, throttle, parts })
        });
        if time.is_err() {
            outputs.publish_abandoned(&stream, ledger.abandon(lane, id));
        }
        let (host, outcome) =
            (entered..exited, time.map_or_else(Outcome::Unanswered, Outcome::Measured));
        Some((account, FinishedEntry { position, host, step, labels, details, outcome }))
    }
}
