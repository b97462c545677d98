//! Wakes a sleeping thread early. `tests/loom.rs` checks this file.

use std::time::Duration;

use super::sync::{Condvar, Deadline, Mutex, lock};

/// A ring that comes before the sleep is not lost.
#[derive(Default)]
pub struct Alarm {
    rung: Mutex<bool>,
    changed: Condvar,
}

impl Alarm {
    pub fn ring(&self) {
        *lock(&self.rung) = true;
        self.changed.notify_one();
    }

    /// Returns whether it was woken.
    pub fn sleep(&self, at_most: Duration) -> bool {
        let (mut rung, _) = Deadline::after(at_most).wait(&self.changed, lock(&self.rung), |r| *r);
        std::mem::take(&mut *rung)
    }
}
