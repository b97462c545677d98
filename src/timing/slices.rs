//! Each entry on its own, on the host and on the device, for a timeline.

use std::sync::Arc;
use std::thread::Thread;
use std::time::Instant;

use crate::base::Values;
use crate::device::{Device, Measurement, StreamLabel};

// Every entry that waits for the device or the disk holds a copy of its span's fields.
const MAX_FIELDS: usize = 32;
const MAX_TEXT_BYTES: usize = 1024;

pub trait SliceSink: Send + Sync {
    /// Slices of one thread, or of one thread on one stream, come in the order of their exits.
    fn add(&self, slice: Slice);
}

/// What the host's and the device's slice of one entry have in common.
#[derive(Clone)]
pub struct SliceLabel {
    pub name: Arc<str>,
    pub step: Option<i64>,
    pub thread: Thread,
    /// The span's fields, as they were at the entry's exit.
    pub fields: Arc<Values>,
}

pub struct Slice {
    pub label: SliceLabel,
    /// When the host entered the span.
    pub entered: Instant,
    pub start: Instant,
    pub end: Instant,
    pub on_stream: Option<OnStream>,
}

/// This is not the stream itself, which a flush promises that we have let go of.
pub struct OnStream {
    pub id: i64,
    pub name: Option<Arc<str>>,
    pub device: Arc<Device>,
    pub seconds: f64,
    pub placement_error: Option<f64>,
}

impl SliceLabel {
    /// The label of an entry that this thread is leaving.
    pub fn here(name: Arc<str>, step: Option<i64>, fields: &Values) -> Self {
        let fields = Arc::new(fields.abridged(MAX_FIELDS, MAX_TEXT_BYTES));
        Self { name, step, thread: std::thread::current(), fields }
    }

    /// The slice of an entry that ends now.
    pub fn on_host(self, entered: Instant) -> Slice {
        Slice { label: self, entered, start: entered, end: Instant::now(), on_stream: None }
    }

    /// Returns `None` if the entry could not be placed on the host's clock.
    pub fn on_device(self, stream: &StreamLabel, measurement: Measurement) -> Option<Slice> {
        let Measurement { seconds, entered, ran, placement_error } = measurement;
        let ((start, end), device) = (ran?, stream.device()?.clone());
        let on_stream = Some(OnStream {
            id: stream.id(),
            name: stream.name(),
            device,
            seconds,
            placement_error,
        });
        Some(Slice { label: self, entered, start: start.instant, end: end.instant, on_stream })
    }
}
