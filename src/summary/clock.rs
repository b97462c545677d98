//! The run's time, which stands still while recording is paused.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::base::lock;

pub struct RunClock {
    state: Mutex<State>,
    /// A copy that every span can read without the lock.
    is_paused: AtomicBool,
}

struct State {
    banked: Duration,
    running_since: Option<Instant>,
    last_reset: Duration,
}

impl State {
    fn now(&self) -> Duration {
        self.banked + self.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl RunClock {
    pub fn start() -> Self {
        let (banked, last_reset) = (Duration::ZERO, Duration::ZERO);
        let state = State { banked, running_since: Some(Instant::now()), last_reset };
        Self { state: Mutex::new(state), is_paused: AtomicBool::new(false) }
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
        (state.banked, state.running_since) = (state.now(), (!paused).then(Instant::now));
        self.is_paused.store(paused, Ordering::Relaxed);
    }
}
