//! What every other module shares: errors, names, ranks, settings, notices and thread helpers.

mod error;
mod export_thread;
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
mod values;

pub use error::Error;
pub use export_thread::is_export_thread;
pub use in_place::push_in_place;
pub use inboxes::{Inboxes, OwnInbox};
pub use job_thread::JobThread;
pub use log_filter::{filter_directives, refuse_mistaken_levels};
pub use log_record::message_of;
pub use losses::{Loss, Losses, LostMetric};
pub use notices::{Notices, warn_on_standard_error};
pub use printable::{printable, printable_json, printable_lines};
pub use random::random_fraction;
pub use rank::{Rank, Ranks};
pub use setting::Setting;
pub use sharded::Sharded;
pub use values::{Values, debug_text};

pub use crate::device::{
    Alarm, Deadline, UniqueId, Untimed, Worker, finish_by, lock, read, thread_number,
    with_signals_blocked, write,
};

#[cfg(feature = "_otlp")]
pub use export_thread::mark_export_thread;
