//! The contexts that have streams, each with its poller.
//!
//! They are global because a `Stream` may be made before telemetry starts, and is the same stream
//! for every telemetry in the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::thread::Poller;
use crate::cuda::context::Context;
use crate::process::{Alarm, lock, register_exit_handler};

struct Pollers {
    all: Vec<Weak<Poller>>,
    /// How many telemetries are running. The pollers have threads only while any is.
    users: usize,
    has_had_a_user: bool,
    watchers: Vec<Weak<Alarm>>,
}

static POLLERS: Mutex<Pollers> = Mutex::new(Pollers::NONE);

static HAS_HAD_SEVERAL_DEVICES: AtomicBool = AtomicBool::new(false);

impl Pollers {
    const NONE: Self =
        Self { all: Vec::new(), users: 0, has_had_a_user: false, watchers: Vec::new() };

    fn live(&self) -> impl Iterator<Item = Arc<Poller>> {
        self.all.iter().filter_map(Weak::upgrade)
    }
}

/// Counts one more stream of `context`, and returns the poller that all its streams share.
pub fn add_stream(context: Context) -> Arc<Poller> {
    let mut pollers = lock(&POLLERS);
    let known = pollers.live().find(|known| known.context.raw == context.raw && known.add_stream());
    if let Some(known) = known {
        return known;
    }
    if pollers.live().any(|known| known.context.device.number() != context.device.number()) {
        HAS_HAD_SEVERAL_DEVICES.store(true, Ordering::Relaxed);
    }
    let poller = Poller::new(context);
    poller.add_stream();
    if pollers.users > 0 {
        poller.start();
    }
    pollers.all.retain(|known| known.strong_count() > 0);
    pollers.all.push(Arc::downgrade(&poller));
    let watchers = Vec::from_iter(pollers.watchers.iter().filter_map(Weak::upgrade));
    drop(pollers);
    register_exit_handler();
    poller.context.hold_pool_if_wanted();
    watchers.iter().for_each(|alarm| alarm.ring());
    poller
}

/// Whether two devices have ever had streams at the same time.
pub fn has_had_several_devices() -> bool {
    HAS_HAD_SEVERAL_DEVICES.load(Ordering::Relaxed)
}

pub fn add_user() {
    let mut pollers = lock(&POLLERS);
    pollers.users += 1;
    pollers.has_had_a_user = true;
    pollers.live().for_each(|poller| poller.start());
}

pub fn remove_user() {
    let mut pollers = lock(&POLLERS);
    pollers.users -= 1;
    if pollers.users == 0 {
        pollers.live().for_each(|poller| poller.stop());
    }
}

pub fn has_users() -> bool {
    lock(&POLLERS).users > 0
}

pub fn has_had_a_user() -> bool {
    lock(&POLLERS).has_had_a_user
}

pub fn all() -> Vec<Arc<Poller>> {
    lock(&POLLERS).live().collect()
}

/// Has every poller that holds entries look at them now, since someone is waiting.
pub fn hurry_pollers() {
    all().iter().for_each(|poller| poller.hurry());
}

/// The contexts that have a live stream, oldest first.
pub fn contexts_in_use() -> Vec<Arc<Context>> {
    all().iter().filter(|poller| poller.has_streams()).map(|p| p.context.clone()).collect()
}

/// The oldest context in use on each device.
pub fn one_context_per_device() -> Vec<Arc<Context>> {
    let mut chosen: Vec<Arc<Context>> = Vec::new();
    for context in contexts_in_use() {
        if chosen.iter().all(|other| other.device.number() != context.device.number()) {
            chosen.push(context);
        }
    }
    chosen
}

/// Rings `alarm` whenever the first stream of a context is wrapped.
pub fn on_new_context(alarm: &Arc<Alarm>) {
    let watchers = &mut lock(&POLLERS).watchers;
    watchers.retain(|alarm| alarm.strong_count() > 0);
    watchers.push(Arc::downgrade(alarm));
}

/// Takes this file's global lock, and returns what the child of a `fork` calls to release it.
#[cfg(unix)]
pub fn lock_for_fork() -> Box<dyn FnOnce()> {
    let mut pollers = lock(&POLLERS);
    Box::new(move || *pollers = Pollers::NONE)
}
