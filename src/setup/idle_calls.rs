//! Ends the root span of an adopted model's call once the model has gone quiet.
//!
//! Closing a span calls the application's layers, which may block, so this has a thread of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::base::{Deadline, Error, JobThread};
use crate::layer::Adopted;

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct IdleCalls {
    adopted: Arc<Adopted>,
    thread: Arc<JobThread>,
    /// The next run ends every call, idle or not.
    ends_all: Arc<AtomicBool>,
}

impl IdleCalls {
    pub fn new(adopted: Arc<Adopted>) -> Self {
        Self { adopted, thread: Arc::default(), ends_all: Arc::default() }
    }

    pub fn start(&self) -> Result<(), Error> {
        let (adopted, ends_all) = (self.adopted.clone(), self.ends_all.clone());
        self.thread.start("tgpu-calls", move || {
            match ends_all.swap(false, Ordering::Relaxed) {
                true => adopted.call_spans.close_all(),
                false => adopted.call_spans.close_idle(),
            }
            Some(LOOK_EVERY)
        })
    }

    /// Ends every call, so that a flush delivers their traces whole.
    pub fn flush(&self, deadline: Deadline) {
        if !self.adopted.call_spans.is_empty() {
            self.ends_all.store(true, Ordering::Relaxed);
            self.thread.run_once_more(deadline.within(LOOK_EVERY));
        }
    }

    /// Ends every call, and then the thread.
    pub fn stop(&self, deadline: Deadline) {
        self.ends_all.store(true, Ordering::Relaxed);
        self.thread.stop(deadline.within(LOOK_EVERY));
    }
}
