//! A span's fields, kept for the console and the timeline, and for export if the SDK runs out of room.

use std::fmt;

use compact_str::{CompactString, format_compact};
use smallvec::SmallVec;
use tracing::field::{Field, Visit};
use tracing::span::Record;

#[derive(Clone)]
enum Value {
    Flag(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    Text(CompactString),
    Formatted(CompactString),
}

/// `Display` gives `name=value name=value`.
#[derive(Clone, Default)]
pub struct Values(SmallVec<[(&'static str, Value); 3]>);

impl Values {
    /// This formats the application's values, which may log, so no lock may be held.
    pub fn read(fields: &Record<'_>) -> Self {
        let mut values = Self::default();
        fields.record(&mut values);
        values
    }

    /// A field that is recorded again keeps only its last value.
    pub fn update(&mut self, later: Self) {
        for (name, value) in later.0 {
            match self.0.iter_mut().find(|(known, _)| *known == name) {
                Some((_, old)) => *old = value,
                None => self.0.push((name, value)),
            }
        }
    }

    pub fn attributes(&self) -> impl Iterator<Item = opentelemetry::KeyValue> {
        use opentelemetry::KeyValue;
        self.0.iter().map(|(name, value)| match *value {
            Value::Flag(flag) => KeyValue::new(*name, flag),
            Value::Signed(number) => KeyValue::new(*name, number),
            Value::Unsigned(number) => match i64::try_from(number) {
                Ok(number) => KeyValue::new(*name, number),
                Err(_) => KeyValue::new(*name, number.to_string()),
            },
            Value::Float(number) => KeyValue::new(*name, number),
            Value::Text(ref text) | Value::Formatted(ref text) => {
                KeyValue::new(*name, text.to_string())
            }
        })
    }

    /// JSON has no NaN or infinity, so those are text.
    pub fn json(&self) -> serde_json::Value {
        let pair = |(name, value): &(&'static str, Value)| {
            let value: serde_json::Value = match *value {
                Value::Flag(flag) => flag.into(),
                Value::Signed(number) => number.into(),
                Value::Unsigned(number) => number.into(),
                Value::Float(number) if number.is_finite() => number.into(),
                Value::Float(number) => number.to_string().into(),
                Value::Text(ref text) | Value::Formatted(ref text) => text.as_str().into(),
            };
            (*name, value)
        };
        self.0.iter().map(pair).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A copy of the first `count` fields. Those that are text get equal parts of `text_bytes`, so
    /// that a long one leaves room for the others, and end in `…` if they were cut.
    pub fn abridged(&self, count: usize, text_bytes: usize) -> Self {
        let kept = || self.0.iter().take(count);
        let room = text_bytes / kept().filter_map(|(_, value)| value.text()).count().max(1);
        let shorten = |value: &Value| match value.text() {
            Some(text) if text.len() > room => {
                let end = (0..=room).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
                Value::Text(format_compact!("{}…", &text[..end]))
            }
            _ => value.clone(),
        };
        Self(kept().map(|(name, value)| (*name, shorten(value))).collect())
    }

    /// Roughly the memory that the fields take.
    pub fn bytes(&self) -> usize {
        let text: usize = self.0.iter().filter_map(|(_, value)| value.text()).map(str::len).sum();
        size_of_val(&self.0[..]) + text
    }
}

impl Value {
    fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Formatted(text) => Some(text),
            _ => None,
        }
    }
}

impl fmt::Display for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (name, value)) in self.0.iter().enumerate() {
            write!(f, "{}{name}=", if index == 0 { "" } else { " " })?;
            match value {
                Value::Flag(flag) => write!(f, "{flag}"),
                Value::Signed(number) => write!(f, "{number}"),
                Value::Unsigned(number) => write!(f, "{number}"),
                Value::Float(number) => write!(f, "{number:?}"),
                Value::Text(text) => write!(f, "{text:?}"),
                Value::Formatted(text) => f.write_str(text),
            }?;
        }
        Ok(())
    }
}

impl Visit for Values {
    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0.push((field.name(), Value::Flag(value)));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.push((field.name(), Value::Signed(value)));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.push((field.name(), Value::Unsigned(value)));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.0.push((field.name(), Value::Float(value)));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.push((field.name(), Value::Text(value.into())));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0.push((field.name(), Value::Formatted(debug_text(value))));
    }
}

/// Unlike `format!`, it does not panic if the value's `Debug` fails.
pub fn debug_text(value: &dyn fmt::Debug) -> CompactString {
    let mut text = CompactString::default();
    _ = fmt::write(&mut text, format_args!("{value:?}"));
    text
}
