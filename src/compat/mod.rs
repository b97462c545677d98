//! Every workaround for another crate, and nothing else.
//!
//! Each file says what is wrong, in which releases, and what happens if that crate changes. None may
//! then harm the program: at worst it does nothing, or costs telemetry and says so. Each has a test
//! in `tests/behaviour`, so a new release that breaks one, or makes it needless, shows there.

mod dropped_fields;
mod event_context;
mod fmt_subscriber;
pub mod globals;
mod log_record;
#[cfg(feature = "_otlp")]
#[expect(unsafe_code)]
mod otel_layer;
mod span_handles;
mod thread_end;
#[cfg(feature = "_otlp")]
mod unsigned_events;
mod unsigned_fields;

pub use dropped_fields::restore_dropped_fields;
pub use event_context::EventContexts;
pub use fmt_subscriber::takes_layer_filters;
pub use log_record::message_of;
pub use span_handles::{handle_if_current, is_being_prolonged, prolong};
pub use thread_end::unless_thread_is_ending;
pub use unsigned_fields::UnsignedFields;
#[cfg(feature = "_otlp")]
pub use {
    dropped_fields::keep_last_values,
    otel_layer::{Conflict, GuardedOtelLayer},
    unsigned_events::UnsignedEventFields,
};
