//! The run's time, which stands still while recording is paused.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::analysis::{Interval, Union};
use crate::base::lock;

/// Far more than there can be while a step waits for the device.
const PAUSES_KEPT: usize = 1024;

pub struct RunClock {
    started: Instant,
    state: Mutex<State>,
    /// A copy that every span can read without the lock.
    is_paused: AtomicBool,
}

struct State {
    elapsed_before: Duration,
    running_since: Option<Instant>,
    last_reset: Duration,
    /// These are in wall time. One that has not ended yet lasts for ever.
    pauses: VecDeque<Interval>,
}

impl State {
    fn now(&self) -> Duration {
        self.elapsed_before + self.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl RunClock {
    pub fn start() -> Self {
        let (started, (elapsed_before, last_reset, pauses)) = (Instant::now(), Default::default());
        let state = State { elapsed_before, running_since: Some(started), last_reset, pauses };
        Self { started, state: Mutex::new(state), is_paused: AtomicBool::new(false) }
    }

    /// The seconds since telemetry started, with the pauses.
    pub fn wall_time(&self) -> f64 {
        self.wall_time_at(Instant::now())
    }

    pub fn wall_time_at(&self, moment: Instant) -> f64 {
        moment.saturating_duration_since(self.started).as_secs_f64()
    }

    pub fn moment_at(&self, wall_time: f64) -> Instant {
        self.started + Duration::try_from_secs_f64(wall_time).unwrap_or_default()
    }

    /// The pauses that had not ended by this wall time.
    pub fn pauses_since(&self, moment: f64) -> Union {
        lock(&self.state).pauses.iter().rev().take_while(|p| p.end > moment).cloned().collect()
    }

    /// In seconds. A reset does not turn it back.
    pub fn now(&self) -> f64 {
        lock(&self.state).now().as_secs_f64()
    }

    pub fn since_reset(&self) -> f64 {
        let state = lock(&self.state);
        state.now().saturating_sub(state.last_reset).as_secs_f64()
    }

    pub fn reset(&self) {
        let mut state = lock(&self.state);
        state.last_reset = state.now();
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Relaxed)
    }

    pub fn set_paused(&self, paused: bool) {
        let mut state = lock(&self.state);
        if paused == state.running_since.is_none() {
            return;
        }
        if paused {
            if state.pauses.len() == PAUSES_KEPT {
                state.pauses.pop_front();
            }
            state.pauses.push_back(self.wall_time()..f64::INFINITY);
        } else if let Some(pause) = state.pauses.back_mut() {
            pause.end = self.wall_time();
        }
        (state.elapsed_before, state.running_since) = (state.now(), (!paused).then(Instant::now));
        self.is_paused.store(paused, Ordering::Relaxed);
    }
}
