//! The entries that wait for the device.
//!
//! An entry's events go to the resolver, and its timer stays here. So if the resolver hangs in
//! the driver, shutdown can still give the entries up and export their spans.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use super::timer::Timer;
use super::waiting::WaitingRequests;
use crate::base::{Alarm, Deadline, Inboxes, Untimed, finish_by, lock};
use crate::sys::{EventPair, StartedPair};

/// What shutdown keeps back from the wait for the device, to export what it gives up.
const GIVE_UP_RESERVE: Duration = Duration::from_secs(2);

/// A place among the pending entries, held for as long as the entry's events are.
pub struct Permit(Arc<AtomicUsize>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

pub struct OpenEntry {
    pub pair: StartedPair,
    pub permit: Permit,
}

/// Entries of one lane finish in order: a stream, and the thread if it is a per-thread stream.
pub type LaneKey = (i64, Option<ThreadId>);

pub struct EndedEntry {
    /// Given when it is collected.
    pub number: u64,
    pub lane: LaneKey,
    pub pair: EventPair,
    /// Only for a timeline.
    pub thread: Option<Thread>,
    _permit: Permit,
}

/// What the resolver takes at the start of a round.
pub struct Round {
    pub arrivals: Vec<EndedEntry>,
    /// Entries below this number have been given up.
    pub given_up_before: u64,
    pub is_awaited: bool,
    waits_begun: u64,
}

pub struct Ledger {
    pub requests: WaitingRequests,
    inboxes: Inboxes<(EndedEntry, Arc<Timer>)>,
    state: Mutex<State>,
    settling: Mutex<()>,
    round_ended: Condvar,
    pub resolver: Arc<Alarm>,
    pending: Arc<AtomicUsize>,
    pub limit: usize,
}

#[derive(Default)]
struct State {
    next_number: u64,
    timers: BTreeMap<u64, (Arc<Timer>, Instant)>,
    arrivals: Vec<EndedEntry>,
    given_up_before: u64,
    waiters: usize,
    waits_begun: u64,
    /// The next two are as of the end of the last round.
    waits_seen: u64,
    settled_before: u64,
}

impl Ledger {
    pub fn new(limit: usize, resolver: Arc<Alarm>) -> Self {
        Self {
            requests: WaitingRequests::new(limit),
            inboxes: Inboxes::default(),
            state: Mutex::default(),
            settling: Mutex::default(),
            round_ended: Condvar::new(),
            resolver,
            pending: Arc::default(),
            limit,
        }
    }

    pub fn pending(&self) -> usize {
        self.pending.load(Ordering::Relaxed)
    }

    /// At the limit it is the new entry that goes untimed: the old ones are nearest completion.
    pub fn admit(&self) -> Option<Permit> {
        let one_more = |pending| (pending < self.limit).then_some(pending + 1);
        self.pending.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).ok()?;
        Some(Permit(self.pending.clone()))
    }

    pub fn submit(&self, timer: &Arc<Timer>, pair: EventPair, permit: Permit) {
        let stream = pair.stream();
        let lane = (stream.id(), stream.is_per_thread().then(|| thread::current().id()));
        let thread = timer.books.recorder.slices.is_some().then(thread::current);
        let entry = EndedEntry { number: 0, lane, pair, thread, _permit: permit };
        if !self.inboxes.push((entry, timer.clone())) {
            return timer.settle_entry(Err(Untimed::Timeout));
        }
        self.wake_if_idle();
    }

    /// Returns false if the request has to go without its share.
    pub fn admit_request(&self, request: &Arc<Timer>) -> bool {
        let is_admitted = self.requests.admit(request, &request.books.recorder.notices);
        self.wake_if_idle();
        is_admitted
    }

    /// Waking a thread costs more than the rest of an exit, so a busy resolver polls instead.
    fn wake_if_idle(&self) {
        if self.inboxes.must_wake() {
            self.resolver.ring();
        }
    }

    /// The state, with every entry that has ended so far.
    fn collect(&self) -> MutexGuard<'_, State> {
        let (mut state, mut entries) = (lock(&self.state), Vec::new());
        self.inboxes.collect_into(&mut entries);
        // Threads may share a stream, whose lane must be in its order.
        entries.sort_by_key(|(entry, _)| entry.pair.ended_at());
        for (entry, timer) in entries {
            let number = state.next_number;
            state.next_number += 1;
            state.timers.insert(number, (timer, entry.pair.ended_at()));
            state.arrivals.push(EndedEntry { number, ..entry });
        }
        state
    }

    pub fn begin_round(&self) -> Round {
        self.inboxes.set_dozing(false);
        let mut state = self.collect();
        Round {
            arrivals: std::mem::take(&mut state.arrivals),
            given_up_before: state.given_up_before,
            is_awaited: state.waiters > 0,
            waits_begun: state.waits_begun,
        }
    }

    /// `None` if the entry has been given up.
    pub fn take_timer(&self, number: u64) -> Option<Arc<Timer>> {
        lock(&self.state).timers.remove(&number).map(|(timer, _)| timer)
    }

    pub fn end_round(&self, round: &Round) {
        let mut state = lock(&self.state);
        state.waits_seen = round.waits_begun;
        state.settled_before = state.timers.keys().next().copied().unwrap_or(state.next_number);
        if state.waiters > 0 {
            self.round_ended.notify_all();
        }
    }

    /// Returns false if an entry has arrived; otherwise the next one wakes the resolver.
    pub fn try_idle(&self) -> bool {
        self.inboxes.set_dozing(true);
        self.collect().arrivals.is_empty()
    }

    /// Gives up the entries that ended at least `age` ago, and says whether there were any.
    pub fn give_up(&self, age: Duration) -> bool {
        let _settling = self.settling();
        drop(self.collect());
        let now = Instant::now();
        let next = || {
            let mut state = lock(&self.state);
            let oldest = state.timers.first_entry();
            let overdue = oldest.filter(|e| now.checked_duration_since(e.get().1) >= Some(age))?;
            let (number, (timer, _)) = overdue.remove_entry();
            state.given_up_before = number + 1;
            Some(timer)
        };
        std::iter::from_fn(next).map(|t| t.settle_entry(Err(Untimed::Timeout))).count() > 0
    }

    /// Held while timers are taken and settled, which never involves the driver.
    pub fn settling(&self) -> MutexGuard<'_, ()> {
        lock(&self.settling)
    }

    /// When it returns, every span that was waiting has gone to the processor.
    pub fn give_up_all(&self) {
        self.give_up(Duration::ZERO);
        self.requests.release(Duration::ZERO);
    }

    /// Waits for the entries that have ended so far, and for one whole round of the resolver.
    pub fn wait_until_settled(&self, deadline: Deadline) -> bool {
        let mut state = self.collect();
        state.waiters += 1;
        state.waits_begun += 1;
        let (wait, entries) = (state.waits_begun, state.next_number);
        self.resolver.ring();
        let (mut state, settled) = deadline.wait(&self.round_ended, state, |state| {
            state.waits_seen >= wait && state.settled_before >= entries || self.is_closed()
        });
        state.waiters -= 1;
        settled && state.timers.range(..entries).next().is_none()
    }

    /// Waits for results, but stops early enough for the rest to be given up and exported.
    pub fn wait_before_shutdown(&self, deadline: Deadline) {
        self.wait_until_settled(deadline.leaving(GIVE_UP_RESERVE));
    }

    /// Gives up every entry on another thread, since the application's exporter may block.
    pub fn give_up_all_by(self: &Arc<Self>, deadline: Deadline) {
        if !self.collect().timers.is_empty() || self.requests.count() > 0 {
            let ledger = self.clone();
            finish_by(deadline.leaving(GIVE_UP_RESERVE), move || ledger.give_up_all());
        }
    }

    /// Admits no more entries, and stops the resolver.
    pub fn close(&self) {
        let _state = lock(&self.state);
        self.requests.close();
        self.inboxes.close();
        self.round_ended.notify_all();
        self.resolver.ring();
    }

    pub fn is_closed(&self) -> bool {
        self.inboxes.is_closed()
    }
}
