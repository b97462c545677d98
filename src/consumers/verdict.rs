//! Tells the verdict what each thread and stream did, and each step when its GPU work ended.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Instant;

use crate::analysis::{Entry, Lane, OnDevice};
use crate::base::{Deadline, Untimed};
use crate::records::{Consumer, DeviceTime, FinishedEntry, Outcome};
use crate::stats::Statistics;

pub struct VerdictConsumer(pub Arc<Statistics>);

impl Consumer for VerdictConsumer {
    fn take_entry(&self, entry: &FinishedEntry) {
        let Statistics { clock, activity, .. } = &*self.0;
        match entry.outcome {
            // While a graph is being captured, nothing runs on the GPU.
            Outcome::OnHost | Outcome::Unrecorded(Some(Untimed::Capturing)) => {
                self.add_host_time(entry)
            }
            // A thread that is its own device does the host's work, and says nothing about a GPU.
            Outcome::Measured(ref time) if time.device.is_cpu() => self.add_host_time(entry),
            Outcome::Suspended => {
                let poll = self.on_host(entry);
                activity.add_entry(Entry { depth: poll.depth - 1, ..poll });
            }
            // The verdict has left out all the time in which spans are skipped.
            Outcome::Covered | Outcome::Pending | Outcome::Unrecorded(Some(Untimed::Skipped)) => {}
            Outcome::Unrecorded(_) => activity.add_blind(self.on_host(entry).host),
            Outcome::Unanswered(_) => {
                activity.add_blind(clock.wall_time_at(entry.host.start)..clock.wall_time());
            }
            Outcome::Measured(ref time) => self.add_device_time(entry, time),
        }
        let is_far_behind = matches!(
            entry.outcome,
            Outcome::Unrecorded(Some(Untimed::Overflow)) | Outcome::Unanswered(Untimed::Timeout)
        );
        if is_far_behind && let Some(step) = &entry.step {
            step.mark_unfinished();
        }
    }

    fn stop(&self, deadline: Deadline) {
        self.0.activity.stop(deadline);
    }
}

impl VerdictConsumer {
    fn on_host(&self, FinishedEntry { position, host, .. }: &FinishedEntry) -> Entry {
        let at = |moment| self.0.clock.wall_time_at(moment);
        // The step is at depth 0, and the odd depths are for futures between their polls.
        let depth = position.depth.saturating_add(1).saturating_mul(2);
        Entry {
            step: position.step.filter(|_| position.is_in_loop),
            sampled_one_in: position.sampled_one_in.and_then(NonZeroU32::new),
            ..Entry::on_host(position.name, position.lane(), depth, at(host.start)..at(host.end))
        }
    }

    fn add_host_time(&self, entry: &FinishedEntry) {
        if self.0.activity.had_steps_at(entry.host.start) {
            self.0.activity.add_entry(self.on_host(entry));
        }
    }

    fn add_device_time(&self, entry: &FinishedEntry, time: &DeviceTime) {
        let Statistics { clock, activity, .. } = &*self.0;
        let placed = time.measurement.ran.map(|(start, end)| (start.instant, end.instant));
        let (start, end) = placed.unwrap_or_else(|| (entry.host.start, Instant::now()));
        let ran = clock.wall_time_at(start)..clock.wall_time_at(end);
        if let Some(step) = &entry.step {
            step.add_finish(ran.end, Lane::Stream(time.lane));
        }
        if placed.is_none() {
            return activity.add_blind(ran);
        }
        let (stream, ordinal, throttle) = (time.lane, time.device.card(), time.throttle);
        let device = Some(OnDevice { stream, ordinal, ran, throttle });
        activity.add_entry(Entry { device, ..self.on_host(entry) });
    }
}
