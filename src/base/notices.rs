//! Warnings about telemetry itself, each given once.

use std::collections::HashSet;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

use tracing::dispatcher::{self, Dispatch, WeakDispatch};
use tracing::level_filters::LevelFilter;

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
    /// With their topics.
    undelivered: Vec<(&'static str, String)>,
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
            state.undelivered.push((topic, message.to_string()));
            self.courier.ring();
        }
    }

    /// Logs what is queued. Never call it from a subscriber callback.
    pub fn deliver(&self) {
        // We hear of a subscriber just before `tracing` turns its levels on.
        if lock(&self.state).undelivered.is_empty() || LevelFilter::current() < LevelFilter::WARN {
            return;
        }
        self.with_subscriber(|| {
            let messages = std::mem::take(&mut lock(&self.state).undelivered);
            for (topic, message) in messages {
                // What export says of itself must not be more to export.
                let is_about_export = ["traces", "metrics", "logs"].contains(&topic);
                let _quiet =
                    is_about_export.then(opentelemetry::Context::enter_telemetry_suppressed_scope);
                tracing::warn!(target: TARGET, parent: None, "{message}");
            }
        });
    }

    /// Runs `work` under the subscriber that has our layer, which on our own threads need not be
    /// the default one. `None` if there is no such subscriber.
    pub fn with_subscriber<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        Some(dispatcher::with_default(&self.subscriber.get()?.upgrade()?, work))
    }

    /// Runs the application's callback. If it panics, that costs its result and one warning.
    pub fn survive<T>(
        &self,
        kind: &'static str,
        name: &str,
        call: impl FnOnce() -> T,
    ) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(call)).ok();
        if result.is_none() {
            self.once("panic", kind, format_args!("the {kind} {name:?} panicked"));
        }
        result
    }
}
