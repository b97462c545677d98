//! What the application's threads tell the aggregator, and the limits on it.
//!
//! No message is ever dropped. An entry asks for room before it begins, and an exported span before
//! it waits. Every message belongs to something that was given room, so the queue is bounded all
//! the same.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::analysis::NameId;
use crate::base::{Queue, UniqueId, Untimed, Weigh};
use crate::device::{DeviceStream, Fault, Mark, StreamLabel};
use crate::export::spans::PendingExport;
use crate::records::{EntryDetails, FinishedSpan, Position};
use crate::stats::StepWork;
use crate::usage::{Account, Batching, Estimates, LabelScope, Missing, OwnTime, Settled};

/// How much the spans that wait may [weigh](Weigh::weight) together. It is a little less than our
/// export queue takes at once, since they may all be ready in the same moment.
pub const MAX_HELD_MIB: usize = 24;
/// How many more spans may wait than entries, since a request waits with no entry of its own.
const EXTRA_HELD: usize = 65_536;

pub enum Message {
    Entered {
        entry: UniqueId,
        stream: Arc<DeviceStream>,
        start: Mark,
        position: Position,
        labels: Option<Arc<LabelScope>>,
        account: Arc<Account>,
        is_counted: bool,
    },
    Exited {
        entry: UniqueId,
        end: Mark,
        exit: Exit,
    },
    /// The entry will have no end: that could not be recorded, or the span moved to another stream.
    Cancelled {
        entry: UniqueId,
    },
    /// A mark could not be recorded, since earlier work has failed and ended the stream's context.
    Failed {
        stream: Arc<StreamLabel>,
        fault: Fault,
    },
    Closed(Box<ClosedSpan>),
    /// These sums were completed on a span's own thread, by a span that did not have to wait.
    Settled(Vec<Settled>),
}

impl Weigh for Message {}

/// What an entry's thread knows at its exit. `FinishedEntry` explains the last three.
pub struct Exit {
    /// Its span's account.
    pub account: Arc<Account>,
    /// The span may have been renamed since it was entered.
    pub name: NameId,
    pub step: Option<Arc<StepWork>>,
    pub labels: Option<Arc<LabelScope>>,
    pub details: Option<Arc<EntryDetails>>,
}

/// All that a span's own thread knows when the span closes.
pub struct ClosedSpan {
    pub id: UniqueId,
    /// It still lacks the times of the device.
    pub record: FinishedSpan,
    /// How many of its entries have been sent as `Exited`.
    pub entries: u64,
    pub batching: Batching,
    pub account: Option<Arc<Account>>,
    /// Only some spans were being timed when it began.
    pub is_sampled: bool,
    /// Each of its entries was inside one of its parent's on the same stream. If it is untimed, the
    /// parent's time therefore still has its work.
    pub is_covered: bool,
    /// It is boxed, since many spans wait without one.
    pub export: Option<Box<PendingExport>>,
}

impl ClosedSpan {
    /// Whether the aggregator has, or will have, results for it or from it.
    pub fn has_to_wait(&self) -> bool {
        self.entries > 0 || self.batching.shares > 0 || self.awaits_own_cost()
    }

    pub fn awaits_own_cost(&self) -> bool {
        self.account.as_ref().is_some_and(|account| account.is_request())
    }

    /// Call this once its record has its GPU time. Returns the sums that were waiting only for that.
    pub fn close_account(&self, estimates: &Estimates, inbox: &Inbox) -> Vec<Settled> {
        let Some(account) = &self.account else { return Vec::new() };
        let FinishedSpan { row, is_on_a_stream, is_unfinished, gpu, .. } = &self.record;
        let untimed = self.record.gpu_outcome().and_then(Result::err);
        // The parent's time is of no use to a span that pays for itself.
        let is_covered = self.is_covered && !account.is_a_payer();
        let lost = untimed.filter(|&why| !is_covered || why == Untimed::OtherDevice);
        let is_skipped = self.is_sampled && lost == Some(Untimed::Skipped);
        let missing = lost.filter(|_| !is_skipped).map(|why| match why {
            Untimed::Timeout if inbox.messages.is_closed() => Missing::AtShutdown,
            _ => Missing::Untimed,
        });
        let own = OwnTime {
            name: row.id,
            is_on_a_stream: *is_on_a_stream,
            is_sampled: self.is_sampled && untimed.is_none(),
            is_skipped,
            missing: missing.filter(|_| !is_unfinished),
            is_unfinished: *is_unfinished,
            ran: gpu.wall_times(),
        };
        account.close(own, estimates)
    }
}

pub struct Inbox {
    pub messages: Queue<Message>,
    /// The entries that are open or waiting for the device.
    pub entries: Allowance,
    held_spans: Allowance,
    held_weight: Allowance,
}

impl Inbox {
    pub fn new(max_pending: usize) -> Self {
        Self {
            messages: Queue::without_limits(usize::MAX),
            entries: Allowance::of(max_pending),
            held_spans: Allowance::of(max_pending.saturating_add(EXTRA_HELD)),
            held_weight: Allowance::of(MAX_HELD_MIB << 20),
        }
    }

    /// After shutdown, it gives the message back.
    pub fn send(&self, message: Message) -> Option<Message> {
        self.messages.try_push(message).err().map(|(_, refused)| refused)
    }

    /// Returns whether there is room for this span to wait.
    pub fn admit(&self, span: &PendingExport) -> bool {
        if !self.held_spans.take(1) {
            return false;
        }
        let has_room = self.held_weight.take(span.weight);
        if !has_room {
            self.held_spans.give_back(1);
        }
        has_room
    }

    pub fn release(&self, span: &PendingExport) {
        self.held_spans.give_back(1);
        self.held_weight.give_back(span.weight);
    }
}

/// At the limit it is the newcomer that is refused, since the others are nearer to completion.
pub struct Allowance {
    pub limit: usize,
    used: AtomicUsize,
}

impl Allowance {
    fn of(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0) }
    }

    pub fn take(&self, amount: usize) -> bool {
        let add = |used: usize| used.checked_add(amount).filter(|&sum| sum <= self.limit);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
    }

    pub fn give_back(&self, amount: usize) {
        self.used.fetch_sub(amount, Ordering::Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }
}
