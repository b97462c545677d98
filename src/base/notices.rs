//! Warnings about telemetry itself, each given once.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::{Arc, Mutex, OnceLock};

use tracing::dispatcher::{self, Dispatch, WeakDispatch};

use super::names::TARGET;
use super::{Alarm, lock};

/// Collects warnings from any thread and logs them later. Most arise inside a subscriber
/// callback, where `tracing` drops events and other layers may hold locks.
pub struct Notices {
    state: Mutex<State>,
    courier: Arc<Alarm>,
    subscriber: OnceLock<WeakDispatch>,
}

#[derive(Default)]
struct State {
    causes: HashSet<(&'static str, &'static str)>,
    undelivered: Vec<String>,
}

impl Notices {
    /// `courier` wakes the thread that calls [`Self::deliver`].
    pub fn new(courier: Arc<Alarm>) -> Self {
        Self { state: Mutex::default(), courier, subscriber: OnceLock::new() }
    }

    pub fn deliver_to(&self, subscriber: &Dispatch) {
        self.subscriber.get_or_init(|| subscriber.downgrade());
        self.courier.ring();
    }

    /// Queues `message`, unless this topic has already reported this cause.
    pub fn once(&self, topic: &'static str, cause: &'static str, message: impl Display) {
        let mut state = lock(&self.state);
        if state.causes.insert((topic, cause)) {
            state.undelivered.push(message.to_string());
            self.courier.ring();
        }
    }

    /// Logs what is queued. Never call it from a subscriber callback.
    pub fn deliver(&self) {
        if lock(&self.state).undelivered.is_empty() {
            return;
        }
        let Some(subscriber) = self.subscriber.get().and_then(WeakDispatch::upgrade) else {
            return;
        };
        let messages = std::mem::take(&mut lock(&self.state).undelivered);
        dispatcher::with_default(&subscriber, || {
            for message in messages {
                tracing::warn!(target: TARGET, parent: None, "{message}");
            }
        });
    }
}
