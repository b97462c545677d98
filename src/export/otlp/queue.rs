//! A bounded queue in which every item ends up acknowledged or counted as lost.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::timeout;

use crate::base::{Deadline, Notices, lock};
use crate::export::signal::Signal;

#[derive(Clone, Copy)]
pub struct Limits {
    pub capacity: usize,
    pub batch: usize,
    /// How long an incomplete batch waits for more.
    pub delay: Duration,
}

#[derive(Clone, Copy)]
pub enum Loss {
    QueueFull,
    Rejected,
    Unreachable,
    Shutdown,
}

impl Loss {
    pub const ALL: [Self; 4] = [Self::QueueFull, Self::Rejected, Self::Unreachable, Self::Shutdown];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::QueueFull => "queue_full",
            Self::Rejected => "rejected",
            Self::Unreachable => "unreachable",
            Self::Shutdown => "shutdown",
        }
    }
}

pub struct Queue<T> {
    signal: Signal,
    limits: Limits,
    notices: Arc<Notices>,
    state: Mutex<State<T>>,
    batch_ready: Notify,
    closing: Notify,
    progressed: Condvar,
}

struct State<T> {
    items: VecDeque<T>,
    /// Running counts of items; those in between are queued or being sent.
    accepted: u64,
    finished: u64,
    send_up_to: u64,
    lost: [u64; Loss::ALL.len()],
    closing_since: Option<Instant>,
    closed: bool,
}

impl<T> Queue<T> {
    pub fn new(signal: Signal, limits: Limits, notices: Arc<Notices>) -> Self {
        let state = State {
            items: VecDeque::new(),
            accepted: 0,
            finished: 0,
            send_up_to: 0,
            lost: Default::default(),
            closing_since: None,
            closed: false,
        };
        Self {
            signal,
            limits,
            notices,
            state: Mutex::new(state),
            batch_ready: Notify::new(),
            closing: Notify::new(),
            progressed: Condvar::new(),
        }
    }

    pub fn push(&self, item: T) {
        let mut state = lock(&self.state);
        if state.closed {
            state.lost[Loss::Shutdown as usize] += 1;
        } else if state.items.len() >= self.limits.capacity {
            state.lost[Loss::QueueFull as usize] += 1;
            let name = self.signal.name();
            let message = format_args!("{name} are being dropped: the receiver is not keeping up");
            self.notices.once(name, Loss::QueueFull.as_str(), message);
        } else {
            state.items.push_back(item);
            state.accepted += 1;
            if state.items.len() == self.limits.batch {
                self.batch_ready.notify_one();
            }
        }
    }

    /// Each batch must be finished before the next is asked for.
    pub async fn next_batch(&self) -> Vec<T> {
        let mut waited = false;
        loop {
            {
                let mut state = lock(&self.state);
                let count = state.items.len().min(self.limits.batch);
                let is_due =
                    waited || count == self.limits.batch || state.finished < state.send_up_to;
                if count > 0 && is_due {
                    return state.items.drain(..count).collect();
                }
                // Gives back the memory of a burst.
                state.items.shrink_to(4 * self.limits.batch);
            }
            waited = timeout(self.limits.delay, self.batch_ready.notified()).await.is_err();
        }
    }

    pub fn finish(&self, count: u64, lost: Option<(Loss, u64)>) {
        let mut state = lock(&self.state);
        if !state.closed {
            state.finished += count;
            lost.inspect(|&(loss, lost)| state.lost[loss as usize] += lost.min(count));
            self.progressed.notify_all();
        }
    }

    pub fn closing_since(&self) -> Option<Instant> {
        lock(&self.state).closing_since
    }

    /// Sleeps, unless shutdown begins meanwhile.
    pub async fn pause(&self, duration: Duration) {
        let _ = timeout(duration, self.closing.notified()).await;
    }
}

/// The side of a queue that does not depend on its items.
pub trait Progress: Send + Sync {
    /// Sends what is queued without waiting for a full batch. Returns a target for `wait_for`.
    fn send_now(&self) -> u64;
    fn wait_for(&self, target: u64, deadline: Deadline) -> bool;
    fn begin_closing(&self);
    /// Counts whatever is unacknowledged as lost.
    fn close(&self);
    fn lost(&self, loss: Loss) -> u64;
}

impl<T: Send> Progress for Queue<T> {
    fn send_now(&self) -> u64 {
        let mut state = lock(&self.state);
        state.send_up_to = state.accepted;
        self.batch_ready.notify_one();
        state.accepted
    }

    fn wait_for(&self, target: u64, deadline: Deadline) -> bool {
        deadline.wait(&self.progressed, lock(&self.state), |state| state.finished >= target).1
    }

    fn begin_closing(&self) {
        lock(&self.state).closing_since = Some(Instant::now());
        self.closing.notify_one();
        self.send_now();
    }

    fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        state.lost[Loss::Shutdown as usize] += state.accepted - state.finished;
        state.finished = state.accepted;
        state.items = VecDeque::new();
        self.progressed.notify_all();
    }

    fn lost(&self, loss: Loss) -> u64 {
        lock(&self.state).lost[loss as usize]
    }
}
