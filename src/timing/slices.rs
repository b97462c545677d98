//! Each entry on its own, on the host and on the device, for a timeline.

use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Instant;

use super::timer::Timer;
use crate::sys::{Device, DeviceStream, Measurement};

pub trait SliceSink: Send + Sync {
    /// Slices of one thread, or of one thread on one stream, come in the order of their exits.
    fn add(&self, slice: Slice);
}

pub struct Slice {
    pub name: Arc<str>,
    pub step: Option<i64>,
    /// The thread that entered the span, and when.
    pub thread: Thread,
    pub entered: Instant,
    pub start: Instant,
    pub end: Instant,
    pub on_stream: Option<OnStream>,
}

/// Not the stream itself, which a flush promises that we have let go of.
pub struct OnStream {
    pub id: i64,
    pub name: Option<Arc<str>>,
    pub device: Arc<Device>,
    pub seconds: f64,
}

impl Slice {
    /// An entry of this thread that ends now.
    pub fn on_host(timer: &Timer, entered: Instant) -> Self {
        let (end, thread) = (Instant::now(), thread::current());
        let step = timer.step().map(|step| step.number);
        Self { name: timer.name(), step, thread, entered, start: entered, end, on_stream: None }
    }

    /// `None` if it could not be placed on the host's clock.
    pub fn on_device(
        timer: &Timer,
        thread: Thread,
        stream: &DeviceStream,
        Measurement { seconds, entered, ran }: Measurement,
    ) -> Option<Self> {
        let ((start, end), device) = (ran?, stream.device()?.clone());
        Some(Self {
            name: timer.name(),
            step: timer.step().map(|step| step.number),
            thread,
            entered,
            start: start.instant,
            end: end.instant,
            on_stream: Some(OnStream { id: stream.id(), name: stream.name(), device, seconds }),
        })
    }
}
