//! A span's fields as the console shows them.
//!
//! Every span pays for this and few are ever shown, so it avoids the heap and `fmt` where it can.

use std::fmt::{self, Write};

use smallvec::SmallVec;
use tracing::field::{Field, Visit};

/// A span that lasts the whole run may be recorded on at every step.
const MAX_BYTES: usize = 16 << 10;

#[derive(Clone, Default)]
pub struct FieldText(SmallVec<[u8; 64]>);

impl FieldText {
    pub fn append(&mut self, later: &Self) {
        if self.0.len() < MAX_BYTES && !later.0.is_empty() {
            self.separate();
            self.0.extend_from_slice(&later.0);
        }
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }

    fn separate(&mut self) {
        if !self.0.is_empty() {
            self.0.push(b' ');
        }
    }

    fn begin(&mut self, field: &Field) -> &mut Self {
        self.separate();
        self.push(field.name()).push("=")
    }

    fn push(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }
}

impl Write for FieldText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.push(text);
        Ok(())
    }
}

impl Visit for FieldText {
    fn record_i64(&mut self, field: &Field, value: i64) {
        self.begin(field).push(itoa::Buffer::new().format(value));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.begin(field).push(itoa::Buffer::new().format(value));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        if value.bytes().any(|byte| matches!(byte, b'"' | b'\\')) {
            self.record_debug(field, &value);
        } else {
            self.begin(field).push("\"").push(value).push("\"");
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        _ = write!(self.begin(field), "{value:?}");
    }
}
