//! What every other module shares: errors, names, ranks, settings, notices and thread helpers.

mod alarm;
mod collectives;
mod error;
#[expect(unsafe_code)]
mod in_place;
mod inboxes;
mod job_thread;
mod log_filter;
mod log_record;
mod losses;
pub mod names;
mod notices;
#[cfg_attr(target_arch = "x86_64", expect(unsafe_code))]
mod prefetch;
mod printable;
mod random;
mod rank;
mod setting;
mod sharded;
#[cfg_attr(unix, expect(unsafe_code))]
mod signal_mask;
mod sync;
mod throttle;
mod unique_id;
mod untimed;
mod values;
mod worker;

pub use alarm::Alarm;
pub use collectives::WaitHint;
pub use error::Error;
pub use in_place::push_in_place;
pub use inboxes::{Inboxes, OwnInbox};
pub use job_thread::JobThread;
pub use log_filter::{filter_directives, refuse_mistaken_levels};
pub use log_record::message_of;
pub use losses::{Loss, Losses, LostMetric};
pub use notices::{Notices, warn_on_standard_error};
pub use prefetch::prefetch_for_pops;
pub use printable::{printable, printable_json, printable_lines};
pub use random::random_fraction;
pub use rank::{Rank, Ranks};
pub use setting::Setting;
pub use sharded::{Sharded, own_shard};
pub use signal_mask::with_signals_blocked;
pub use sync::{AtomicUsize, Deadline, Ordering, lock, read, write};
pub use throttle::Throttle;
pub use unique_id::UniqueId;
pub use untimed::Untimed;
pub use values::{Values, debug_text};
pub use worker::{Worker, finish_by, is_export_thread};

#[cfg(feature = "_otlp")]
pub use worker::mark_export_thread;
