//! Records the two marks of an entry on its stream, and tells the aggregator of them.
//!
//! For each mark the driver is asked for the current context, so as never to change it, and whether
//! the stream is capturing, so as never to break a graph. Neither answer can be kept, since the
//! application may change both inside the span. Those calls are in `device/src/cuda_stream.rs`.
//!
//! The inbox is closed once telemetry has shut down. An entry is then a `Timeout`, like those that
//! shutdown gave up.

use std::sync::Arc;

use super::core::Shared;
use super::fields::RunsOn;
use super::sampler::SampleGroup;
use crate::aggregator::{Aggregator, Exit, Message};
use crate::base::{UniqueId, Untimed};
use crate::device::{DeviceStream, Fault, Mark, WindowId};
use crate::records::{FinishedEntry, Position};

/// An entry whose start is recorded. Dropping it cancels it, as when its thread ends inside it.
pub struct OpenEntry {
    id: UniqueId,
    stream: Arc<DeviceStream>,
    window: Option<WindowId>,
    aggregator: Arc<Aggregator>,
    has_ended: bool,
}

impl OpenEntry {
    pub fn begin(
        shared: &Shared,
        runs_on: &RunsOn,
        position: Position,
        group: Option<SampleGroup>,
    ) -> Result<Self, Untimed> {
        let aggregator = shared.aggregator.clone();
        let Aggregator { inbox, outputs, .. } = &*aggregator;
        let Some(stream) = runs_on.stream().cloned() else {
            let detail = "gpu.stream must be the id() of a Stream that is still alive, \
                          and of the same copy of tracing-gpu-device as ours";
            return Err(outputs.explain(Untimed::UnknownStream, detail));
        };
        if !shared.sampler.times(position.step, group) {
            return Err(Untimed::Skipped);
        }
        if inbox.messages.is_closed() {
            return Err(Untimed::Timeout);
        }
        let limit = inbox.entries.limit;
        if !stream.has_room_within(limit) || !inbox.entries.take(1) {
            let detail = format_args!(
                "{limit} are already waiting for the device; if it is only far behind, raise \
                 Builder::max_pending"
            );
            return Err(outputs.explain(Untimed::Overflow, detail));
        }
        let start = stream.mark_start().map_err(|fault| {
            inbox.entries.give_back(1);
            explain(fault, &stream, &aggregator)
        })?;
        shared.sampler.warn_of_one_queue(&outputs.notices);
        let (id, window) = (UniqueId::next(), start.window());
        let message = Message::Entered { entry: id, stream: stream.clone(), start, position };
        if let Some(Message::Entered { start, .. }) = inbox.send(message) {
            stream.discard(start);
            return Err(Untimed::Timeout);
        }
        Ok(Self { id, stream, window, aggregator, has_ended: false })
    }

    /// Records the end mark. Give that to [`Self::send`].
    pub fn end(&self) -> Result<Mark, Untimed> {
        if self.aggregator.inbox.messages.is_closed() {
            return Err(Untimed::Timeout);
        }
        self.stream
            .mark_end(self.window)
            .map_err(|fault| explain(fault, &self.stream, &self.aggregator))
    }

    /// On success, the aggregator will add this entry to its `span`.
    pub fn send(mut self, end: Mark, span: UniqueId, record: FinishedEntry) -> Result<(), Untimed> {
        self.has_ended = true;
        let FinishedEntry { position, step, labels, details, .. } = record;
        let exit = Exit { span, name: position.name, step, labels, details };
        let message = Message::Exited { entry: self.id, end, exit };
        if let Some(Message::Exited { end, .. }) = self.aggregator.inbox.send(message) {
            self.stream.discard(end);
            return Err(Untimed::Timeout);
        }
        Ok(())
    }
}

impl Drop for OpenEntry {
    fn drop(&mut self) {
        if !self.has_ended {
            self.aggregator.inbox.send(Message::Cancelled { entry: self.id });
        }
    }
}

/// Only the aggregator knows which spans a sticky error may have come from, so it warns of those.
fn explain(fault: Fault, stream: &DeviceStream, aggregator: &Aggregator) -> Untimed {
    if !fault.is_sticky() {
        return aggregator.outputs.explain_fault(fault, stream);
    }
    if aggregator.outputs.is_first_failure() {
        aggregator.inbox.send(Message::Failed { stream: stream.label.clone(), fault });
    }
    fault.reason()
}
