//! The span fields that mean something to a timer.

use std::fmt;
use std::sync::Arc;

use tracing::field::{Field, Visit};

use crate::base::names::{GPU_STREAM, STEP_NUMBER};
use crate::sys::{DeviceStream, HOST_STREAM_ID, find_stream};

/// `tracing-opentelemetry` exports a span under this field's value.
const NAME: &str = "otel.name";

/// Where a span's work runs.
#[derive(Clone, Default)]
pub enum Place {
    #[default]
    Host,
    Device(Arc<DeviceStream>),
    /// `gpu.stream` was not the id of a live stream.
    Unknown,
}

impl Place {
    fn of(id: i64) -> Self {
        match id {
            HOST_STREAM_ID => Self::Host,
            id => find_stream(id).map_or(Self::Unknown, Self::Device),
        }
    }

    pub fn is_stream(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Device(a), Self::Device(b)) if Arc::ptr_eq(a, b))
    }
}

/// What one creation or `record` of a span said.
#[derive(Default)]
pub struct Fields {
    pub place: Option<Place>,
    pub step: Option<i64>,
    pub name: Option<String>,
    /// `tracing-opentelemetry` turns these integers into text, and we turn them back.
    pub unsigned: Vec<(&'static str, i64)>,
}

impl Fields {
    fn record_wide(&mut self, field: &Field, value: impl TryInto<i64> + fmt::Debug + Copy) {
        match value.try_into() {
            Ok(value) => {
                self.unsigned.push((field.name(), value));
                self.record_i64(field, value);
            }
            Err(_) => self.record_debug(field, &value),
        }
    }
}

impl Visit for Fields {
    fn record_i64(&mut self, field: &Field, value: i64) {
        match field.name() {
            GPU_STREAM => self.place = Some(Place::of(value)),
            STEP_NUMBER => self.step = Some(value),
            _ => {}
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.record_wide(field, value);
    }

    fn record_i128(&mut self, field: &Field, value: i128) {
        self.record_wide(field, value);
    }

    fn record_u128(&mut self, field: &Field, value: u128) {
        self.record_wide(field, value);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            GPU_STREAM => self.place = Some(Place::Unknown),
            NAME => self.name = Some(format!("{value:?}")),
            _ => {}
        }
    }
}
