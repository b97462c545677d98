//! Gives a span's unsigned fields back their type. tracing-opentelemetry 0.34 makes them text.
//!
//! Once it keeps them as numbers, this finds no text to turn back.

use opentelemetry::{KeyValue, Value};

/// The names of one span's fields that have held an unsigned integer.
#[derive(Clone, Default)]
pub struct UnsignedFields(smallvec::SmallVec<[&'static str; 2]>);

impl UnsignedFields {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, name: &'static str) {
        if !self.0.contains(&name) {
            self.0.push(name);
        }
    }

    pub fn include(&mut self, others: Self) {
        others.0.into_iter().for_each(|name| self.add(name));
    }

    pub fn restore(&self, attributes: &mut [KeyValue]) {
        for KeyValue { key, value, .. } in attributes {
            if self.0.contains(&key.as_str())
                && let Some(number) = as_integer(value)
            {
                *value = Value::I64(number);
            }
        }
    }
}

/// The number of which `value` is the text. A field may also have held text, and "007" is no number.
pub fn as_integer(value: &Value) -> Option<i64> {
    let Value::String(text) = value else { return None };
    let digits = Some(text.as_str()).filter(|&text| text == "0" || !text.starts_with(['0', '+']));
    digits?.parse().ok()
}
