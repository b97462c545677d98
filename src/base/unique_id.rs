//! Ids that any thread can make, and seldom meet another.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::{AtomicU64, Ordering};

/// A thread takes this many numbers at a time.
const BLOCK: u64 = 1 << 16;

/// No two in a process are equal, whereas `tracing` reuses its span ids. A thread's own ones rise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UniqueId(NonZero<u64>);

impl UniqueId {
    #[inline]
    pub fn next() -> Self {
        static TAKEN: AtomicU64 = AtomicU64::new(0);
        thread_local!(static LAST: Cell<u64> = const { Cell::new(0) });
        let mut last = LAST.get();
        if last.is_multiple_of(BLOCK) {
            last = TAKEN.fetch_add(BLOCK, Ordering::Relaxed);
        }
        LAST.set(last + 1);
        Self(NonZero::<u64>::MIN.saturating_add(last))
    }
}

#[test]
fn threads_that_take_several_blocks_share_no_id() {
    let make = || Vec::from_iter((0..2 * BLOCK + 5).map(|_| UniqueId::next()));
    let lists = [std::thread::spawn(make), std::thread::spawn(make)].map(|t| t.join().unwrap());
    assert!(lists.iter().all(|own| own.is_sorted()));
    let all = std::collections::HashSet::<_>::from_iter(lists.concat());
    assert_eq!(all.len() as u64, 4 * BLOCK + 10);
}
