//! Every interleaving of the synchronisation that we wrote, on the source's own files.

use std::time::Duration;

use loom::sync::Arc;
use loom::thread::spawn;

#[path = "../src/base/alarm.rs"]
mod alarm;
#[path = "../src/sys/gate.rs"]
mod gate;
#[path = "../src/base/in_place.rs"]
mod in_place;
#[path = "../src/base/inboxes.rs"]
mod inboxes;
#[path = "../src/base/prefetch.rs"]
#[expect(dead_code, reason = "an inbox uses only the hint for pushes")]
mod prefetch;

use alarm::Alarm;
use inboxes::{Inboxes, OwnInbox};

/// loom's types in place of the standard ones. No wait times out, so a lost wake-up is a deadlock.
mod sync {
    pub use loom::sync::atomic::{AtomicBool, Ordering};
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

mod base {
    pub use loom::sync::atomic::{AtomicUsize, Ordering};
}

loom::thread_local!(static SHARD: std::cell::Cell<usize> = std::cell::Cell::new(0));

#[derive(Default)]
struct Sharded<T>([T; 2]);

impl<T> Sharded<T> {
    fn own(&self) -> &T {
        &self.0[SHARD.with(|shard| shard.get())]
    }

    fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

fn push_on_two_threads(
    shared: &Arc<(Inboxes<usize>, Alarm)>,
) -> [loom::thread::JoinHandle<bool>; 2] {
    [0, 1].map(|own| {
        let shared = shared.clone();
        spawn(move || {
            SHARD.with(|shard| shard.set(own));
            let push = |mut inbox: OwnInbox<'_, _>| {
                inbox.push(own);
                assert_eq!(inbox.waiting(), 1);
            };
            let is_accepted = shared.0.own().map(push).is_some();
            if shared.0.must_wake() {
                shared.1.ring();
            }
            is_accepted
        })
    })
}

#[test]
fn an_item_that_races_with_closing_is_either_refused_or_collected() {
    loom::model(|| {
        let (shared, mut collected) = (Arc::new(Default::default()), Vec::new());
        let pushers = push_on_two_threads(&shared);
        shared.0.close();
        shared.0.collect(|item| collected.push(item));
        assert_eq!(
            pushers.map(|pusher| pusher.join().unwrap()),
            [0, 1].map(|n| collected.contains(&n))
        );
    });
}

#[test]
fn a_dozing_collector_is_woken_for_every_item() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(|| {
        let (shared, mut collected) = (Arc::new(Default::default()), Vec::new());
        let pushers = push_on_two_threads(&shared);
        while collected.len() < 2 {
            let before = collected.len();
            shared.0.set_dozing(true);
            shared.0.collect(|item| collected.push(item));
            if collected.len() == before {
                assert!(shared.1.sleep(Duration::MAX));
            }
        }
        assert!(pushers.into_iter().all(|pusher| pusher.join().unwrap()));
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
