//! The span fields that mean something to a timer.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;
use tracing::field::{Field, Visit};

use crate::base::names::*;
use crate::base::{Values, debug_text};
use crate::sys::{DeviceStream, HOST_STREAM_ID, find_stream};

/// `tracing-opentelemetry` exports a span under this field's value.
const NAME: &str = "otel.name";
#[cfg(feature = "nvtx")]
const NVTX_COLOR: &str = "nvtx.color";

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

    pub fn stream(&self) -> Option<&Arc<DeviceStream>> {
        if let Self::Device(stream) = self { Some(stream) } else { None }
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
    pub epoch: Option<i64>,
    pub name: Option<String>,
    pub bytes_sent: Option<u64>,
    pub bytes_received: Option<u64>,
    pub tracks_memory: Option<bool>,
    /// A field of ours whose value could not be used, and what it should have been.
    pub misused: Option<(&'static str, &'static str)>,
    #[cfg(feature = "nvtx")]
    pub style: crate::sys::nvtx::Style,
    /// `tracing-opentelemetry` turns these integers into text, and we turn them back.
    pub unsigned: Unsigned,
    /// Only for our own console.
    pub values: Values,
}

pub type Unsigned = SmallVec<[(&'static str, i64); 2]>;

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
            STEP_EPOCH => self.epoch = Some(value),
            IO_SENT if value >= 0 => self.bytes_sent = Some(value.unsigned_abs()),
            IO_RECEIVED if value >= 0 => self.bytes_received = Some(value.unsigned_abs()),
            #[cfg(feature = "nvtx")]
            NVTX_COLOR if let Ok(color) = u32::try_from(value) => {
                // 0xRRGGBB would otherwise be transparent.
                self.style.color = Some(if color >> 24 == 0 { color | 0xff00_0000 } else { color });
            }
            _ => self.record_debug(field, &value),
        }
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        match field.name() {
            GPU_MEMORY_TRACK => self.tracks_memory = Some(value),
            _ => self.record_debug(field, &value),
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
            NAME => self.name = Some(String::from(debug_text(value))),
            name @ (IO_SENT | IO_RECEIVED) => {
                self.misused = Some((name, "a whole number of bytes"))
            }
            GPU_MEMORY_TRACK => self.misused = Some((GPU_MEMORY_TRACK, "true or false")),
            #[cfg(feature = "nvtx")]
            "nvtx.domain" => self.style.domain = Some(String::from(debug_text(value))),
            #[cfg(feature = "nvtx")]
            "nvtx.category" => self.style.category = Some(String::from(debug_text(value))),
            #[cfg(feature = "nvtx")]
            NVTX_COLOR => match csscolorparser::parse(&String::from(debug_text(value))) {
                Ok(color) => {
                    self.style.color = Some(u32::from_be_bytes(color.to_rgba8()).rotate_right(8))
                }
                Err(_) => self.misused = Some((NVTX_COLOR, "a CSS colour, or a number 0xRRGGBB")),
            },
            _ => {}
        }
    }
}
