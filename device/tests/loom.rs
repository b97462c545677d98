//! Every interleaving of the synchronisation that we wrote, on the source's own files.

use std::time::Duration;

use loom::sync::Arc;
use loom::thread::spawn;

#[path = "../src/process/alarm.rs"]
mod alarm;
#[path = "../src/process/gate.rs"]
mod gate;

/// loom's types in place of the standard ones. No wait times out, so a lost wake-up is a deadlock.
mod sync {
    pub use loom::sync::atomic::{AtomicUsize, Ordering};
    pub use loom::sync::{Condvar, Mutex, MutexGuard};

    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub struct Deadline;

    impl Deadline {
        pub fn after(_: std::time::Duration) -> Self {
            Self
        }

        pub fn wait<'a, T>(
            self,
            changed: &Condvar,
            mut guard: MutexGuard<'a, T>,
            done: impl Fn(&T) -> bool,
        ) -> (MutexGuard<'a, T>, bool) {
            while !done(&guard) {
                guard = changed.wait(guard).unwrap();
            }
            (guard, true)
        }
    }
}

#[test]
fn a_ring_is_never_lost_whenever_it_comes() {
    loom::model(|| {
        let alarm = Arc::new(alarm::Alarm::default());
        let own = alarm.clone();
        let ringer = spawn(move || own.ring());
        assert!(alarm.sleep(Duration::MAX));
        ringer.join().unwrap();
    });
}

#[test]
fn nobody_is_inside_a_gate_that_was_closed_and_found_empty() {
    loom::model(|| {
        // loom fails the test if the cell is written while it may be read.
        let shared = Arc::new((gate::Gate::default(), loom::cell::UnsafeCell::new(())));
        let users = [(); 2].map(|()| {
            let shared = shared.clone();
            spawn(move || drop(shared.0.enter().inspect(|_| shared.1.with(|_| ()))))
        });
        if shared.0.close() {
            shared.1.with_mut(|_| ());
        }
        users.into_iter().for_each(|user| user.join().unwrap());
        assert!(shared.0.is_closed() && shared.0.close() && shared.0.enter().is_none());
    });
}
