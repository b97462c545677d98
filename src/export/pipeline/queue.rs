//! A bounded queue in which every item ends up acknowledged or counted as lost.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::weight::Weigh;
use crate::base::{Deadline, Inboxes, Loss, Losses, Notices, lock};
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
    inboxes: Inboxes<T>,
    /// Items that are accepted and not finished, and items that are accepted and not in a batch.
    held: AtomicUsize,
    unbatched: AtomicUsize,
    unbatched_weight: AtomicUsize,
    origin: Origin,
    has_overflowed: AtomicBool,
    lost: Arc<Losses>,
    state: Mutex<State<T>>,
    batch_ready: Notify,
    pub closing: watch::Sender<Closing>,
    progressed: Condvar,
}

/// Items are numbered as they are collected, and each takes as many numbers as its count.
struct State<T> {
    items: VecDeque<T>,
    /// The count of those.
    waiting: usize,
    batched: u64,
    /// The first item of each unfinished batch, and how many are left. They finish in any order.
    unfinished: BTreeMap<u64, usize>,
    send_up_to: u64,
}

impl<T: Weigh> ExportQueue<T> {
    pub fn new(signal: Signal, limits: Limits, notices: Arc<Notices>) -> Self {
        let state = State {
            items: VecDeque::new(),
            waiting: 0,
            batched: 0,
            unfinished: BTreeMap::new(),
            send_up_to: 0,
        };
        Self {
            signal,
            limits,
            notices,
            inboxes: Inboxes::default(),
            held: AtomicUsize::new(0),
            unbatched: AtomicUsize::new(0),
            unbatched_weight: AtomicUsize::new(0),
            origin: Origin::here(),
            has_overflowed: AtomicBool::new(false),
            lost: Default::default(),
            state: Mutex::new(state),
            batch_ready: Notify::new(),
            closing: watch::Sender::new(None),
            progressed: Condvar::new(),
        }
    }

    pub fn push(&self, item: T) {
        self.push_with(item.count(), item.weight(), item.losses(), || item);
    }

    /// Like `push`, given what [`Weigh`] would say of the item, which is then made in its place.
    #[inline(always)]
    pub fn push_with(&self, count: usize, weight: usize, if_lost: u64, item: impl FnOnce() -> T) {
        if self.origin.is_inherited() {
            return;
        }
        let more = |held| Some(held + count).filter(|&held| held <= self.limits.capacity);
        let is_too_heavy =
            weight > 0 && self.unbatched_weight.load(Ordering::Relaxed) > self.limits.bytes / 2;
        if is_too_heavy
            || self.held.fetch_update(Ordering::Relaxed, Ordering::Relaxed, more).is_err()
        {
            let loss = if self.inboxes.is_closed() { Loss::Shutdown } else { Loss::QueueFull };
            return self.lose(loss, if_lost);
        }
        let before = self.unbatched.fetch_add(count, Ordering::Relaxed);
        let fills_a_batch = (before + 1..=before + count).contains(&self.limits.batch);
        let is_heavy = weight > 0
            && self.unbatched_weight.fetch_add(weight, Ordering::Relaxed) + weight >= BATCH_WEIGHT;
        let Some(mut inbox) = self.inboxes.own() else { return self.lose(Loss::Shutdown, if_lost) };
        inbox.push(item());
        drop(inbox);
        if fills_a_batch || is_heavy || self.inboxes.must_wake() {
            self.batch_ready.notify_one();
        }
    }

    #[cold]
    fn lose(&self, loss: Loss, count: u64) {
        self.lost.add(loss, count);
        if matches!(loss, Loss::QueueFull)
            && count > 0
            && !self.has_overflowed.swap(true, Ordering::Relaxed)
        {
            let name = self.signal.name();
            let message = format_args!("{name} are being dropped: the receiver is not keeping up");
            self.notices.once(name, loss.as_str(), message);
        }
    }

    /// The state, with every item that has been accepted so far.
    fn collect(&self) -> MutexGuard<'_, State<T>> {
        let mut state = lock(&self.state);
        self.inboxes.collect_lists(|list| {
            state.waiting += list.iter().map(T::count).sum::<usize>();
            if state.items.is_empty() {
                // Spans are large, and this copies none.
                *list = std::mem::replace(&mut state.items, std::mem::take(list).into()).into();
            } else {
                state.items.extend(list.drain(..));
            }
        });
        state
    }

    /// Fills `batch`, which must be empty. Returns `None` once the queue is closed.
    pub async fn next_batch(&self, batch: &mut Vec<T>) -> Option<BatchInFlight> {
        let mut waited = false;
        while !self.inboxes.is_closed() {
            // After a whole delay with nothing, it sleeps until there is something.
            self.inboxes.set_dozing(waited);
            {
                let mut state = self.collect();
                let (first, count) = (state.batched, state.waiting.min(self.limits.batch));
                let all_weight = self.unbatched_weight.load(Ordering::Relaxed);
                let is_full = count == self.limits.batch || all_weight >= BATCH_WEIGHT;
                if count > 0 && (waited || is_full || first < state.send_up_to) {
                    // Weighing reads every attribute, and most spans weigh nothing.
                    let weigh = |item: &T| if all_weight == 0 { 0 } else { item.weight() };
                    let (length, count, weight) =
                        first_batch(&state.items, self.limits.batch, weigh);
                    self.unbatched_weight.fetch_sub(weight, Ordering::Relaxed);
                    batch.extend(state.items.drain(..length));
                    state.waiting -= count;
                    state.batched += count as u64;
                    state.unfinished.insert(first, count);
                    self.unbatched.fetch_sub(count, Ordering::Relaxed);
                    return Some(BatchInFlight { first, count });
                }
                // This gives back the memory of a burst.
                state.items.shrink_to(4 * self.limits.batch);
            }
            if std::mem::take(&mut waited) {
                self.batch_ready.notified().await;
                continue;
            }
            // `push` wakes us only as the count reaches a batch. If it has, an item is on its way.
            let is_nearly_full = self.unbatched.load(Ordering::Relaxed) >= self.limits.batch;
            let delay = if is_nearly_full { Duration::from_millis(1) } else { self.limits.delay };
            waited = timeout(delay, self.batch_ready.notified()).await.is_err();
        }
        None
    }

    pub fn finish_part(&self, in_flight: &BatchInFlight, part: SendOutcome) {
        if let Some(left) = lock(&self.state).unfinished.get_mut(&in_flight.first) {
            // A collection of metrics is one item here, and many once it is encoded.
            let count = part.count.min(*left);
            *left -= count;
            self.held.fetch_sub(count, Ordering::Relaxed);
            self.lose(part.loss, part.lost);
        }
    }

    pub fn finish(&self, in_flight: BatchInFlight) {
        if let Some(left) = lock(&self.state).unfinished.remove(&in_flight.first) {
            self.held.fetch_sub(left, Ordering::Relaxed);
            self.progressed.notify_all();
        }
    }
}

/// How many of `items` make a batch with a count of at most `limit`, that count, and their weight.
/// One item alone may be more than the limit.
fn first_batch<T: Weigh>(
    items: &VecDeque<T>,
    limit: usize,
    weigh: impl Fn(&T) -> usize,
) -> (usize, usize, usize) {
    let (mut length, mut count, mut weight) = (0, 0, 0);
    for item in items {
        if weight >= BATCH_WEIGHT || count > 0 && count + item.count() > limit {
            break;
        }
        (length, count, weight) = (length + 1, count + item.count(), weight + weigh(item));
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
        let mut state = self.collect();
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
        self.inboxes.close();
        let mut state = self.collect();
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
    struct Item(usize, usize);
    impl Weigh for Item {
        fn count(&self) -> usize {
            self.0
        }

        fn weight(&self) -> usize {
            self.1
        }
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (limit, heaviest) = (random.usize(1..40), random.usize(1..BATCH_WEIGHT / 4));
        let item = |_| Item(random.usize(1..=2), random.usize(..heaviest));
        let items = VecDeque::from_iter((0..30).map(item));
        let count = |length| items.range(..length).map(Item::count).sum::<usize>();
        let weight = |length| items.range(..length).map(Item::weight).sum::<usize>();
        let fits = |&length: &usize| count(length) <= limit && weight(length - 1) < BATCH_WEIGHT;
        let length = (1..=30).rfind(fits).unwrap_or(1);
        assert_eq!(
            first_batch(&items, limit, Item::weight),
            (length, count(length), weight(length))
        );
    }
}
