//! What every other module shares: errors, names, ranks, settings, warnings, and the queue.

mod error;
mod export_thread;
mod job_thread;
mod log_filter;
mod losses;
pub mod names;
mod notices;
mod per_provider;
mod printable;
mod queue;
mod rank;
mod setting;
mod values;

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::thread::LocalKey;

pub use error::Error;
pub use export_thread::is_export_thread;
pub use job_thread::JobThread;
pub use log_filter::{filter_directives, refuse_mistaken_levels};
pub use losses::{Loss, Losses};
pub use notices::{Notices, warn_on_standard_error};
pub use per_provider::PerProvider;
pub use printable::{printable, printable_json, printable_lines};
pub use queue::{Queue, Weigh};
pub use rank::{Rank, Ranks};
pub use setting::Setting;
pub use values::{Values, debug_text};

pub use crate::device::{
    Alarm, Deadline, UniqueId, Untimed, Worker, finish_by, lock, read, thread_number,
    with_signals_blocked, write,
};

#[cfg(feature = "_otlp")]
pub use export_thread::mark_export_thread;

/// For serde, to leave a figure that is zero out of a saved state.
pub fn is_zero<T: Default + PartialEq>(amount: &T) -> bool {
    *amount == T::default()
}

/// A number from 0 up to 1. `fastrand`'s generator is shared with the application, which may have
/// seeded it so that its runs repeat, and a draw of ours would change every later one of its own.
pub fn random_fraction() -> f64 {
    fastrand::Rng::with_seed(RandomState::new().hash_one(())).f64()
}

/// Lends a thread-local to `access`. Returns `None` once this thread's locals have been destroyed, and
/// inside another such call for the same one.
pub fn with_local<L, T>(
    local: &'static LocalKey<RefCell<L>>,
    access: impl FnOnce(&mut L) -> Option<T>,
) -> Option<T> {
    local.try_with(|cell| access(&mut *cell.try_borrow_mut().ok()?)).ok()?
}
