//! The owner of all that waits for the device.
//!
//! The layer leaves messages in its `inbox`. In each round it passes the marks of the pending
//! `entries` to their pollers, and adds the answers to the waiting `spans`. What is finished goes to
//! the `outputs`.
//!
//! A round never calls the driver, the application's code or any I/O, so timeouts, a flush and
//! shutdown work whatever else hangs. That also makes it safe for a flush to run a round on its own
//! thread. Only `add_closed`, on a span's own thread, may call the application's span processor.

mod entries;
mod gauges;
mod inbox;
mod join;
mod outputs;
mod polls;
mod round;
mod spans;
mod stalls;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;

pub use gauges::register_gauges;
pub use inbox::{ClosedSpan, Exit, Message};
pub use join::{ExportedId, SpanJoin, exported_id};
pub use outputs::Outputs;
pub use polls::EndedEntry;
pub use stalls::{SpanProgress, Status, StreamStatus};

use crate::base::{Deadline, Error, UniqueId, Untimed, lock};
use crate::device::{Timeout, hurry_pollers, hurry_reads};
use crate::records::GpuTime;
use crate::usage::RequestCost;
use inbox::{Inbox, MAX_HELD_MIB};
use polls::Polls;
use round::Rounds;

/// Waking the thread for each message would cost more than the span, so it comes by this often.
const ROUND_EVERY: Duration = Duration::from_millis(20);
/// What shutdown keeps back from the wait for the device, to export what it gives up.
const GIVE_UP_RESERVE: Duration = Duration::from_secs(2);
/// This is for the work that was launched during that wait, which should not double it.
const LAST_ENTRIES_WITHIN: Duration = Duration::from_millis(250);

pub struct Aggregator {
    pub inbox: Arc<Inbox>,
    pub polls: Arc<Polls>,
    pub outputs: Arc<Outputs>,
    rounds: Mutex<Rounds>,
}

impl Aggregator {
    pub fn new(
        outputs: Outputs,
        max_pending: usize,
        timeout: Timeout,
        stall_after: Duration,
    ) -> Self {
        let (inbox, outputs) = (Arc::new(Inbox::new(max_pending)), Arc::new(outputs));
        let polls = Arc::new(Polls::new(inbox.clone()));
        let rounds =
            Rounds::new(inbox.clone(), polls.clone(), outputs.clone(), timeout, stall_after);
        Self { inbox, polls, outputs, rounds: Mutex::new(rounds) }
    }

    pub fn start(self: &Arc<Self>) -> Result<(), Error> {
        let own = self.clone();
        self.inbox.messages.start("tgpu-aggregator", move || {
            let mut rounds = lock(&own.rounds);
            // This comes before the round, so that a message is either taken by it or wakes us.
            let was_idle = rounds.is_idle();
            own.inbox.messages.wake_at_count(if was_idle { 1 } else { usize::MAX });
            let has_more = rounds.run(Instant::now());
            if was_idle && rounds.is_idle() {
                return rounds.prepare_to_sleep();
            }
            own.inbox.messages.wake_at_count(usize::MAX);
            Some(if has_more { Duration::ZERO } else { ROUND_EVERY })
        })
    }

    /// Takes a span that has closed, on its own thread. One with nothing to wait for is finished
    /// there and then, so a span that is on no stream and no request never reaches the aggregator's thread.
    pub fn add_closed(&self, mut span: Box<ClosedSpan>) {
        self.outputs.publish_closed(&span.record);
        if span.has_to_wait() {
            self.export_early_if_full(&mut span);
            let Some(Message::Closed(refused)) = self.inbox.send(Message::Closed(span)) else {
                return;
            };
            span = refused;
            span.record.gpu.or_untimed(Some(Untimed::Timeout));
            span.export.iter().for_each(|export| self.inbox.release(export));
        }
        let settled = span.close_account(&self.outputs.estimates, &self.inbox);
        if !settled.is_empty() {
            self.inbox.send(Message::Settled(settled));
        }
        let ClosedSpan { mut record, export, .. } = *span;
        if let Some(export) = export {
            let (outgoing, to) = export.finish(&record.gpu, None);
            self.outputs.delivery.send_on_this_thread(outgoing, &to);
        }
        self.outputs.publish_timed(&mut record);
        self.outputs.publish_complete(&record);
    }

    fn export_early_if_full(&self, span: &mut ClosedSpan) {
        let Some(export) = span.export.take_if(|export| !self.inbox.admit(export)) else { return };
        let message = format_args!(
            "spans are exported without their GPU time, which the summary still has: those that \
             wait for the device already hold {MAX_HELD_MIB} MiB of long fields and events, or \
             are too many; shorten them, or sample"
        );
        self.outputs.notices.once("untimed", "held", message);
        span.record.was_exported_early = true;
        let reason = span.record.gpu.seconds().err().unwrap_or(Untimed::Overflow);
        let (outgoing, to) = export.finish(&GpuTime::untimed(Some(reason)), None);
        self.outputs.delivery.send_on_this_thread(outgoing, &to);
    }

    /// Waits until every entry that has exited so far is settled. Returns whether that was in time.
    pub fn settle(&self, deadline: Deadline) -> bool {
        let began = Instant::now();
        let is_settled = deadline.poll(|| {
            let mut rounds = lock(&self.rounds);
            rounds.hurry_overdue_requests(began);
            while rounds.run(Instant::now()) && !deadline.remaining().is_zero() {}
            hurry_pollers();
            hurry_reads();
            !rounds.awaits_any_exited_by(began)
        });
        if is_settled {
            lock(&self.rounds).spans.finish_unestimated_since(began);
        }
        // These rounds may have taken messages that its own thread has to follow up.
        self.inbox.messages.wake();
        is_settled
    }

    /// Whether no GPU span is known to be unfinished. One that is merely open may be around a whole run.
    pub fn is_gpu_quiet(&self) -> bool {
        lock(&self.rounds).is_gpu_quiet()
    }

    /// The streams as they were when last looked at.
    pub fn streams(&self) -> Vec<StreamStatus> {
        lock(&self.rounds).stalls.streams()
    }

    /// The streams as they are now, as far as their pollers have said by the deadline.
    pub fn fresh_streams(&self, deadline: Deadline) -> Vec<StreamStatus> {
        // An earlier query may still be open, and be about other entries.
        for _ in 0..2 {
            let mut rounds = lock(&self.rounds);
            rounds.run(Instant::now());
            rounds.look_at_streams();
            drop(rounds);
            hurry_pollers();
            deadline.poll(|| {
                let mut rounds = lock(&self.rounds);
                rounds.run(Instant::now());
                !rounds.stalls.has_open_queries()
            });
        }
        self.inbox.messages.wake();
        let mut rounds = lock(&self.rounds);
        rounds.look_at_streams();
        rounds.stalls.streams()
    }

    /// Settles every entry, with or without its result, early enough for it to be exported.
    pub fn give_up_by(&self, deadline: Deadline) {
        self.settle(deadline.leaving(GIVE_UP_RESERVE));
        lock(&self.rounds).give_up_all();
    }

    /// Like [`Self::give_up_by`], and then lets go of every stream and stops for good.
    ///
    /// `open_spans` describes those that will now never close here. Returns what the
    /// requests among them have cost.
    pub fn close(
        &self,
        deadline: Deadline,
        open_spans: impl FnOnce() -> Vec<ClosedSpan>,
    ) -> HashMap<UniqueId, RequestCost> {
        if self.inbox.messages.is_closed() {
            return HashMap::default();
        }
        self.settle(deadline.leaving(GIVE_UP_RESERVE));
        self.polls.send_all();
        self.inbox.messages.close();
        let open = open_spans();
        // The program's threads may have ended more entries meanwhile.
        self.settle(deadline.leaving(GIVE_UP_RESERVE).within(LAST_ENTRIES_WITHIN));
        let costs = lock(&self.rounds).close(open);
        self.inbox.messages.stop(deadline);
        costs
    }
}
