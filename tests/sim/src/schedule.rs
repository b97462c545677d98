//! When each piece of queued work finishes.

use std::sync::{Arc, OnceLock};

use crate::clock::{HostTime, now};

/// The time at which something finishes. It is unknown while anything before it is held.
#[derive(Clone)]
pub struct Finish(Arc<OnceLock<HostTime>>);

impl Finish {
    pub fn already() -> Self {
        Self(Arc::new(OnceLock::from(0)))
    }

    pub fn time(&self) -> Option<HostTime> {
        self.0.get().copied()
    }

    pub fn has_passed(&self) -> bool {
        self.time().is_some_and(|time| time <= now())
    }
}

struct Work {
    earliest: HostTime,
    after: Vec<Finish>,
    length: u64,
    finish: Finish,
}

impl Work {
    fn try_schedule(&self) -> Option<()> {
        let later = |start: HostTime, other: &Finish| Some(start.max(other.time()?));
        let start = self.after.iter().try_fold(self.earliest, later)?;
        self.finish.0.set(start + self.length).ok()
    }
}

#[derive(Default)]
pub struct Schedule {
    holds: Vec<Finish>,
    /// In order of submission, so each depends only on those before it.
    behind_holds: Vec<Work>,
}

impl Schedule {
    pub fn add(&mut self, earliest: HostTime, after: Vec<Finish>, length: u64) -> Finish {
        let finish = Finish(Arc::default());
        let work = Work { earliest, after, length, finish: finish.clone() };
        if work.try_schedule().is_none() {
            self.behind_holds.push(work);
        }
        finish
    }

    /// Something that finishes only at [`Self::release`].
    pub fn hold(&mut self) -> Finish {
        self.holds.push_mut(Finish(Arc::default())).clone()
    }

    pub fn release(&mut self) {
        for hold in self.holds.drain(..) {
            hold.0.get_or_init(now);
        }
        self.behind_holds.retain(|work| work.try_schedule().is_none());
    }
}
