//! Background threads that can be waited for with a deadline.

use std::cell::Cell;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};

use super::{Deadline, Error, with_signals_blocked};

pub struct Worker<T = ()> {
    thread: JoinHandle<()>,
    result: Receiver<T>,
}

impl<T: Send + 'static> Worker<T> {
    /// Linux shows only the first 15 bytes of `name`.
    pub fn spawn(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<Self, Error> {
        let (sender, result) = mpsc::channel();
        let builder = thread::Builder::new().name(name.to_owned());
        let thread = with_signals_blocked(|| builder.spawn(move || drop(sender.send(work()))))
            .map_err(Error::Thread)?;
        Ok(Self { thread, result })
    }

    /// Joins the thread, or leaves it behind if it is still busy at `deadline`.
    pub fn join(self, deadline: Deadline) -> Option<T> {
        let result = self.result.recv_timeout(deadline.remaining());
        if !matches!(result, Err(RecvTimeoutError::Timeout)) {
            drop(self.thread.join());
        }
        result.ok()
    }
}

/// Runs `work`, which calls code that may hang, and waits for it no longer than `deadline`.
pub fn finish_by<T: Send + 'static>(
    deadline: Deadline,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    Worker::spawn("tgpu-flush", work).ok()?.join(deadline)
}

thread_local! {
    static EXPORTS: Cell<bool> = const { Cell::new(false) };
}

/// Keeps what this thread logs and traces from being exported, which would cause more of it.
#[cfg(feature = "_otlp")]
pub fn mark_export_thread() {
    EXPORTS.set(true);
}

pub fn is_export_thread() -> bool {
    EXPORTS.get()
}
