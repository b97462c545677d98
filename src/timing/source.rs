//! Where in the program a span was made, and what else only `init`'s export takes with a span.
//!
//! The OpenTelemetry layer would add these six attributes on the span's own thread, for a tenth of
//! all that the span costs there. In `init`'s subscriber we add them as the span is encoded.

use std::sync::Arc;

use tracing::Metadata;

use super::fields::UnsignedFields;
use crate::base::Values;

#[derive(Clone)]
#[cfg_attr(not(feature = "_otlp"), expect(dead_code))]
pub struct Source {
    metadata: &'static Metadata<'static>,
    thread_id: Option<i64>,
    thread_name: Option<Arc<str>>,
    pub unsigned: UnsignedFields,
    /// The span's fields, if one of them was recorded more than once.
    pub latest: Option<Box<Values>>,
}

impl Source {
    /// How many attributes it gives, at most.
    pub const ATTRIBUTES: usize = 6;

    #[inline]
    pub fn here(metadata: &'static Metadata<'static>) -> Self {
        fn this_thread() -> (Option<i64>, Option<Arc<str>>) {
            // Only `Debug` shows the number, as in `ThreadId(7)`.
            let (thread, is_text) = (std::thread::current(), |c: char| !c.is_ascii_digit());
            let id = format!("{:?}", thread.id()).trim_matches(is_text).parse().ok();
            (id, thread.name().map(Into::into))
        }
        thread_local!(static THREAD: (Option<i64>, Option<Arc<str>>) = this_thread());
        let (thread_id, thread_name) =
            THREAD.try_with(Clone::clone).unwrap_or_else(|_| this_thread());
        Self { metadata, thread_id, thread_name, unsigned: UnsignedFields::NONE, latest: None }
    }

    #[inline]
    pub fn with_unsigned(self, unsigned: UnsignedFields) -> Self {
        Self { unsigned, ..self }
    }

    /// Those of `latest` that are exported as they were recorded.
    #[cfg(feature = "_otlp")]
    pub fn latest_fields(&self) -> impl Iterator<Item = opentelemetry::KeyValue> {
        let is_plain =
            |key: &str| !key.starts_with("otel.") && key != crate::base::names::GPU_STREAM;
        let all = self.latest.iter().flat_map(|values| values.attributes());
        all.filter(move |pair| is_plain(pair.key.as_str()))
    }

    /// The names are those that `tracing-opentelemetry` gives them.
    #[cfg(feature = "_otlp")]
    pub fn attributes(self) -> impl Iterator<Item = opentelemetry::KeyValue> {
        use opentelemetry::KeyValue;
        let Self { metadata, thread_id, thread_name, .. } = self;
        let all: [_; Self::ATTRIBUTES] = [
            metadata.file().map(|file| KeyValue::new("code.file.path", file)),
            metadata.module_path().map(|module| KeyValue::new("code.module.name", module)),
            metadata.line().map(|line| KeyValue::new("code.line.number", i64::from(line))),
            thread_id.map(|id| KeyValue::new("thread.id", id)),
            thread_name.map(|name| KeyValue::new("thread.name", name)),
            Some(KeyValue::new("target", metadata.target())),
        ];
        all.into_iter().flatten()
    }
}
