//! The thread of one context, which asks the driver what has finished and does nothing else.
//!
//! Any driver call may block for as long as its GPU is busy, so each context has a thread to itself.
//! That thread also lets go of the application's streams. Ours may be the last reference to a cudarc
//! stream or context, whose destructors change the thread's context and can break a graph capture,
//! and our own events must be destroyed before their context is.

use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::pending::PendingQueue;
use crate::command::Command;
use crate::cuda::context::Context;
use crate::cuda::driver::drop_device_resources;
use crate::process::{Alarm, Deadline, Worker, lock};

/// A pass that takes longer than this is waiting for the driver.
pub const BLOCKED_AFTER: Duration = Duration::from_millis(250);
/// Even destroying every event that there can be takes less than this.
const HUNG_AFTER: Duration = Duration::from_secs(5);
/// A poller that will look again this soon anyway is not woken for new commands.
const SHORT_PAUSE: Duration = Duration::from_millis(20);

/// Whatever keeps the application's stream and context alive.
pub type Owner = Arc<dyn Any + Send + Sync>;

pub struct Poller {
    pub context: Arc<Context>,
    state: Mutex<State>,
    alarm: Alarm,
    /// How many entries it holds or has yet to take in. Spans read this without the lock.
    backlog: AtomicUsize,
}

#[derive(Default)]
struct State {
    commands: Vec<Command>,
    live_streams: usize,
    /// The owners of the streams that have been dropped since the last pass.
    owners: Vec<Owner>,
    dropped: Dropped,
    /// How many of the dropped streams we have let go of.
    released: u64,
    /// It has had its last stream, and a new one gets another poller.
    is_retired: bool,
    is_wanted: bool,
    has_thread: bool,
    is_hurried: bool,
    is_dozing: bool,
    busy_since: Option<Instant>,
}

/// How many streams have been dropped so far, and how many up to the last that had no owner. Only
/// the contract of `Stream::from_raw` keeps the context of such a stream alive.
#[derive(Clone, Copy, Default)]
pub struct Dropped {
    pub all: u64,
    pub up_to_last_raw: u64,
}

impl Poller {
    pub fn new(context: Context) -> Arc<Self> {
        let (state, alarm, backlog) = Default::default();
        Arc::new(Self { context: Arc::new(context), state, alarm, backlog })
    }

    /// Counts one more stream of this context. Returns false if it is too late for that.
    pub fn add_stream(&self) -> bool {
        let mut state = lock(&self.state);
        state.live_streams += usize::from(!state.is_retired);
        !state.is_retired
    }

    pub fn has_streams(&self) -> bool {
        lock(&self.state).live_streams > 0
    }

    /// With no telemetry running there is no thread of ours, and this releases the stream at once.
    pub fn drop_stream(self: &Arc<Self>, owner: Option<Owner>) {
        let mut state = lock(&self.state);
        state.live_streams -= 1;
        state.dropped.all += 1;
        match owner {
            Some(owner) => state.owners.push(owner),
            None => state.dropped.up_to_last_raw = state.dropped.all,
        }
        let has_thread = std::mem::replace(&mut state.has_thread, true);
        drop(state);
        if has_thread {
            self.alarm.ring();
        } else if self.run(Some(BLOCKED_AFTER)) {
            self.start();
        }
    }

    /// If no thread can be started, the next command tries again.
    pub fn start(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if !state.has_thread && !state.is_retired {
            let own = self.clone();
            state.has_thread = Worker::spawn("tgpu-poller", move || _ = own.run(None)).is_ok();
        }
        state.is_wanted = state.has_thread;
    }

    /// Has the thread destroy what we made in the context, and end.
    pub fn stop(&self) {
        lock(&self.state).is_wanted = false;
        self.alarm.ring();
    }

    pub fn submit(self: &Arc<Self>, commands: &mut Vec<Command>) {
        let begun = entries_begun(commands);
        let mut state = lock(&self.state);
        self.backlog.fetch_add(begun, Ordering::Relaxed);
        state.commands.append(commands);
        let (is_wanted, is_dozing) = (state.is_wanted, std::mem::take(&mut state.is_dozing));
        drop(state);
        if !is_wanted {
            self.start();
        } else if is_dozing {
            self.alarm.ring();
        }
    }

    /// Someone is waiting for its answers.
    pub fn hurry(&self) {
        if self.backlog() > 0 {
            lock(&self.state).is_hurried = true;
            self.alarm.ring();
        }
    }

    pub fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Relaxed)
    }

    /// Whether it cannot be expected to answer.
    pub fn is_blocked(&self) -> bool {
        let state = lock(&self.state);
        !state.has_thread || state.busy_since.is_some_and(|since| since.elapsed() > BLOCKED_AFTER)
    }

    pub fn dropped(&self) -> Dropped {
        lock(&self.state).dropped
    }

    pub fn has_released(&self, streams: u64) -> bool {
        lock(&self.state).released >= streams
    }

    /// Whether its thread is about to end, and worth waiting for.
    pub fn is_stopping(&self) -> bool {
        let state = lock(&self.state);
        let is_hung = state.busy_since.is_some_and(|since| since.elapsed() > HUNG_AFTER);
        state.has_thread && !state.is_wanted && !is_hung
    }

    /// If the context has no stream left, forbids any further call in it, even to destroy our
    /// events. Returns false while a call that began earlier has not returned.
    pub fn abandon(&self) -> bool {
        let mut state = lock(&self.state);
        state.is_retired |= state.live_streams == 0;
        !state.is_retired || self.context.gate.close()
    }

    /// On a thread of the application's, `patience` limits the wait for other threads' calls.
    /// Returns whether telemetry has started meanwhile, and so wants a thread after all.
    fn run(&self, patience: Option<Duration>) -> bool {
        let mut queue = PendingQueue::new(&self.context);
        loop {
            let mut state = lock(&self.state);
            let commands = std::mem::take(&mut state.commands);
            (state.busy_since, state.is_dozing) = (Some(Instant::now()), false);
            state.is_retired |= state.live_streams == 0;
            let (owners, dropped) = (std::mem::take(&mut state.owners), state.dropped.all);
            let (is_retired, is_hurried) =
                (state.is_retired, std::mem::take(&mut state.is_hurried));
            let is_ending = is_retired || !state.is_wanted || patience.is_some();
            drop(state);

            let held = queue.len() + entries_begun(&commands);
            queue.add_all(commands);
            if is_ending {
                queue.clear();
            }
            let pause = queue.poll(is_hurried).unwrap_or(Duration::MAX);
            self.backlog.fetch_sub(held - queue.len(), Ordering::Relaxed);
            self.release(owners, is_retired, patience);

            let mut state = lock(&self.state);
            (state.busy_since, state.released) = (None, dropped);
            if state.dropped.all > dropped {
                continue;
            }
            if is_ending && (is_retired || !state.is_wanted || patience.is_some()) {
                state.has_thread = false;
                return std::mem::take(&mut state.is_wanted);
            }
            state.is_dozing = pause > SHORT_PAUSE;
            let pause =
                if state.is_dozing && !state.commands.is_empty() { Duration::ZERO } else { pause };
            drop(state);
            self.alarm.sleep(pause);
        }
    }

    fn release(&self, owners: Vec<Owner>, is_last: bool, patience: Option<Duration>) {
        if is_last {
            self.context.stop_holding_pool();
            let deadline = Deadline::after(patience.unwrap_or(Duration::MAX));
            if !deadline.poll(|| self.context.gate.close()) {
                // A sampler hangs in this context, so the context has to stay.
                return std::mem::forget(owners);
            }
        }
        if !owners.is_empty() {
            drop_device_resources(owners);
        }
    }
}

fn entries_begun(commands: &[Command]) -> usize {
    commands.iter().filter(|command| matches!(command, Command::Begin { .. })).count()
}
