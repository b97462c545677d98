//! The text of an event that stands for a record of the `log` crate.
//!
//! Its other fields only say where it came from, which `NormalizeEvent` reads.

use std::fmt;

use tracing::Event;
use tracing::field::{Field, Visit};

use super::values::debug_text;

/// The `message` field of an event.
pub fn message_of(event: &Event<'_>) -> String {
    struct Message(String);
    impl Visit for Message {
        fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
            if field.name() == "message" {
                self.0 = debug_text(value).into();
            }
        }
    }
    let mut message = Message(String::new());
    event.record(&mut message);
    message.0
}
