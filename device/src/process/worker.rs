//! Background threads that can be waited for with a deadline.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};

use super::signal_mask::with_signals_blocked;
use super::sync::{Deadline, Mutex, lock};

/// A thread with the channel for its result, until someone has waited for it.
pub struct Worker<T = ()>(Mutex<Option<(JoinHandle<()>, Receiver<T>)>>);

impl<T: Send + 'static> Worker<T> {
    /// Linux shows only the first 15 bytes of `name`.
    pub fn spawn(name: &str, work: impl FnOnce() -> T + Send + 'static) -> io::Result<Self> {
        let (sender, result) = mpsc::channel();
        let builder = thread::Builder::new().name(name.to_owned());
        let thread = with_signals_blocked(|| builder.spawn(move || drop(sender.send(work()))))?;
        Ok(Self(Mutex::new(Some((thread, result)))))
    }

    /// Joins the thread, or leaves it behind if it is still busy at `deadline`. A second call
    /// returns `None` at once.
    pub fn join(&self, deadline: Deadline) -> Option<T> {
        let (thread, result) = lock(&self.0).take()?;
        let result = result.recv_timeout(deadline.remaining());
        if !matches!(result, Err(RecvTimeoutError::Timeout)) {
            drop(thread.join());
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
