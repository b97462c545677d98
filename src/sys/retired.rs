//! Lets go of the application's streams on our own thread.
//!
//! Ours may be the last reference to a cudarc stream or context, and their destructors change the
//! thread's context and can break a graph capture. That must not happen on whichever thread
//! closes the last span. Our own events must also be destroyed before their context is.

use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::context::Context;
use crate::base::{Alarm, lock};

/// Whatever keeps the application's stream and context alive.
pub type Owner = Arc<dyn Any + Send + Sync>;

pub struct Retired {
    pub context: Option<Arc<Context>>,
    pub owner: Option<Owner>,
}

struct Queue {
    waiting: Vec<Retired>,
    releasers: Vec<Arc<Alarm>>,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { waiting: Vec::new(), releasers: Vec::new() });
static BORROWERS: AtomicUsize = AtomicUsize::new(0);

impl Retired {
    /// With no telemetry running there is no thread of ours, and this releases at once.
    pub fn release_soon(self) {
        let mut queue = lock(&QUEUE);
        if let Some(releaser) = queue.releasers.first() {
            releaser.ring();
            queue.waiting.push(self);
        } else {
            drop(queue);
            self.release();
        }
    }

    fn release(self) {
        if self.context.as_ref().is_some_and(|context| context.origin.is_inherited()) {
            return std::mem::forget(self);
        }
        let _relaxed = self.context.as_ref().map(|context| context.driver.relax());
        drop(self.context);
        drop(self.owner);
    }
}

/// Marks the time for which a sampler holds streams that the application may have dropped.
pub struct Borrow(());

impl Borrow {
    pub fn begin() -> Self {
        BORROWERS.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for Borrow {
    fn drop(&mut self) {
        BORROWERS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// A thread's undertaking to release retired streams whenever its alarm rings.
pub struct Releaser(Arc<Alarm>);

impl Releaser {
    pub fn new(alarm: Arc<Alarm>) -> Self {
        lock(&QUEUE).releasers.push(alarm.clone());
        Self(alarm)
    }

    /// Returns whether every stream that was dropped before this call is now certainly released.
    pub fn release_retired(&self) -> bool {
        let complete = BORROWERS.load(Ordering::SeqCst) == 0;
        let waiting = std::mem::take(&mut lock(&QUEUE).waiting);
        waiting.into_iter().for_each(Retired::release);
        complete
    }
}

impl Drop for Releaser {
    fn drop(&mut self) {
        lock(&QUEUE).releasers.retain(|alarm| !Arc::ptr_eq(alarm, &self.0));
        self.release_retired();
    }
}

#[cfg(unix)]
pub(super) struct Locks(std::sync::MutexGuard<'static, Queue>);

#[cfg(unix)]
impl Locks {
    pub fn take() -> Self {
        Self(lock(&QUEUE))
    }

    pub fn release_in_child(mut self) {
        self.0.releasers.clear();
        std::mem::forget(std::mem::take(&mut self.0.waiting));
        BORROWERS.store(0, Ordering::SeqCst);
    }
}
