//! Delivers what telemetry has when the process ends without dropping the guard: by `exit`, or by
//! a signal (`signals.rs`).
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::LONGEST_ENDING;
#[cfg(target_os = "linux")]
use super::signals::{Listener, die_if_signalled};
use crate::base::{Deadline, Error, JobThread, Worker, lock};
use crate::device::{CALLS_END_WITHIN, before_exit};
#[cfg(not(target_os = "linux"))]
use no_signals::{Listener, die_if_signalled};

/// The exit handler needs the rest of the time, to wait for our calls to the drivers.
const DELIVER_WITHIN: Duration = LONGEST_ENDING.saturating_sub(CALLS_END_WITHIN);

/// A running telemetry.
pub trait Deliver: Send + Sync {
    /// Exports what it has and stops, since the process is ending.
    fn finish(&self, deadline: Deadline);
    /// Exports what it has and carries on.
    fn flush(&self, deadline: Deadline);
}

struct Watched {
    /// Each with whether it wants the signals.
    all: Vec<(Arc<dyn Deliver>, bool)>,
    /// This thread delivers at `exit`. The thread that calls `exit` can do no more than wake it: its
    /// thread-locals are gone by then, and it may be in a signal handler that interrupted `malloc`.
    standby: Option<Arc<JobThread>>,
    listener: Option<Listener>,
}

static IS_EXIT_WAITING: AtomicBool = AtomicBool::new(false);
static WATCHED: Mutex<Watched> = Mutex::new(Watched::NONE);

impl Watched {
    const NONE: Self = Self { all: Vec::new(), standby: None, listener: None };
}

/// From now until [`stop_watching`], the end of the process waits for `telemetry`.
pub fn watch_for_ending(telemetry: Arc<dyn Deliver>, wants_signals: bool) -> Result<(), Error> {
    before_exit(await_standby);
    let mut watched = lock(&WATCHED);
    if watched.standby.is_none() {
        let standby = Arc::<JobThread>::default();
        standby.start("tgpu-exit", || {
            if IS_EXIT_WAITING.load(Ordering::SeqCst) {
                deliver_all(true);
                IS_EXIT_WAITING.store(false, Ordering::SeqCst);
            }
            None
        })?;
        watched.standby = Some(standby);
    }
    if wants_signals && watched.listener.is_none() {
        watched.listener = Some(Listener::start(deliver_all)?);
    }
    watched.all.push((telemetry, wants_signals));
    Ok(())
}

pub fn stop_watching(telemetry: &dyn Deliver, deadline: Deadline) {
    let mut watched = lock(&WATCHED);
    watched.all.retain(|(other, _)| !std::ptr::addr_eq(&**other, telemetry));
    let is_wanted = watched.all.iter().any(|(_, wants_signals)| *wants_signals);
    let listener = watched.listener.take_if(|_| !is_wanted);
    let is_empty = watched.all.is_empty();
    let standby = watched.standby.take_if(|_| is_empty);
    drop(watched);
    if let Some(standby) = standby {
        standby.stop(deadline);
    }
    if let Some(listener) = listener {
        listener.stop(deadline);
    }
}

/// It allocates nothing, and waits for no lock beyond its deadline.
fn await_standby() {
    let deadline = Deadline::after(DELIVER_WITHIN);
    let wake = |watched: std::sync::MutexGuard<'_, Watched>| {
        if let Some(standby) = &watched.standby {
            IS_EXIT_WAITING.store(true, Ordering::SeqCst);
            standby.wake();
        }
    };
    deadline.poll(|| WATCHED.try_lock().map(wake).is_ok());
    deadline.poll(|| !IS_EXIT_WAITING.load(Ordering::SeqCst));
    die_if_signalled();
}

/// Each gets a thread, which is left behind if it is late.
fn deliver_all(is_final: bool) {
    let deadline = Deadline::after(DELIVER_WITHIN);
    let start = |(telemetry, _): (Arc<dyn Deliver>, bool)| {
        let deliver = move || match is_final {
            true => telemetry.finish(deadline),
            false => telemetry.flush(deadline),
        };
        Worker::spawn("tgpu-flush", deliver).ok()
    };
    let all = lock(&WATCHED).all.clone();
    for worker in Vec::from_iter(all.into_iter().filter_map(start)) {
        worker.join(deadline);
    }
}

/// Takes this file's global lock, and returns what the child of a `fork` calls to release it.
pub(super) fn lock_for_fork() -> impl FnOnce() {
    let mut watched = lock(&WATCHED);
    // Dropping what the child has inherited would stop threads that are not there.
    move || std::mem::forget(std::mem::replace(&mut *watched, Watched::NONE))
}

/// Signals are taken only on Linux.
#[cfg(not(target_os = "linux"))]
mod no_signals {
    use crate::base::{Deadline, Error};

    pub struct Listener;

    impl Listener {
        pub fn start(_: fn(bool)) -> Result<Self, Error> {
            Ok(Self)
        }

        pub fn stop(self, _: Deadline) {}
    }

    pub fn die_if_signalled() {}
}
