//! When the spans of one step ran, on the host and on the device.

use std::sync::Arc;
use std::time::Instant;

use super::intervals::Interval;
use crate::base::Throttle;

const MAX_SPANS: usize = 65_536;

/// Where a span's two events lie on the host's clock.
#[derive(Clone, Copy)]
pub struct OnDevice {
    pub stream: i64,
    /// When the host recorded the first. It recorded the second as it left the span.
    pub queued: Instant,
    pub start: Instant,
    pub end: Instant,
}

pub(super) struct Span {
    pub name: Arc<str>,
    pub host: Interval,
    pub device: Option<OnDevice>,
}

#[derive(Default)]
pub struct Timeline {
    pub(super) spans: Vec<Span>,
    /// `None` until the step's own span is added.
    pub(super) step: Option<Interval>,
    /// Whether the time since the step before is part of the loop.
    pub(super) counts_gap: bool,
    pub(super) is_spoilt: bool,
    /// `None` if no reading covers the step.
    pub(super) throttle: Option<Throttle>,
}

impl Timeline {
    pub fn new(counts_gap: bool) -> Self {
        Self { counts_gap, ..Self::default() }
    }

    pub fn add(
        &mut self,
        name: Arc<str>,
        is_the_step: bool,
        host: Interval,
        device: Option<OnDevice>,
    ) {
        if is_the_step {
            self.step = Some(host.clone());
        }
        if self.spans.len() == MAX_SPANS {
            self.spoil();
        }
        if !self.is_spoilt {
            self.spans.push(Span { name, host, device });
        }
    }

    pub fn add_throttle(&mut self, throttle: Option<Throttle>) {
        self.throttle = throttle.into_iter().chain(self.throttle).reduce(|a, b| a | b);
    }

    /// A part is missing, so the GPU would look idler than it was.
    pub fn spoil(&mut self) {
        (self.is_spoilt, self.spans) = (true, Vec::new());
    }
}
