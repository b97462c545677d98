//! Mends what OpenTelemetry made of a span, from what our layer knows of it.

use std::sync::Arc;
use std::time::SystemTime;

use opentelemetry_sdk::trace::SpanData;

use crate::base::Values;
use crate::base::names::GPU_STREAM;
use crate::compat::{UnsignedFields, restore_dropped_fields};

#[derive(Clone, Default)]
pub struct Corrections {
    /// `tracing-opentelemetry` ignores an `otel.name` that is recorded after the span has started.
    pub name: Option<Arc<str>>,
    pub unsigned: UnsignedFields,
    /// The last value of each field, if we have kept them.
    pub fields: Option<Values>,
    /// It is in a batch, and so lasts until it closes and not only until its last exit.
    pub is_request: bool,
    /// Its `gpu.stream` is that of `Stream::host()`, which is no device attribute.
    pub is_host_only: bool,
}

impl Corrections {
    /// Call this as soon as the span has ended.
    pub fn apply_to(&self, span: &mut SpanData) {
        if let Some(name) = &self.name {
            span.name = name.to_string().into();
        }
        if self.is_request {
            span.end_time = span.end_time.max(SystemTime::now());
        }
        if let Some(fields) = &self.fields {
            restore_dropped_fields(span, fields);
        }
        self.unsigned.restore(&mut span.attributes);
        if self.is_host_only {
            span.attributes.retain(|own| own.key.as_str() != GPU_STREAM);
        }
    }
}
