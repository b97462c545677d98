//! The text of an event that stands for a record of the `log` crate.
//!
//! tracing-log 0.2 gives such an event further fields that only say where it came from, and has no
//! call for its text alone. If it renames the field, those messages are empty.

use std::fmt;

use tracing::Event;
use tracing::field::{Field, Visit};

use crate::base::debug_text;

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
