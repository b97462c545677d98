//! One of something for each thread, so that threads which make spans share no lock.

use super::thread_number;

/// Threads take these in turn, so two share one only if a multiple of this many started between them.
const SHARDS: usize = 64;

/// Apart by two cache lines, since processors fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

pub struct Sharded<T>(Box<[Padded<T>; SHARDS]>);

impl<T: Default> Default for Sharded<T> {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| Padded::default())))
    }
}

impl<T> Sharded<T> {
    pub fn own(&self) -> &T {
        self.at(thread_number())
    }

    pub fn at(&self, shard: usize) -> &T {
        &self.0[shard % SHARDS].0
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|padded| &padded.0)
    }
}
