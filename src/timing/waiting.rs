//! Requests that have ended before their batch has its GPU time.
//!
//! The resolver comes for them. A batch that closes on an application thread cannot send them on
//! itself, since that may block.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::timer::Timer;
use crate::base::{Notices, lock};

pub struct WaitingRequests {
    state: Mutex<State>,
    /// Apart from the arrivals, so that going through them holds up no application thread.
    waiting: Mutex<Vec<(Arc<Timer>, Instant)>>,
    limit: usize,
}

#[derive(Default)]
struct State {
    arrivals: Vec<(Arc<Timer>, Instant)>,
    count: usize,
    is_closed: bool,
}

impl WaitingRequests {
    pub fn new(limit: usize) -> Self {
        Self { state: Mutex::default(), waiting: Mutex::default(), limit }
    }

    /// Returns false if the request has to go without its share.
    pub fn admit(&self, request: &Arc<Timer>, notices: &Notices) -> bool {
        let mut state = lock(&self.state);
        if state.count >= self.limit {
            let message = format_args!(
                "requests have no share of GPU time: {} are already waiting for their batches",
                self.limit
            );
            notices.once("batches", "overflow", message);
            return false;
        }
        if !state.is_closed {
            state.arrivals.push((request.clone(), Instant::now()));
            state.count += 1;
        }
        !state.is_closed
    }

    /// Sends on those that have their share, and those that have waited for `patience`.
    pub fn release(&self, patience: Duration) {
        let mut waiting = lock(&self.waiting);
        waiting.append(&mut lock(&self.state).arrivals);
        let (now, mut released) = (Instant::now(), 0);
        let is_due = |(request, since): &mut (Arc<Timer>, Instant)| {
            now - *since >= patience || request.has_its_share()
        };
        for (request, _) in waiting.extract_if(.., is_due) {
            request.settle_share();
            released += 1;
        }
        lock(&self.state).count -= released;
    }

    pub fn count(&self) -> usize {
        lock(&self.state).count
    }

    pub fn close(&self) {
        lock(&self.state).is_closed = true;
    }
}
