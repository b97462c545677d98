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
use crate::device::Origin;

pub enum OpenSpan {
    Timer(Box<SpanState>),
    Stored(Arc<Stored>),
}

/// Most spans close before their thread makes another, and so never reach the table.
#[derive(Default)]
struct Shard {
    latest: Option<(u64, OpenSpan)>,
    earlier: HashMap<u64, OpenSpan>,
}

impl Shard {
    #[inline]
    fn get(&mut self, id: &Id) -> Option<&mut OpenSpan> {
        match &mut self.latest {
            Some((latest, span)) if *latest == id.into_u64() => Some(span),
            _ => self.earlier.get_mut(&id.into_u64()),
        }
    }

    fn ids(&self) -> impl Iterator<Item = Id> {
        let latest = self.latest.iter().map(|(id, _)| id);
        latest.chain(self.earlier.keys()).copied().map(Id::from_u64)
    }
}

pub struct OpenSpans {
    shards: Sharded<Mutex<Shard>>,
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

    #[inline(always)]
    pub fn insert(&self, id: &Id, span: OpenSpan) {
        let mut shard = lock(self.shards.at(shard_of(id)));
        if let Some((id, span)) = shard.latest.replace((id.into_u64(), span)) {
            shard.earlier.insert(id, span);
        }
    }

    #[inline]
    pub fn remove(&self, id: &Id) -> Option<OpenSpan> {
        let (mut shard, id) = (lock(self.shards.at(shard_of(id))), id.into_u64());
        let latest = shard.latest.take_if(|(latest, _)| *latest == id);
        latest.map(|(_, span)| span).or_else(|| shard.earlier.remove(&id))
    }

    /// `access` runs under a lock, so it must not call CUDA or the application's code.
    #[inline(always)]
    pub fn with_timer<T>(&self, id: &Id, access: impl FnOnce(&mut SpanState) -> T) -> Option<T> {
        match lock(self.shards.at(shard_of(id))).get(id)? {
            OpenSpan::Timer(state) => Some(access(state)),
            OpenSpan::Stored(_) => None,
        }
    }

    pub fn contains(&self, id: &Id) -> bool {
        lock(self.shards.at(shard_of(id))).get(id).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.shards.all().all(|shard| lock(shard).ids().next().is_none())
    }

    /// `access` runs under the lock of the span's shard.
    pub fn for_each_timer(&self, mut access: impl FnMut(&Id, &SpanState)) {
        for shard in self.shards.all() {
            let ids = Vec::from_iter(lock(shard).ids());
            // The lock is let go between spans, so that other threads are not held up for long.
            for id in ids {
                self.with_timer(&id, |state| access(&id, state));
            }
        }
    }

    pub fn with_stored<T>(&self, id: &Id, access: impl FnOnce(&Arc<Stored>) -> T) -> Option<T> {
        match lock(self.shards.at(shard_of(id))).get(id)? {
            OpenSpan::Timer(_) => None,
            OpenSpan::Stored(stored) => Some(access(stored)),
        }
    }

    /// A span's fields, for our own console. A forked child may have inherited the lock locked.
    pub fn values(&self, id: &Id) -> Option<Values> {
        let shard = self.shards.at(shard_of(id));
        let mut spans =
            if self.origin.is_inherited() { shard.try_lock().ok()? } else { lock(shard) };
        match spans.get(id)? {
            OpenSpan::Timer(state) => state.values.clone(),
            OpenSpan::Stored(stored) => Some(stored.values()),
        }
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
