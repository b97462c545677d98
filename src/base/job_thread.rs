//! A thread that runs one job whenever it is woken.
//!
//! Each kind of waiting has one of these, so that a job which hangs holds up only itself. Whoever
//! needs a job done asks for one more run, and waits for that no longer than a deadline.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::error::Error;
use super::{Alarm, Deadline, Worker, lock};

/// A job that panics is run again after this long.
const PAUSE_AFTER_PANIC: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct JobThread {
    alarm: Alarm,
    worker: OnceLock<Worker>,
    state: Mutex<State>,
    run_ended: Condvar,
}

#[derive(Default)]
struct State {
    is_alive: bool,
    is_stopping: bool,
    runs_ended: u64,
    busy_since: Option<Instant>,
}

impl JobThread {
    /// Starts the thread. The job returns when it wants to run again, if nobody wakes it sooner.
    pub fn start(
        self: &Arc<Self>,
        name: &str,
        mut job: impl FnMut() -> Option<Duration> + Send + 'static,
    ) -> Result<(), Error> {
        let (own, mut state) = (self.clone(), lock(&self.state));
        let worker = Worker::spawn(name, move || {
            while let Some(pause) = own.run(&mut job) {
                own.alarm.sleep(pause);
            }
        });
        _ = self.worker.set(worker.map_err(Error::Thread)?);
        state.is_alive = true;
        Ok(())
    }

    /// Runs the job once. Returns the pause before the next run, unless this was the last.
    fn run(&self, job: impl FnOnce() -> Option<Duration>) -> Option<Duration> {
        let is_last = {
            let mut state = lock(&self.state);
            state.busy_since = Some(Instant::now());
            state.is_stopping
        };
        let pause = catch_unwind(AssertUnwindSafe(job)).unwrap_or(Some(PAUSE_AFTER_PANIC));
        let mut state = lock(&self.state);
        (state.busy_since, state.is_alive) = (None, !is_last);
        state.runs_ended += 1;
        self.run_ended.notify_all();
        (!is_last).then(|| pause.unwrap_or(Duration::MAX))
    }

    pub fn wake(&self) {
        self.alarm.ring();
    }

    /// For how long the job has been running, which is zero between runs.
    pub fn busy_for(&self) -> Duration {
        lock(&self.state).busy_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Waits for a run that begins after this call. Returns false if the deadline came first.
    pub fn run_once_more(&self, deadline: Deadline) -> bool {
        let state = lock(&self.state);
        let wanted = state.runs_ended + 1 + u64::from(state.busy_since.is_some());
        self.wake();
        deadline.wait(&self.run_ended, state, |s| s.runs_ended >= wanted || !s.is_alive).1
    }

    /// Asks for one last run, and waits for the thread to end until the deadline.
    pub fn stop(&self, deadline: Deadline) {
        lock(&self.state).is_stopping = true;
        self.wake();
        if let Some(worker) = self.worker.get() {
            worker.join(deadline);
        }
    }
}
