//! A bounded queue with a thread that empties it.
//!
//! Whatever may be slow or hang, such as a callback, a disk or a console, sits behind one of these.
//! A push never waits for it: an item that does not fit is refused.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::error::Error;
use super::job_thread::JobThread;
use super::losses::{Loss, Losses};
use crate::device::{Deadline, Origin, lock};

/// An empty buffer keeps at most this many bytes, so the memory of a burst is given back.
const BUFFER_KEPT: usize = 1 << 20;

/// How much of a queue an item takes.
pub trait Weigh {
    /// How many places it takes.
    fn count(&self) -> usize {
        1
    }

    /// How many spans, log records or data points are lost if it is refused.
    fn losses(&self) -> u64 {
        self.count() as u64
    }

    /// Its memory in bytes, as far as a count does not bound that.
    fn weight(&self) -> usize {
        0
    }
}

pub struct Queue<T> {
    max_count: usize,
    max_weight: usize,
    state: Mutex<State<T>>,
    /// It is set under the lock, so that no push can follow the last run of the job.
    is_closed: AtomicBool,
    thread: Arc<JobThread>,
    lost: Arc<Losses>,
    origin: Origin,
}

struct State<T> {
    /// Each item with its weight.
    items: VecDeque<(T, usize)>,
    count: usize,
    weight: usize,
    wake_at: usize,
}

impl<T: Weigh> Queue<T> {
    /// A push wakes the thread when it brings the count up to `wake_at`. Waking costs more than the
    /// rest of a span, so a queue that gets every span sets that high and runs on a timer.
    pub fn new(max_count: usize, max_weight: usize, wake_at: usize) -> Self {
        let state = State { items: VecDeque::new(), count: 0, weight: 0, wake_at };
        let (is_closed, thread, lost) = Default::default();
        Self {
            max_count,
            max_weight,
            state: Mutex::new(state),
            is_closed,
            thread,
            lost,
            origin: Origin::here(),
        }
    }

    /// This is for items that are bounded before they get here.
    pub fn without_limits(wake_at: usize) -> Self {
        Self::new(usize::MAX, usize::MAX, wake_at)
    }

    /// Starts the thread. `job` returns when it wants to run again, if nothing wakes it sooner.
    pub fn start(
        &self,
        name: &str,
        job: impl FnMut() -> Option<Duration> + Send + 'static,
    ) -> Result<(), Error> {
        self.thread.start(name, job)
    }

    /// Returns whether the item was taken. If not, it is counted as lost.
    pub fn push(&self, item: T) -> bool {
        let Err((loss, item)) = self.try_push(item) else { return true };
        self.lost.add(loss, item.losses());
        false
    }

    /// Gives back an item that is refused, with the reason, and counts nothing.
    pub fn try_push(&self, item: T) -> Result<(), (Loss, T)> {
        // A forked child has no thread, and may have inherited the lock locked.
        if self.origin.is_inherited() {
            return Err((Loss::Shutdown, item));
        }
        let (count, weight) = (item.count(), item.weight());
        let mut state = lock(&self.state);
        if self.is_closed.load(Ordering::Relaxed) {
            return Err((Loss::Shutdown, item));
        }
        if count > self.max_count - state.count || weight > self.max_weight - state.weight {
            return Err((Loss::QueueFull, item));
        }
        let wakes = (state.count + 1..=state.count + count).contains(&state.wake_at);
        state.count += count;
        state.weight += weight;
        state.items.push_back((item, weight));
        drop(state);
        if wakes {
            self.wake();
        }
        Ok(())
    }

    /// Empties the queue at once, and then gives each item to `take`. Returns how many there were.
    pub fn take_all(&self, mut take: impl FnMut(T)) -> usize {
        let mut state = lock(&self.state);
        let items = std::mem::take(&mut state.items);
        state.weight = 0;
        let count = std::mem::take(&mut state.count);
        drop(state);
        items.into_iter().for_each(|(item, _)| take(item));
        count
    }

    /// Takes what is waiting now, one item at a time. This is for a job that may hang, since the
    /// rest then still counts against the limits.
    pub fn take_one_by_one(&self) -> impl Iterator<Item = T> {
        let waiting = lock(&self.state).items.len();
        (0..waiting).map_while(|_| {
            let mut state = lock(&self.state);
            let (item, weight) = state.items.pop_front()?;
            state.count -= item.count();
            state.weight -= weight;
            if state.items.is_empty() {
                state.items.shrink_to(BUFFER_KEPT / size_of::<(T, usize)>());
            }
            Some(item)
        })
    }

    pub fn count(&self) -> usize {
        lock(&self.state).count
    }

    pub fn wake_at_count(&self, count: usize) {
        lock(&self.state).wake_at = count;
    }

    pub fn wake(&self) {
        self.thread.wake();
    }

    /// For how long the job has been running, which is zero between runs.
    pub fn busy_for(&self) -> Duration {
        self.thread.busy_for()
    }

    /// Waits for a run of the job that begins after this call. Returns whether that was in time.
    pub fn flush(&self, deadline: Deadline) -> bool {
        self.thread.run_once_more(deadline)
    }

    /// Refuses all further items.
    pub fn close(&self) {
        let _no_push = lock(&self.state);
        self.is_closed.store(true, Ordering::Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.origin.is_inherited() || self.is_closed.load(Ordering::Relaxed)
    }

    /// Closes the queue, and waits for one last run of the job until the deadline.
    pub fn stop(&self, deadline: Deadline) {
        self.close();
        self.thread.stop(deadline);
    }

    /// Counts what is waiting as lost. Returns whether there was any.
    pub fn discard(&self) -> bool {
        let count = self.take_all(drop);
        self.lost.add(Loss::Shutdown, count as u64);
        count > 0
    }

    pub fn lost(&self) -> &Arc<Losses> {
        &self.lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Item(usize, usize);

    impl Weigh for Item {
        fn count(&self) -> usize {
            self.0
        }

        fn weight(&self) -> usize {
            self.1
        }
    }

    #[test]
    fn every_item_is_taken_or_counted_as_lost_and_the_limits_hold() {
        for seed in 0..50 {
            let (mut random, queue) = (fastrand::Rng::with_seed(seed), Queue::new(20, 300, 1));
            let (mut pushed, mut taken) = (0, 0);
            for _ in 0..40 {
                for _ in 0..random.usize(..30) {
                    let item = Item(random.usize(1..=2), random.usize(..60));
                    pushed += item.0;
                    queue.push(item);
                }
                let mut items = Vec::new();
                match random.bool() {
                    true => _ = queue.take_all(|item| items.push(item)),
                    false => items.extend(queue.take_one_by_one().take(random.usize(..20))),
                }
                let count: usize = items.iter().map(Item::count).sum();
                let weight: usize = items.iter().map(Item::weight).sum();
                assert!(count <= 20, "seed {seed}: {count}");
                assert!(weight <= 300, "seed {seed}: {weight}");
                taken += count;
            }
            queue.discard();
            assert_eq!(taken + queue.lost().total() as usize, pushed, "seed {seed}");
            assert!(queue.push(Item(20, 300)), "seed {seed}: room was not given back");
        }
    }

    #[test]
    fn a_sleeping_thread_is_woken_by_the_push_that_reaches_the_count() {
        let (queue, (sender, seen)) =
            (Arc::new(Queue::without_limits(3)), std::sync::mpsc::channel());
        let own = queue.clone();
        let job = move || {
            sender.send(own.take_all(drop)).ok()?;
            None
        };
        queue.start("test", job).unwrap();
        let next = || seen.recv_timeout(Duration::from_secs(30));
        assert_eq!(next(), Ok(0));
        (0..2).for_each(|_| assert!(queue.push(Item(2, 0))));
        assert_eq!(next(), Ok(4));
        queue.stop(Deadline::after(Duration::from_secs(30)));
        assert!(!queue.push(Item(1, 0)));
    }
}
