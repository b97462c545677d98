//! Warnings about telemetry itself, which any thread raises and a thread of their own logs.
//!
//! Most arise inside a subscriber callback, where `tracing` drops events, or on a thread that must
//! not wait. Logging runs the application's layers, and can wait for standard error for ever.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashSet;
use std::fmt::Display;
use std::io::{Write, stderr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use tracing::dispatcher::{self, Dispatch, WeakDispatch};
use tracing::level_filters::LevelFilter;

use super::error::Error;
use super::names::TARGET;
use super::queue::{Queue, Weigh};
use super::{Deadline, lock};

/// A console that takes longer than this is stuck, and nobody waits for it.
const PATIENCE: Duration = Duration::from_secs(1);
/// We hear of a subscriber just before `tracing` turns its levels on, so we look again this soon.
const RETRY: Duration = Duration::from_millis(250);

type Warning = Box<dyn FnOnce() + Send>;

impl Weigh for Warning {}

pub struct Notices {
    /// The topics and causes that have had their warning.
    causes: Mutex<HashSet<(&'static str, Cow<'static, str>)>>,
    waiting: Queue<Warning>,
    /// With when we heard of it.
    subscriber: OnceLock<(WeakDispatch, Instant)>,
}

impl Default for Notices {
    fn default() -> Self {
        Self {
            causes: Mutex::default(),
            waiting: Queue::without_limits(1),
            subscriber: OnceLock::new(),
        }
    }
}

impl Notices {
    pub fn start(self: &Arc<Self>) -> Result<(), Error> {
        let own = self.clone();
        self.waiting.start("tgpu-warnings", move || own.log_waiting())
    }

    pub fn deliver_to(&self, subscriber: &Dispatch) {
        self.subscriber.get_or_init(|| (subscriber.downgrade(), Instant::now()));
        self.waiting.wake();
    }

    pub fn has_subscriber(&self) -> bool {
        self.subscriber.get().is_some()
    }

    /// Queues `message`, unless this topic has already reported this cause.
    pub fn once(
        &self,
        topic: &'static str,
        cause: impl Into<Cow<'static, str>>,
        message: impl Display,
    ) {
        if !lock(&self.causes).insert((topic, cause.into())) {
            return;
        }
        let message = message.to_string();
        self.waiting.push(Box::new(move || {
            // What export says of itself must not be more to export.
            let is_about_export = ["traces", "metrics", "logs"].contains(&topic);
            let _quiet =
                is_about_export.then(opentelemetry::Context::enter_telemetry_suppressed_scope);
            let is_logged = Cell::new(false);
            let text = || {
                is_logged.set(true);
                &message
            };
            tracing::warn!(target: TARGET, parent: None, "{}", text());
            // The filter that hides our spans is likely to hide our warnings too.
            if topic == "set-up" && !is_logged.get() {
                warn_on_standard_error(&message);
            }
        }));
    }

    /// Says, once for each variable, that we go on as if it were not set.
    pub fn ignore(&self, error: &Error) {
        if let Error::Setting { name, value, remedy } = error {
            self.once(
                "settings",
                name.clone(),
                format_args!("{name}={value:?} is ignored: {remedy}"),
            );
        }
    }

    /// Queues a warning that may come again. Returns false, for the caller to try later, if there
    /// is no subscriber yet or too many warnings are waiting.
    pub fn repeatable(&self, warn: impl FnOnce() + Send + 'static) -> bool {
        const MAX_WAITING: usize = 256;
        self.has_subscriber()
            && self.waiting.count() < MAX_WAITING
            && self.waiting.push(Box::new(warn))
    }

    fn log_waiting(&self) -> Option<Duration> {
        if self.waiting.count() == 0 {
            return None;
        }
        let is_new = self.subscriber.get()?.1.elapsed() < PATIENCE;
        self.with_subscriber(|| {
            if is_new && LevelFilter::current() == LevelFilter::OFF {
                return Some(RETRY);
            }
            // A layer that panics at one warning may well take the next.
            self.waiting.take_all(|warn| _ = catch_unwind(AssertUnwindSafe(warn)));
            None
        })?
    }

    /// Waits for the warnings so far to be logged, unless the console is stuck.
    pub fn flush(&self, deadline: Deadline) {
        self.waiting.flush(self.patiently(deadline));
    }

    pub fn stop(&self, deadline: Deadline) {
        self.waiting.stop(self.patiently(deadline));
    }

    fn patiently(&self, deadline: Deadline) -> Deadline {
        deadline.within(PATIENCE.saturating_sub(self.waiting.busy_for()))
    }

    /// Runs `work` under the subscriber that has our layer, which on our own threads need not be
    /// the default one. Returns `None` if there is no such subscriber.
    pub fn with_subscriber<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        Some(dispatcher::with_default(&self.subscriber.get()?.0.upgrade()?, work))
    }

    /// Runs the application's callback. If it panics, that costs its result and one warning.
    pub fn catch_panic<T>(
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

/// This is for a warning about the subscriber itself. It can block, so only our threads call it.
pub fn warn_on_standard_error(message: &str) {
    _ = writeln!(stderr(), "WARN {TARGET}: {message}");
}
