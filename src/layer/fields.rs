//! The span fields that mean something to a timed span.

use std::fmt;
use std::sync::Arc;

use tracing::Metadata;
use tracing::field::{Field, Visit};

use super::core::Shared;
use crate::base::debug_text;
use crate::base::names::*;
use crate::compat::UnsignedFields;
use crate::device::{DeviceStream, HOST_STREAM_ID, find_stream};
use crate::usage::LabelValues;

#[cfg(feature = "nvtx")]
const NVTX_COLOR: &str = "nvtx.color";

/// Where a span's work runs.
#[derive(Clone, Default)]
pub enum RunsOn {
    #[default]
    Host,
    Stream(Arc<DeviceStream>),
    /// `gpu.stream` was not the id of a live stream.
    UnknownStream,
}

impl RunsOn {
    fn of(id: i64) -> Self {
        match id {
            HOST_STREAM_ID => Self::Host,
            id => find_stream(id).map_or(Self::UnknownStream, Self::Stream),
        }
    }

    pub fn stream(&self) -> Option<&Arc<DeviceStream>> {
        if let Self::Stream(stream) = self { Some(stream) } else { None }
    }

    /// Whether the spans inside run there too. Another clock's marks may be dear, and its framework
    /// may have spans of its own where no mark can be made.
    pub fn is_inherited(&self) -> bool {
        self.stream().is_none_or(|stream| !stream.has_another_clock())
    }

    pub fn is_same_stream(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Stream(a), Self::Stream(b)) if Arc::ptr_eq(a, b))
    }
}

/// What one creation or `record` of a span said.
#[derive(Default)]
pub struct Fields {
    pub runs_on: Option<RunsOn>,
    pub name: Option<String>,
    pub step: Option<i64>,
    pub epoch: Option<i64>,
    /// There are some, perhaps with no value yet, if the span has a field for any label.
    pub labels: Option<LabelValues>,
    /// The bytes sent, and those received.
    pub bytes: [Option<u64>; 2],
    pub tracks_memory: Option<bool>,
    /// Its `otel.kind` says that it handles a request or a message.
    pub is_server: bool,
    pub unsigned: UnsignedFields,
    #[cfg(feature = "nvtx")]
    pub style: Option<crate::sys::nvtx::Style>,
    /// A field of ours whose value could not be used, and what it should have been.
    misused: Option<(&'static str, &'static str)>,
}

impl Fields {
    /// This formats the application's values, so no lock of ours may be held.
    pub fn read(
        shared: &Shared,
        span: &'static Metadata<'static>,
        record: impl Fn(&mut dyn Visit),
    ) -> Self {
        let (mut fields, labels) = (Self::default(), &shared.selection.labels);
        record(&mut fields);
        fields.labels = labels.are_declared_by(span).then(|| labels.read(record));
        if fields.runs_on.is_some() {
            shared.selection.evidence.note_gpu_span(span);
        }
        if let Some((field, expected)) = fields.misused {
            let message = format_args!("the span field {field} is ignored unless it is {expected}");
            shared.notices().once("fields", field, message);
        }
        fields
    }

    fn read_wide(&mut self, field: &Field, value: impl TryInto<i64> + fmt::Debug + Copy) {
        let Ok(narrow) = value.try_into() else { return self.record_debug(field, &value) };
        self.unsigned.add(field.name());
        self.record_i64(field, narrow);
    }
}

impl Visit for Fields {
    fn record_i64(&mut self, field: &Field, value: i64) {
        match field.name() {
            GPU_STREAM => self.runs_on = Some(RunsOn::of(value)),
            STEP_NUMBER => self.step = Some(value),
            STEP_EPOCH => self.epoch = Some(value),
            IO_SENT if value >= 0 => self.bytes[0] = Some(value.unsigned_abs()),
            IO_RECEIVED if value >= 0 => self.bytes[1] = Some(value.unsigned_abs()),
            #[cfg(feature = "nvtx")]
            NVTX_COLOR if u32::try_from(value).is_ok() => {
                let color = value as u32;
                // 0xRRGGBB would otherwise be transparent.
                let opaque = if color >> 24 == 0 { color | 0xff00_0000 } else { color };
                self.style.get_or_insert_default().color = Some(opaque);
            }
            _ => self.record_debug(field, &value),
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.read_wide(field, value);
    }

    fn record_i128(&mut self, field: &Field, value: i128) {
        self.read_wide(field, value);
    }

    fn record_u128(&mut self, field: &Field, value: u128) {
        self.read_wide(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        match field.name() {
            GPU_MEMORY_TRACK => self.tracks_memory = Some(value),
            _ => self.record_debug(field, &value),
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = || String::from(debug_text(value));
        match field.name() {
            GPU_STREAM => self.runs_on = Some(RunsOn::UnknownStream),
            OTEL_NAME => self.name = Some(text()),
            "otel.kind" => {
                let kind = debug_text(value);
                self.is_server =
                    ["server", "consumer"].iter().any(|own| kind.eq_ignore_ascii_case(own));
            }
            name @ (IO_SENT | IO_RECEIVED) => {
                self.misused = Some((name, "a whole number of bytes"))
            }
            GPU_MEMORY_TRACK => self.misused = Some((GPU_MEMORY_TRACK, "true or false")),
            #[cfg(feature = "nvtx")]
            "nvtx.domain" => self.style.get_or_insert_default().domain = Some(text()),
            #[cfg(feature = "nvtx")]
            "nvtx.category" => self.style.get_or_insert_default().category = Some(text()),
            #[cfg(feature = "nvtx")]
            NVTX_COLOR => match csscolorparser::parse(&text()) {
                Ok(color) => {
                    let argb = u32::from_be_bytes(color.to_rgba8()).rotate_right(8);
                    self.style.get_or_insert_default().color = Some(argb);
                }
                Err(_) => self.misused = Some((NVTX_COLOR, "a CSS colour, or a number 0xRRGGBB")),
            },
            _ => {}
        }
    }
}
