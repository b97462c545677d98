//! The way from a timer to the span processor that we wrap.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use opentelemetry_sdk::trace::{SpanData, SpanProcessor};

use crate::base::lock;

/// A quarter of the queue of the SDK's batch processor.
const BURST: usize = 512;
const BURST_WINDOW: Duration = Duration::from_millis(100);
/// After a failed flush the collector is down, and waiting for it again would only delay results.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);

pub trait Release: Send + Sync {
    /// Passes on a span that was held. This may block, so it is not for application threads.
    fn release(&self, span: SpanData);
}

pub struct Outlet<P> {
    pub processor: P,
    pace: Mutex<Pace>,
}

struct Pace {
    released: usize,
    since: Instant,
    failed_at: Option<Instant>,
}

impl<P> Outlet<P> {
    pub fn new(processor: P) -> Self {
        let pace = Pace { released: 0, since: Instant::now(), failed_at: None };
        Self { processor, pace: Mutex::new(pace) }
    }
}

impl Pace {
    fn count_and_ask_for_flush(&mut self) -> bool {
        if self.released >= BURST || self.since.elapsed() > BURST_WINDOW {
            (self.released, self.since) = (0, Instant::now());
        }
        self.released += 1;
        self.released == BURST && self.failed_at.is_none_or(|at| at.elapsed() > PAUSE_AFTER_FAILURE)
    }
}

impl<P: SpanProcessor> Release for Outlet<P> {
    // When a long kernel ends, thousands of spans are ready at once. A batch processor would drop
    // most of them without a word, so it gets to empty its queue in between.
    fn release(&self, span: SpanData) {
        self.processor.on_end(span);
        let flush = lock(&self.pace).count_and_ask_for_flush();
        if flush && self.processor.force_flush().is_err() {
            lock(&self.pace).failed_at = Some(Instant::now());
        }
    }
}
