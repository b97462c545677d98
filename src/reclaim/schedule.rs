//! The reclaims that no caller starts: on the timer, and at shutdown.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Reason, Reclaimer};
use crate::base::{Alarm, Deadline, Error, Worker, finish_by, lock};
use crate::device::PoolHold;

const REGROWTH_WITHIN: Duration = Duration::from_secs(1);

pub struct Schedule {
    reclaimer: Arc<Reclaimer>,
    stop: Arc<Alarm>,
    running: Mutex<(Option<Worker>, Option<PoolHold>)>,
}

impl Reclaimer {
    fn reclaim_in_background(&self, reason: Reason) {
        self.notices.with_subscriber(|| self.reclaim(reason, None));
    }
}

impl Schedule {
    pub fn start(reclaimer: Arc<Reclaimer>) -> Result<Self, Error> {
        let (stop, options) = (Arc::<Alarm>::default(), reclaimer.options);
        let on_the_timer = {
            let (reclaimer, stop) = (reclaimer.clone(), stop.clone());
            move || {
                let soon = options.interval.min(REGROWTH_WITHIN);
                while !stop.sleep(soon) {
                    reclaimer.look_for_regrowth();
                    if stop.sleep(options.interval - soon) {
                        return;
                    }
                    reclaimer.reclaim_in_background(Reason::Interval);
                }
            }
        };
        let timer =
            (!options.interval.is_zero()).then(|| Worker::spawn("tgpu-reclaim", on_the_timer));
        let timer = timer.transpose().map_err(Error::Thread)?;
        let running = Mutex::new((timer, options.holds_memory.then(PoolHold::begin)));
        Ok(Self { reclaimer, stop, running })
    }

    /// Lets no reclaim begin from now on. The memory is about to be freed anyway, and a hook may
    /// need a lock that the exiting thread holds.
    pub fn abandon(&self) {
        self.reclaimer.is_process_ending.store(true, Ordering::Relaxed);
        self.stop.ring();
    }

    /// Stops the timer, ends the hold and reclaims once more. That is done on another thread,
    /// because a hook or the driver may hang.
    pub fn finish(&self, has_stepped: bool, deadline: Deadline) {
        self.stop.ring();
        let (timer, hold) = std::mem::take(&mut *lock(&self.running));
        let (reclaimer, options) = (self.reclaimer.clone(), self.reclaimer.options);
        let is_periodic = timer.is_some() || (has_stepped && options.steps_between() > 0);
        let is_due = options.at_shutdown.unwrap_or(is_periodic) && !std::thread::panicking();
        finish_by(deadline, move || {
            drop(hold);
            let timer_is_stuck = timer.is_some_and(|timer| timer.join(deadline).is_none());
            if is_due && !timer_is_stuck {
                reclaimer.reclaim_in_background(Reason::Shutdown);
            }
            reclaimer.clear_hooks();
        });
    }
}

impl Drop for Schedule {
    fn drop(&mut self) {
        self.stop.ring();
    }
}
