//! Threads, locks and waits, and what happens to them at a `fork` and at `exit`.
//!
//! `tracing-gpu` builds its own threads from these too.

mod alarm;
mod exit;
mod gate;
mod ids;
mod origin;
mod signal_mask;
mod sync;
mod worker;

pub use alarm::Alarm;
pub use exit::{CALLS_END_WITHIN, before_exit, is_exiting, register_exit_handler, unless_exiting};
pub use gate::Gate;
pub use ids::{UniqueId, thread_number};
pub use origin::Origin;
pub use signal_mask::with_signals_blocked;
pub use sync::{Deadline, lock, read, write};
pub use worker::{Worker, finish_by};
