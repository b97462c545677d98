//! Ids that any thread can make without meeting another.

use std::cell::Cell;

use super::sharded::own_shard;

/// No two in a process are equal, whereas `tracing` reuses its span ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UniqueId {
    /// The thread that made it.
    pub thread: usize,
    number: u64,
}

impl UniqueId {
    pub fn next() -> Self {
        thread_local!(static NEXT: Cell<u64> = const { Cell::new(0) });
        Self { thread: own_shard(), number: NEXT.replace(NEXT.get() + 1) }
    }
}
