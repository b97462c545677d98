//! The span fields that mean something to a timer.

use std::fmt;
use std::sync::Arc;

use opentelemetry::{KeyValue, Value};
use tracing::field::{Field, FieldSet, Visit};

use crate::base::names::*;
use crate::base::{Values, debug_text};
use crate::device::{DeviceStream, HOST_STREAM_ID, find_stream};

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

    /// Whether the spans inside a span of this place have it too. Another clock's marks may be dear,
    /// and its framework may have spans of its own where no mark can be made.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.stream().is_none_or(|stream| !stream.has_another_clock())
    }

    pub fn is_stream(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Device(a), Self::Device(b)) if Arc::ptr_eq(a, b))
    }
}

/// The fields of one span that have held an unsigned integer. `tracing-opentelemetry` turns those
/// into text, and we turn them back.
#[derive(Clone, Copy)]
pub struct UnsignedFields {
    /// There is a bit for each field, up to as many as the attributes that a span keeps by default.
    bits: [u64; 2],
    names: Option<&'static FieldSet>,
}

impl UnsignedFields {
    pub const NONE: Self = Self { bits: [0; 2], names: None };

    pub fn of(names: &'static FieldSet) -> Self {
        Self { bits: [0; 2], names: Some(names) }
    }

    pub fn is_empty(&self) -> bool {
        self.bits == [0; 2]
    }

    #[inline]
    pub fn include(&mut self, bits: [u64; 2]) {
        self.bits = [0, 1].map(|word| self.bits[word] | bits[word]);
    }

    pub fn restore(&self, attributes: &mut [KeyValue]) {
        let Some(names) = self.names.filter(|_| !self.is_empty()) else { return };
        let is_unsigned =
            |at: usize| self.bits.get(at / 64).is_some_and(|w| w >> (at % 64) & 1 == 1);
        for field in names.iter().filter(|field| is_unsigned(field.index())) {
            for KeyValue { key, value, .. } in &mut *attributes {
                if key.as_str() == field.name()
                    && let Some(number) = as_integer(value)
                {
                    *value = Value::I64(number);
                }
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

/// What one creation or `record` of a span said.
pub struct Fields {
    pub place: Option<Place>,
    /// These are the bits of [`UnsignedFields`].
    pub unsigned: [u64; 2],
    /// Every field is kept here too, if anything of ours shows them.
    pub values: Option<Values>,
    pub rare: Option<RareFields>,
}

/// The fields that most spans have none of, and so need not be checked for one by one.
#[derive(Default)]
pub struct RareFields {
    pub step: Option<i64>,
    pub epoch: Option<i64>,
    pub name: Option<String>,
    /// The bytes sent, and those received.
    pub bytes: [Option<u64>; 2],
    pub tracks_memory: Option<bool>,
    /// A field of ours whose value could not be used, and what it should have been.
    pub misused: Option<(&'static str, &'static str)>,
    #[cfg(feature = "nvtx")]
    pub style: crate::sys::nvtx::Style,
}

macro_rules! record_wide {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(&mut self, field: &Field, value: $type) {
            self.keep(|values| values.$method(field, value));
            let Ok(value) = value.try_into() else { return self.read_text(field, &value) };
            if let Some(word) = self.unsigned.get_mut(field.index() / 64) {
                *word |= 1 << (field.index() % 64);
            }
            self.read_integer(field, value);
        }
    )*};
}

impl Visit for Fields {
    record_wide!(record_u64: u64, record_i128: i128, record_u128: u128);

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.keep(|values| values.record_i64(field, value));
        self.read_integer(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.keep(|values| values.record_f64(field, value));
        self.read_text(field, &value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.keep(|values| values.record_bool(field, value));
        match field.name() {
            GPU_MEMORY_TRACK => self.rare().tracks_memory = Some(value),
            _ => self.read_text(field, &value),
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.keep(|values| values.record_str(field, value));
        self.read_text(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.keep(|values| values.record_debug(field, value));
        self.read_text(field, value);
    }
}

impl Fields {
    #[inline]
    pub fn new(keeps_values: bool) -> Self {
        Self {
            place: None,
            unsigned: [0; 2],
            values: keeps_values.then(Values::default),
            rare: None,
        }
    }

    fn keep(&mut self, record: impl FnOnce(&mut Values)) {
        if let Some(values) = &mut self.values {
            record(values);
        }
    }

    #[cold]
    fn rare(&mut self) -> &mut RareFields {
        self.rare.get_or_insert_default()
    }

    fn read_integer(&mut self, field: &Field, value: i64) {
        match field.name() {
            GPU_STREAM => self.place = Some(Place::of(value)),
            STEP_NUMBER => self.rare().step = Some(value),
            STEP_EPOCH => self.rare().epoch = Some(value),
            IO_SENT if value >= 0 => self.rare().bytes[0] = Some(value.unsigned_abs()),
            IO_RECEIVED if value >= 0 => self.rare().bytes[1] = Some(value.unsigned_abs()),
            #[cfg(feature = "nvtx")]
            NVTX_COLOR if u32::try_from(value).is_ok() => {
                let color = value as u32;
                // 0xRRGGBB would otherwise be transparent.
                self.rare().style.color =
                    Some(if color >> 24 == 0 { color | 0xff00_0000 } else { color });
            }
            _ => self.read_text(field, &value),
        }
    }

    fn read_text(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            GPU_STREAM => self.place = Some(Place::Unknown),
            NAME => self.rare().name = Some(String::from(debug_text(value))),
            name @ (IO_SENT | IO_RECEIVED) => {
                self.rare().misused = Some((name, "a whole number of bytes"))
            }
            GPU_MEMORY_TRACK => self.rare().misused = Some((GPU_MEMORY_TRACK, "true or false")),
            #[cfg(feature = "nvtx")]
            "nvtx.domain" => self.rare().style.domain = Some(String::from(debug_text(value))),
            #[cfg(feature = "nvtx")]
            "nvtx.category" => self.rare().style.category = Some(String::from(debug_text(value))),
            #[cfg(feature = "nvtx")]
            NVTX_COLOR => match csscolorparser::parse(&String::from(debug_text(value))) {
                Ok(color) => {
                    self.rare().style.color =
                        Some(u32::from_be_bytes(color.to_rgba8()).rotate_right(8))
                }
                Err(_) => {
                    self.rare().misused = Some((NVTX_COLOR, "a CSS colour, or a number 0xRRGGBB"))
                }
            },
            _ => {}
        }
    }
}
