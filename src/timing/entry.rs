//! The two marks that an enter and its exit record on a stream, on the application's thread.

use std::sync::Arc;
use std::time::Instant;

use super::dial::Turn;
use super::fields::Place;
use super::inbox::{Freed, Inbox};
use super::message::{Exit, Message};
use super::position::Position;
use super::recorder::Recorder;
use crate::base::{UniqueId, Untimed};
use crate::device::{DeviceStream, Fault};

/// An entry whose start is recorded. Dropping it cancels it, as when its thread ends inside it.
pub struct OpenEntry {
    id: UniqueId,
    span: UniqueId,
    window: Option<crate::device::WindowId>,
    /// This is taken when the entry has ended.
    inbox: Option<Arc<Inbox>>,
}

impl OpenEntry {
    #[inline]
    pub fn begin(
        span: UniqueId,
        place: &Place,
        turn: Option<Turn>,
        position: Position,
        inbox: &Arc<Inbox>,
        recorder: &Recorder,
    ) -> Result<Self, Untimed> {
        let Some(stream) = place.stream() else {
            let detail = "gpu.stream must be the id() of a Stream that is still alive";
            return Err(recorder.explain(Untimed::UnknownStream, detail));
        };
        if !recorder.dial.times(position.step, turn) {
            return Err(Untimed::Skipped);
        }
        if inbox.is_closed() {
            return Err(Untimed::Timeout);
        }
        let limit = inbox.max_pending;
        if !stream.has_room_within(limit) || !inbox.admit_entry() {
            let detail = format_args!(
                "{limit} are already waiting for the device; if it is only far behind, raise \
                 Builder::max_pending"
            );
            return Err(recorder.explain(Untimed::Overflow, detail));
        }
        let start = match stream.mark_start() {
            Ok(start) => start,
            Err(fault) => {
                inbox.free(Freed { entries: 1, ..Freed::default() });
                return Err(explain(fault, stream, inbox, recorder));
            }
        };
        let Some(messages) = inbox.for_messages() else {
            stream.discard(start);
            return Err(Untimed::Timeout);
        };
        let (id, window) = (UniqueId::next(), start.window());
        messages.send_with(|| Message::Entered {
            entry: id,
            stream: stream.clone(),
            start,
            position,
        });
        Ok(Self { id, span, window, inbox: Some(inbox.clone()) })
    }

    /// On success, it returns the time, and the aggregator will add this entry to its span. Drop it
    /// next, whatever the outcome.
    #[inline(always)]
    pub fn end(
        &mut self,
        stream: &DeviceStream,
        exit: impl FnOnce(UniqueId) -> Exit,
        recorder: &Recorder,
    ) -> Result<Instant, Untimed> {
        let inbox =
            self.inbox.as_ref().filter(|inbox| !inbox.is_closed()).ok_or(Untimed::Timeout)?;
        let end = match stream.mark_end(self.window) {
            Ok(end) => end,
            Err(fault) => return Err(explain(fault, stream, inbox, recorder)),
        };
        let Some(messages) = inbox.for_messages() else {
            stream.discard(end);
            return Err(Untimed::Timeout);
        };
        let now = end.recorded();
        messages.send_with(|| Message::Exited { entry: self.id, end, exit: exit(self.span) });
        self.inbox = None;
        Ok(now)
    }
}

/// Only the aggregator knows which spans a sticky error may have come from, so it warns of those.
#[cold]
fn explain(fault: Fault, stream: &DeviceStream, inbox: &Inbox, recorder: &Recorder) -> Untimed {
    if !fault.is_sticky() {
        return recorder.explain_fault(fault, stream);
    }
    if recorder.is_first_failure() {
        inbox.send(Message::Failed { stream: stream.label.clone(), fault });
    }
    fault.reason()
}

impl Drop for OpenEntry {
    fn drop(&mut self) {
        if let Some(inbox) = self.inbox.as_ref().filter(|inbox| !inbox.origin.is_inherited()) {
            inbox.send(Message::Cancelled { entry: self.id });
        }
    }
}
