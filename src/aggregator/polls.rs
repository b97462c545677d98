//! Lets the polls of a future that spins on a busy stream share one pair of marks.
//!
//! Such a future can be polled 100,000 times behind one kernel, and its entries would leave no room
//! for anyone else's. So once it has very many waiting, the exit of a poll is held back here. If the
//! next mark on that lane is its own next poll, that takes the entry up again and the held end is
//! discarded. Any other mark sends the exit on first, and so does each round of the aggregator.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::inbox::{Exit, Inbox, Message};
use crate::base::{UniqueId, lock};
use crate::device::{DeviceStream, LaneKey, Mark};
use crate::records::Position;
use crate::usage::Account;

/// A merged entry also has the work that was launched between its polls in no entry of its own, so merging is only
/// for a span with more entries waiting than a real stream's queue holds.
const MERGED_FROM: usize = 1024;

/// An entry that has both its marks.
pub struct EndedEntry {
    pub entry: UniqueId,
    pub stream: Arc<DeviceStream>,
    pub position: Position,
    pub end: Mark,
    pub exit: Exit,
}

pub struct Polls {
    /// Those of one lane are nested in each other, the innermost first.
    held: Mutex<Vec<EndedEntry>>,
    holds_any: AtomicBool,
    inbox: Arc<Inbox>,
}

impl EndedEntry {
    fn lane(&self) -> LaneKey {
        self.stream.lane(self.position.thread)
    }
}

impl Polls {
    pub fn new(inbox: Arc<Inbox>) -> Self {
        Self { held: Mutex::default(), holds_any: AtomicBool::new(false), inbox }
    }

    /// Tells the aggregator of an exit, now or soon. Returns false if that has shut down.
    pub fn add_exit(&self, ended: EndedEntry) -> bool {
        let waiting = ended.exit.account.unanswered.fetch_add(1, Ordering::Relaxed);
        let (lane, thread) = (ended.lane(), ended.position.thread);
        if waiting < MERGED_FROM || !ended.stream.is_cuda() {
            self.send_held(|other| other.lane() == lane);
            return self.send(ended);
        }
        let is_inside = |own: &EndedEntry| own.position.thread == thread && own.entry > ended.entry;
        self.send_held(|other| other.lane() == lane && !is_inside(other));
        let mut held = lock(&self.held);
        held.push(ended);
        self.holds_any.store(true, Ordering::Relaxed);
        true
    }

    /// Call this before recording a start. Returns the entry that is to go on instead, if there is one.
    pub fn resume(
        &self,
        stream: &DeviceStream,
        position: &Position,
        account: &Account,
    ) -> Option<UniqueId> {
        if !self.holds_any.load(Ordering::Relaxed) {
            return None;
        }
        let (lane, mut held) = (stream.lane(position.thread), lock(&self.held));
        let outermost = held.iter().rposition(|ended| ended.lane() == lane)?;
        let EndedEntry { position: before, exit, .. } = &held[outermost];
        let is_same = exit.account.span == account.span
            && (before.thread, before.step) == (position.thread, position.step);
        let own = is_same.then(|| held.remove(outermost));
        drop(held);
        // On a stream that has caught up, the time between two polls would count as held.
        match own {
            Some(own) if stream.is_behind(&own.end) => {
                account.unanswered.fetch_sub(1, Ordering::Relaxed);
                stream.discard(own.end);
                Some(own.entry)
            }
            own => {
                self.send_held(|other| other.lane() == lane);
                own.into_iter().for_each(|own| _ = self.send(own));
                None
            }
        }
    }

    pub fn send_all(&self) {
        self.send_held(|_| true);
    }

    fn send_held(&self, is_due: impl Fn(&EndedEntry) -> bool) {
        if self.holds_any.load(Ordering::Relaxed) {
            // The lock is kept, so that no later mark's message can overtake these.
            let mut held = lock(&self.held);
            held.extract_if(.., |ended| is_due(ended)).for_each(|ended| _ = self.send(ended));
            self.holds_any.store(!held.is_empty(), Ordering::Relaxed);
        }
    }

    fn send(&self, EndedEntry { entry, stream, end, exit, .. }: EndedEntry) -> bool {
        let refused = self.inbox.send(Message::Exited { entry, end, exit });
        let Some(Message::Exited { end, .. }) = refused else { return true };
        stream.discard(end);
        false
    }
}
