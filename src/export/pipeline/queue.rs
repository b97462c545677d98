//! A bounded queue in which every item ends up acknowledged or counted as lost.
//!
//! Unlike `base::Queue`, it keeps an item's place until the receiver has answered, hands its items out
//! in batches, and is emptied by an async task.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::base::{Deadline, Loss, Losses, Notices, Weigh, lock};
use crate::device::Origin;
use crate::export::otlp::{Closing, SendOutcome};
use crate::export::signal::Signal;

/// A batch of this weight is full, however few its items.
const BATCH_WEIGHT: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Limits {
    /// In items, those being sent included.
    pub capacity: usize,
    /// Of the batches that are encoded and not yet acknowledged. Half as much again may wait to be
    /// encoded.
    pub bytes: usize,
    pub batch: usize,
    /// How long an incomplete batch waits for more.
    pub delay: Duration,
    pub requests_at_once: usize,
}

/// Stands for a batch until it is finished.
pub struct BatchInFlight {
    first: u64,
    pub count: usize,
}

pub struct ExportQueue<T> {
    signal: Signal,
    pub limits: Limits,
    notices: Arc<Notices>,
    origin: Origin,
    lost: Arc<Losses>,
    state: Mutex<State<T>>,
    batch_ready: Notify,
    pub closing: watch::Sender<Closing>,
    progressed: Condvar,
}

/// Items are numbered as they come, and each takes as many numbers as its count.
struct State<T> {
    /// Those that are not in a batch yet, each with its weight, and their count and weight in all.
    items: VecDeque<(T, usize)>,
    waiting: usize,
    weight: usize,
    batched: u64,
    /// The first item of each unfinished batch, and how many are left. They finish in any order.
    unfinished: BTreeMap<u64, usize>,
    /// The count of all items that are waiting or unfinished.
    held: usize,
    send_up_to: u64,
    /// The task has found nothing for a whole delay, and sleeps until there is something.
    is_idle: bool,
    is_closed: bool,
}

impl<T: Weigh> ExportQueue<T> {
    pub fn new(signal: Signal, limits: Limits, notices: Arc<Notices>) -> Self {
        Self {
            signal,
            limits,
            notices,
            origin: Origin::here(),
            lost: Default::default(),
            state: Mutex::new(State {
                items: VecDeque::new(),
                waiting: 0,
                weight: 0,
                batched: 0,
                unfinished: BTreeMap::new(),
                held: 0,
                send_up_to: 0,
                is_idle: false,
                is_closed: false,
            }),
            batch_ready: Notify::new(),
            closing: watch::Sender::new(None),
            progressed: Condvar::new(),
        }
    }

    /// An item that does not fit is counted as lost.
    pub fn add(&self, item: T) {
        if self.origin.is_inherited() {
            return;
        }
        let (count, weight) = (item.count(), item.weight());
        let mut state = lock(&self.state);
        let is_too_heavy = weight > 0 && state.weight > self.limits.bytes / 2;
        if state.is_closed || is_too_heavy || state.held + count > self.limits.capacity {
            let loss = if state.is_closed { Loss::Shutdown } else { Loss::QueueFull };
            drop(state);
            return self.lose(loss, item.losses());
        }
        let had_a_batch = self.has_a_batch(&state);
        state.items.push_back((item, weight));
        state.waiting += count;
        state.held += count;
        state.weight += weight;
        if std::mem::take(&mut state.is_idle) || !had_a_batch && self.has_a_batch(&state) {
            drop(state);
            self.batch_ready.notify_one();
        }
    }

    fn has_a_batch(&self, state: &State<T>) -> bool {
        state.waiting >= self.limits.batch || state.weight >= BATCH_WEIGHT
    }

    fn lose(&self, loss: Loss, count: u64) {
        self.lost.add(loss, count);
        if matches!(loss, Loss::QueueFull) && count > 0 {
            let name = self.signal.name();
            let message = format_args!("{name} are being dropped: the receiver is not keeping up");
            self.notices.once(name, loss.as_str(), message);
        }
    }

    /// Returns `None` once the queue is closed.
    pub async fn next_batch(&self) -> Option<(Vec<T>, BatchInFlight)> {
        let mut has_waited = false;
        loop {
            {
                let mut state = lock(&self.state);
                if state.is_closed {
                    return None;
                }
                let is_due =
                    has_waited || self.has_a_batch(&state) || state.batched < state.send_up_to;
                if is_due && state.waiting > 0 {
                    return Some(state.take_batch(self.limits.batch));
                }
                state.is_idle = has_waited;
                // This gives back the memory of a burst.
                state.items.shrink_to(4 * self.limits.batch);
            }
            if std::mem::take(&mut has_waited) {
                self.batch_ready.notified().await;
            } else {
                has_waited = timeout(self.limits.delay, self.batch_ready.notified()).await.is_err();
            }
        }
    }

    pub fn finish_part(&self, in_flight: &BatchInFlight, part: SendOutcome) {
        let mut state = lock(&self.state);
        if let Some(left) = state.unfinished.get_mut(&in_flight.first) {
            // A collection of metrics is one item here, and many once it is encoded.
            let count = part.count.min(*left);
            *left -= count;
            state.held -= count;
            self.lose(part.loss, part.lost);
        }
    }

    /// Finishes a batch that was not sent in parts.
    pub fn finish_whole(&self, in_flight: BatchInFlight, lost: u64, loss: Loss) {
        self.finish_part(&in_flight, SendOutcome { count: in_flight.count, lost, loss });
        self.finish(in_flight);
    }

    pub fn finish(&self, in_flight: BatchInFlight) {
        let mut state = lock(&self.state);
        if let Some(left) = state.unfinished.remove(&in_flight.first) {
            state.held -= left;
            self.progressed.notify_all();
        }
    }
}

impl<T: Weigh> State<T> {
    fn take_batch(&mut self, limit: usize) -> (Vec<T>, BatchInFlight) {
        let (first, (length, count, weight)) = (self.batched, first_batch(&self.items, limit));
        self.waiting -= count;
        self.weight -= weight;
        self.batched += count as u64;
        self.unfinished.insert(first, count);
        (self.items.drain(..length).map(|(item, _)| item).collect(), BatchInFlight { first, count })
    }
}

/// How many of `items` make a batch with a count of at most `limit`, that count, and their weight.
/// One item alone may be more than the limit.
fn first_batch<T: Weigh>(items: &VecDeque<(T, usize)>, limit: usize) -> (usize, usize, usize) {
    let (mut length, mut count, mut weight) = (0, 0, 0);
    for (item, own_weight) in items {
        if weight >= BATCH_WEIGHT || count > 0 && count + item.count() > limit {
            break;
        }
        (length, count, weight) = (length + 1, count + item.count(), weight + own_weight);
    }
    (length, count, weight)
}

/// The side of a queue that does not depend on its items.
pub trait AnyQueue: Send + Sync {
    /// Sends what is queued without waiting for a full batch. Returns a target for `wait_for`.
    fn send_now(&self) -> u64;
    fn wait_for(&self, target: u64, deadline: Deadline) -> bool;
    fn begin_closing(&self, deadline: Deadline);
    /// Counts whatever is unacknowledged as lost.
    fn close(&self);
    fn lost(&self) -> &Arc<Losses>;
}

impl<T: Send + Weigh> AnyQueue for ExportQueue<T> {
    fn send_now(&self) -> u64 {
        let mut state = lock(&self.state);
        state.send_up_to = state.batched + state.waiting as u64;
        self.batch_ready.notify_one();
        state.send_up_to
    }

    fn wait_for(&self, target: u64, deadline: Deadline) -> bool {
        let is_done =
            |state: &State<T>| *state.unfinished.keys().next().unwrap_or(&state.batched) >= target;
        deadline.wait(&self.progressed, lock(&self.state), is_done).1
    }

    fn begin_closing(&self, deadline: Deadline) {
        self.closing.send_replace(Some((Instant::now(), deadline)));
        self.send_now();
    }

    fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        state.items = VecDeque::new();
        let waiting = std::mem::take(&mut state.waiting);
        let being_sent: usize = std::mem::take(&mut state.unfinished).values().sum();
        self.lose(Loss::Shutdown, (waiting + being_sent) as u64);
        state.batched += waiting as u64;
        self.progressed.notify_all();
        self.batch_ready.notify_one();
    }

    fn lost(&self) -> &Arc<Losses> {
        &self.lost
    }
}

#[test]
fn a_batch_is_the_longest_that_fits_and_is_never_empty() {
    struct Spans(usize);
    impl Weigh for Spans {
        fn count(&self) -> usize {
            self.0
        }
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (limit, heaviest) = (random.usize(1..40), random.usize(1..BATCH_WEIGHT / 4));
        let item = |_| (Spans(random.usize(1..=2)), random.usize(..heaviest));
        let items = VecDeque::from_iter((0..30).map(item));
        let count = |length| items.range(..length).map(|item| item.0.0).sum::<usize>();
        let weight = |length| items.range(..length).map(|item| item.1).sum::<usize>();
        let fits = |&length: &usize| count(length) <= limit && weight(length - 1) < BATCH_WEIGHT;
        let length = (1..=30).rfind(fits).unwrap_or(1);
        assert_eq!(first_batch(&items, limit), (length, count(length), weight(length)));
    }
}
