//! Requests that have ended before their batch has its GPU time.
//!
//! The resolver comes for them. A batch that closes on an application thread cannot send them on
//! itself, since that may block.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::timer::Timer;
use crate::base::{Notices, lock};

pub struct WaitingRequests {
    state: Mutex<State>,
    limit: usize,
}

#[derive(Default)]
struct State {
    waiting: Vec<(Arc<Timer>, Instant)>,
    is_closed: bool,
}

impl WaitingRequests {
    pub fn new(limit: usize) -> Self {
        Self { state: Mutex::default(), limit }
    }

    /// Returns false if the request has to go without its share.
    pub fn admit(&self, request: &Arc<Timer>, notices: &Notices) -> bool {
        let mut state = lock(&self.state);
        if state.waiting.len() >= self.limit {
            let message = format_args!(
                "requests have no share of GPU time: {} are already waiting for their batches",
                self.limit
            );
            notices.once("batches", "overflow", message);
            return false;
        }
        if !state.is_closed {
            state.waiting.push((request.clone(), Instant::now()));
        }
        !state.is_closed
    }

    /// Sends on those that have their share, and those that have waited for `patience`.
    pub fn release(&self, patience: Duration) {
        // A copy, because `admit` is called with a timer's lock held.
        let waiting = lock(&self.state).waiting.clone();
        let is_due = |(request, since): &(Arc<Timer>, Instant)| {
            since.elapsed() >= patience || request.has_its_share()
        };
        let due: Vec<_> = waiting.into_iter().filter(is_due).map(|(request, _)| request).collect();
        due.iter().for_each(|request| request.settle_share());
        let settled: HashSet<_> = due.iter().map(Arc::as_ptr).collect();
        lock(&self.state).waiting.retain(|(request, _)| !settled.contains(&Arc::as_ptr(request)));
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.state).waiting.is_empty()
    }

    pub fn close(&self) {
        lock(&self.state).is_closed = true;
    }
}
