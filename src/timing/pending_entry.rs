//! The aggregator's record of one entry, and what becomes of it when the device has answered.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::message::Exit;
use super::position::Position;
use super::recorder::Recorder;
use crate::analysis::Throttle;
use crate::analysis::{Entry, Lane, OnDevice};
use crate::base::{UniqueId, Untimed};
use crate::device::{DeviceStream, LaneKey, Measurement};

/// The boxes keep the table small enough to stay in the processor's cache.
pub type Entries = HashMap<UniqueId, Box<PendingEntry>>;

/// An entry that is open, or that has exited and waits for its poller's answer.
pub struct PendingEntry {
    /// This keeps the stream and its context alive until the entry is settled.
    pub stream: Arc<DeviceStream>,
    pub lane: LaneKey,
    pub position: Position,
    /// When the host recorded the start and, with the exit, the end.
    pub entered: Instant,
    pub exit: Option<(Instant, Exit)>,
}

impl PendingEntry {
    pub fn exited(&self) -> Option<Instant> {
        self.exit.as_ref().map(|&(at, _)| at)
    }

    /// Gives the outcome to the verdict, the step and the timeline. Returns the entry's span, and how
    /// the GPU was throttled meanwhile.
    pub fn record(
        self,
        outcome: Result<Measurement, Untimed>,
        recorder: &Recorder,
    ) -> Option<(UniqueId, Option<Throttle>)> {
        let Self { stream, lane, position, entered, exit } = self;
        let (exited, Exit { span, name, step, slice, .. }) = exit?;
        let Recorder { statistics, slices, .. } = recorder;
        let at = |moment| statistics.clock.wall_time_at(moment);
        let (Ok(measurement), Some(device)) = (outcome, stream.label.device()) else {
            statistics.activity.add_blind(at(entered)..statistics.clock.wall_time());
            if let (Err(Untimed::Timeout), Some(step)) = (outcome, step) {
                step.mark_unfinished();
            }
            return Some((span, None));
        };

        let ran = measurement.ran.map(|(start, end)| (start.instant, end.instant));
        let (start, end) = ran.unwrap_or_else(|| (entered, Instant::now()));
        statistics.note_device(device);
        let (throttle, on_device) =
            (statistics.throttle_during(device, start, end), at(start)..at(end));
        let finished = on_device.end;
        if ran.is_some() {
            statistics.activity.add_entry(Entry {
                name,
                thread: position.lane(),
                depth: Position::verdict_depth(position.depth),
                host: at(entered)..at(exited),
                device: Some(OnDevice {
                    stream: lane,
                    ordinal: device.number(),
                    ran: on_device,
                    throttle,
                }),
            });
        } else {
            statistics.activity.add_blind(on_device);
        }
        if let Some(step) = step {
            step.add_finish(finished, Lane::Stream(lane));
        }
        if let Some((slices, label)) = slices.as_ref().zip(slice)
            && let Some(slice) = label.on_device(&stream.label, measurement)
        {
            slices.add(slice);
        }
        Some((span, throttle))
    }
}
