//! Records the two marks of an entry on its stream, and tells the aggregator of them.
//!
//! For each mark the driver is asked for the current context, so as never to change it, and whether
//! the stream is capturing, so as never to break a graph. Neither answer can be kept, since the
//! application may change both inside the span. Those calls are in `device/src/cuda_stream.rs`.
//!
//! The inbox is closed once telemetry has shut down. An entry is then a `Timeout`, like those that
//! shutdown gave up.

use std::sync::Arc;

use crate::aggregator::{Aggregator, EndedEntry, Exit, Message};
use crate::base::{UniqueId, Untimed};
use crate::device::{DeviceStream, Fault, Mark, WindowId};
use crate::layer::fields::RunsOn;
use crate::layer::timed_span::TimedSpan;
use crate::records::{FinishedEntry, Position};
use crate::usage::Account;

/// An entry whose start is recorded. Dropping it cancels it, as when its thread ends inside it.
pub struct OpenEntry {
    id: UniqueId,
    stream: Arc<DeviceStream>,
    window: Option<WindowId>,
    account: Arc<Account>,
    aggregator: Arc<Aggregator>,
    has_ended: bool,
}

impl OpenEntry {
    pub fn begin(timed: &TimedSpan, runs_on: &RunsOn, position: Position) -> Result<Self, Untimed> {
        // An entry that fails needs the account too, to say that a request's cost lacks it.
        let (shared, account) = (&timed.core.shared, timed.account());
        let (group, is_counted, labels) = {
            let mut state = timed.state();
            (state.sample_group, state.is_counted, state.live_labels(shared))
        };
        let aggregator = shared.aggregator.clone();
        let Aggregator { inbox, polls, outputs, .. } = &*aggregator;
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
        if let Some(id) = polls.resume(&stream, &position, &account) {
            timed.state().entries.resume();
            return Ok(Self { id, stream, window: None, account, aggregator, has_ended: false });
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
        let message = Message::Entered {
            entry: id,
            stream: stream.clone(),
            start,
            position,
            labels,
            account: account.clone(),
            is_counted,
        };
        if let Some(Message::Entered { start, .. }) = inbox.send(message) {
            stream.discard(start);
            return Err(Untimed::Timeout);
        }
        Ok(Self { id, stream, window, account, aggregator, has_ended: false })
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

    /// On success, the aggregator will add this entry to its span.
    pub fn send(mut self, end: Mark, record: FinishedEntry) -> Result<(), Untimed> {
        self.has_ended = true;
        let FinishedEntry { position, step, labels, details, .. } = record;
        let exit =
            Exit { account: self.account.clone(), name: position.name, step, labels, details };
        let ended = EndedEntry { entry: self.id, stream: self.stream.clone(), position, end, exit };
        if self.aggregator.polls.add_exit(ended) { Ok(()) } else { Err(Untimed::Timeout) }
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
    let report =
        || _ = aggregator.inbox.send(Message::Failed { stream: stream.label.clone(), fault });
    aggregator.outputs.explain_fault(fault, stream, report)
}
