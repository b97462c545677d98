//! Holds back death by SIGTERM, SIGINT or SIGHUP until telemetry has been delivered.
//!
//! We take a signal only while its action is the default one, and the process still dies of it. The
//! handler only wakes a thread. It cannot stop the thread that it interrupts, which may hold a lock
//! that the delivery needs, so the program runs on until the delivery is over.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::mem::{MaybeUninit, zeroed};
use std::process;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::sync::{Arc, Once};
use std::time::Duration;

use libc::{SIG_DFL, SIG_IGN, SIGABRT, SIGHUP, SIGINT, SIGPIPE, SIGTERM, sighandler_t};

use super::LONGEST_ENDING;
use crate::base::{Alarm, Deadline, Error, Worker};

const SIGNALS: [c_int; 3] = [SIGTERM, SIGINT, SIGHUP];
/// Some libraries install their handler only if the signal is free, so start-up must find it free.
const TAKE_AFTER: Duration = Duration::from_secs(1);

/// The process in which a thread waits for the handler, or 0. A forked child has no such thread.
static LISTENING_IN: AtomicU32 = AtomicU32::new(0);
/// The first signal that came, or 0. Wrappers such as `timeout` send each one twice.
static RECEIVED: AtomicI32 = AtomicI32::new(0);
static WAKE: Semaphore = Semaphore(UnsafeCell::new(MaybeUninit::zeroed()));

/// Posting to a semaphore is one of the few things that a signal handler may do.
struct Semaphore(UnsafeCell<MaybeUninit<libc::sem_t>>);

// SAFETY: it is only ever passed to the `sem_*` functions, which are made for many threads.
unsafe impl Sync for Semaphore {}

impl Semaphore {
    fn raw(&self) -> *mut libc::sem_t {
        self.0.get().cast()
    }

    fn post(&self) {
        // SAFETY: `Listener::start` has initialised it, before any handler or listener existed.
        unsafe { libc::sem_post(self.raw()) };
    }

    /// It may also return for no reason.
    fn wait(&self) {
        // SAFETY: as for `post`.
        unsafe { libc::sem_wait(self.raw()) };
    }
}

/// The thread that takes the signals, and delivers telemetry when one comes.
pub struct Listener {
    stop: Arc<Alarm>,
    worker: Worker,
}

impl Listener {
    /// `deliver` is told whether the process is about to die.
    pub fn start(deliver: fn(bool)) -> Result<Self, Error> {
        static INITIALISED: Once = Once::new();
        // SAFETY: nothing has used the semaphore yet, and it never moves.
        INITIALISED.call_once(|| _ = unsafe { libc::sem_init(WAKE.raw(), 0, 0) });
        let stop = Arc::<Alarm>::default();
        let own = stop.clone();
        let worker = Worker::spawn("tgpu-signals", move || listen(&own, deliver));
        Ok(Self { stop, worker: worker.map_err(Error::Thread)? })
    }

    /// Gives the signals back.
    pub fn stop(self, deadline: Deadline) {
        self.stop.ring();
        WAKE.post();
        self.worker.join(deadline);
    }
}

fn listen(stop: &Alarm, deliver: fn(bool)) {
    if stop.sleep(TAKE_AFTER) {
        return;
    }
    // A forked child may have inherited its parent's.
    RECEIVED.store(0, SeqCst);
    LISTENING_IN.store(process::id(), SeqCst);
    SIGNALS.into_iter().for_each(|signal| replace_handler(signal, SIG_DFL, our_handler()));
    while !stop.sleep(Duration::ZERO) {
        WAKE.wait();
        if RECEIVED.load(SeqCst) != 0 {
            deliver(can_die_of_signal());
            die_if_signalled();
            RECEIVED.store(0, SeqCst);
        }
    }
    SIGNALS.into_iter().for_each(|signal| replace_handler(signal, our_handler(), SIG_DFL));
    LISTENING_IN.store(0, SeqCst);
    die_if_signalled();
}

/// The kernel spares the first process of a container every signal that has the default action.
fn can_die_of_signal() -> bool {
    process::id() != 1
}

/// Ends the process, if a signal would have done so by now without us.
pub fn die_if_signalled() {
    match RECEIVED.load(SeqCst) {
        0 => {}
        signal => die_of(signal),
    }
}

fn our_handler() -> sighandler_t {
    on_signal as extern "C" fn(c_int) as sighandler_t
}

/// All that it calls is async-signal-safe, and none of that fails and so changes `errno`.
extern "C" fn on_signal(signal: c_int) {
    // A handler that the program installed later has called us, and the ending is up to that one.
    if action_of(signal).sa_sigaction != our_handler() {
        return;
    }
    let is_heard = || LISTENING_IN.load(SeqCst) == process::id();
    if is_heard() {
        _ = RECEIVED.compare_exchange(0, signal, SeqCst, SeqCst);
        WAKE.post();
        if can_die_of_signal() {
            forestall_other_deaths();
        }
    }
    // This is asked again, since the listener may have stopped meanwhile.
    if !is_heard() {
        die_of(signal);
    }
}

/// The program would be dead by now without us, so nothing else may end it meanwhile. Above all,
/// Ctrl-C also ends the reader in `train | tee log`, and the next `println!` would panic or abort.
fn forestall_other_deaths() {
    extern "C" fn await_death(_: c_int) {
        std::thread::sleep(LONGEST_ENDING);
        die_if_signalled();
    }
    let handler = await_death as extern "C" fn(c_int) as sighandler_t;
    for (signal, old) in [(SIGPIPE, SIG_IGN), (SIGPIPE, SIG_DFL), (SIGABRT, SIG_DFL)] {
        replace_handler(signal, old, handler);
    }
}

fn die_of(signal: c_int) {
    if !can_die_of_signal() {
        return;
    }
    // SAFETY: all zeros is a valid `sigset_t`, and every pointer is to a live local.
    unsafe {
        libc::signal(signal, SIG_DFL);
        let mut only = zeroed();
        libc::sigemptyset(&mut only);
        libc::sigaddset(&mut only, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, null_mut());
        libc::raise(signal);
    }
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action this call only reads.
    unsafe {
        let mut action = zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    }
}

/// Does nothing unless the signal's handler is `old`.
fn replace_handler(signal: c_int, old: sighandler_t, new: sighandler_t) {
    let mut action = action_of(signal);
    if action.sa_sigaction != old {
        return;
    }
    action.sa_sigaction = new;
    // Go's runtime, if the process has it, needs every handler to use the alternate stack.
    action.sa_flags = libc::SA_RESTART | libc::SA_ONSTACK;
    let mut displaced = action;
    // SAFETY: the handler is the default action or one of this file's, and the pointers are to live locals.
    unsafe {
        libc::sigaction(signal, &action, &mut displaced);
        if displaced.sa_sigaction != old {
            // The program installed its own between our two calls.
            libc::sigaction(signal, &displaced, null_mut());
        }
    }
}
