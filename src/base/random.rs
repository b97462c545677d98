//! Random numbers for the application's threads.

use std::hash::{BuildHasher, RandomState};

/// A number from 0 up to 1. `fastrand`'s generator is shared with the application, which may have
/// seeded it so that its runs repeat, and a draw of ours would change every later one of its own.
pub fn random_fraction() -> f64 {
    fastrand::Rng::with_seed(RandomState::new().hash_one(())).f64()
}
