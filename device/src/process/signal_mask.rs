//! Keeps the application's signals away from our threads.
//!
//! A program that waits for a signal, with `sigwait` or `signalfd`, blocks it on its own threads.
//! The kernel would then pick one of ours, where the default action kills the process. Likewise a
//! write of ours to a closed socket, or past the limit on a file's size, must only fail.

/// Runs `start`, whose new threads inherit a mask that blocks those signals. Faults and profilers'
/// signals are left alone, since they are about the thread that gets them.
#[cfg(unix)]
pub fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    use libc::*;
    use std::ptr::null_mut;

    struct Restore(sigset_t);

    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the set is the one that this thread had before.
            unsafe { pthread_sigmask(SIG_SETMASK, &self.0, null_mut()) };
        }
    }

    let endings = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
    let notifications = [SIGALRM, SIGCHLD, SIGUSR1, SIGUSR2, SIGWINCH, SIGXCPU];
    let failed_writes = [SIGPIPE, SIGXFSZ];
    // SAFETY: all zeros is a valid `sigset_t`, and every pointer is to a live local.
    let _restore = unsafe {
        let (mut blocked, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        sigemptyset(&mut blocked);
        for signal in endings.into_iter().chain(notifications).chain(failed_writes) {
            sigaddset(&mut blocked, signal);
        }
        pthread_sigmask(SIG_BLOCK, &blocked, &mut before);
        Restore(before)
    };
    start()
}

#[cfg(not(unix))]
pub fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    start()
}
