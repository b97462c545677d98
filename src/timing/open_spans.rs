//! The open spans of one layer, by their `tracing` ids.
//!
//! The registry's extensions would do, but reaching one takes four atomic operations where this
//! takes two, and atomic operations are most of what a timer costs.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use tracing::span::Id;

use super::adoption::Stored;
use super::span_state::SpanState;
use crate::base::{Sharded, Values, lock};
use crate::sys::Origin;

pub enum OpenSpan {
    Timer(Box<SpanState>),
    Stored(Arc<Stored>),
}

pub struct OpenSpans {
    shards: Sharded<Mutex<HashMap<u64, OpenSpan>>>,
    origin: Origin,
}

/// The registry puts the thread that made a span into these bits of its id, so threads that keep to
/// their own spans share no lock. With other ids this is only slower.
fn shard_of(id: &Id) -> usize {
    (id.into_u64() >> 38) as usize
}

impl OpenSpans {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { shards: Sharded::default(), origin: Origin::here() })
    }

    #[inline]
    pub fn insert(&self, id: &Id, span: OpenSpan) {
        lock(self.shards.at(shard_of(id))).insert(id.into_u64(), span);
    }

    #[inline]
    pub fn remove(&self, id: &Id) -> Option<OpenSpan> {
        lock(self.shards.at(shard_of(id))).remove(&id.into_u64())
    }

    /// `access` runs under a lock, so it must not call CUDA or the application's code.
    pub fn with_timer<T>(&self, id: &Id, access: impl FnOnce(&mut SpanState) -> T) -> Option<T> {
        match lock(self.shards.at(shard_of(id))).get_mut(&id.into_u64())? {
            OpenSpan::Timer(state) => Some(access(state)),
            OpenSpan::Stored(_) => None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.shards.all().all(|shard| lock(shard).is_empty())
    }

    /// `access` runs under the lock of the span's shard.
    pub fn for_each_timer(&self, mut access: impl FnMut(&Id, &SpanState)) {
        for shard in self.shards.all() {
            let ids = Vec::from_iter(lock(shard).keys().copied());
            // The lock is let go between spans, so that other threads are not held up for long.
            for id in ids.into_iter().map(Id::from_u64) {
                self.with_timer(&id, |state| access(&id, state));
            }
        }
    }

    pub fn with_stored<T>(&self, id: &Id, access: impl FnOnce(&Arc<Stored>) -> T) -> Option<T> {
        match lock(self.shards.at(shard_of(id))).get(&id.into_u64())? {
            OpenSpan::Timer(_) => None,
            OpenSpan::Stored(stored) => Some(access(stored)),
        }
    }

    /// A span's fields, for our own console. A forked child may have inherited the lock locked.
    pub fn values(&self, id: &Id) -> Option<Values> {
        let shard = self.shards.at(shard_of(id));
        let spans = if self.origin.is_inherited() { shard.try_lock().ok()? } else { lock(shard) };
        Some(match spans.get(&id.into_u64())? {
            OpenSpan::Timer(state) => state.values.clone(),
            OpenSpan::Stored(stored) => stored.values(),
        })
    }
}

#[test]
fn the_registrys_ids_still_tell_which_thread_made_a_span() {
    let registry = tracing::Dispatch::new(tracing_subscriber::registry());
    let shards = || {
        let shard = |_| shard_of(&tracing::info_span!("span").id().unwrap()) % 64;
        tracing::dispatcher::with_default(&registry, || Vec::from_iter((0..100).map(shard)))
    };
    let (own, other) =
        (shards(), std::thread::scope(|threads| threads.spawn(shards).join().unwrap()));
    assert!(own == [own[0]; 100] && other == [other[0]; 100] && own != other);
}
