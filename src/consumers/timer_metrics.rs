//! The metrics of each timer: `timer.duration`, `timer.queue_delay`, `timer.io`, and the count of
//! spans that were not timed.
//!
//! A histogram is the application's code if the meter provider is. So times wait in a queue for a
//! thread of their own, or for the next collection.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Histogram, Meter};

use crate::base::names::{ERROR_TYPE, IO_DIRECTION, TIMER_CLOCK, TIMER_NAME};
use crate::base::{Deadline, Notices, Queue, Untimed, Weigh};
use crate::records::{Consumer, FinishedSpan};
use crate::stats::Rows;

/// Only this many host times may wait, so that they never take the room of GPU times.
const MAX_HOST_TIMES: usize = 65_536;
/// The rest is twice the entries that may be pending by default, which may all finish at once.
const MAX_WAITING: usize = MAX_HOST_TIMES + 131_072;
const WAKE_AT: usize = 2048;
/// This is for a provider whose views drop the counter that empties the queue at each collection.
const RECORD_EVERY: Duration = Duration::from_secs(2);

pub struct TimerMetrics {
    queue: Queue<Times>,
    histograms: OnceLock<Histograms>,
    untimed: [AtomicU64; Untimed::ALL.len()],
    rows: Arc<Rows>,
    notices: Arc<Notices>,
}

/// One span's, in seconds.
enum Times {
    Host { name: Arc<str>, seconds: f64 },
    Gpu { name: Arc<str>, seconds: f64, queue_delay: Option<f64> },
}

impl Weigh for Times {
    fn weight(&self) -> usize {
        if matches!(self, Self::Host { .. }) { size_of::<Self>() } else { 0 }
    }
}

struct Histograms {
    duration: Histogram<f64>,
    queue_delay: Histogram<f64>,
}

impl Histograms {
    fn new(meter: &Meter) -> Self {
        // 1, 2, 5 × 10ⁿ from 1 µs to 500 s. The SDK's default bounds are meant for milliseconds.
        let microseconds = (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u32.pow(power)));
        let bounds = Vec::from_iter(microseconds.map(|bound| f64::from(bound) / 1e6));
        let histogram = |name, description| {
            let builder = meter.f64_histogram(name).with_unit("s").with_description(description);
            builder.with_boundaries(bounds.clone()).build()
        };
        Self {
            duration: histogram(
                "timer.duration",
                "Duration of spans, on the host or on their GPU stream",
            ),
            queue_delay: histogram(
                "timer.queue_delay",
                "From the host entering a span to its GPU stream reaching it",
            ),
        }
    }

    fn record(&self, times: Times) {
        let (name, clock, seconds, queue_delay) = match times {
            Times::Host { name, seconds } => (name, "host", seconds, None),
            Times::Gpu { name, seconds, queue_delay } => (name, "gpu", seconds, queue_delay),
        };
        let name = KeyValue::new(TIMER_NAME, name);
        self.duration.record(seconds, &[KeyValue::new(TIMER_CLOCK, clock), name.clone()]);
        if let Some(seconds) = queue_delay {
            self.queue_delay.record(seconds, &[name]);
        }
    }
}

impl TimerMetrics {
    pub fn new(rows: Arc<Rows>, notices: Arc<Notices>) -> Self {
        let (histograms, untimed) = Default::default();
        let queue = Queue::new(MAX_WAITING, MAX_HOST_TIMES * size_of::<Times>(), WAKE_AT);
        Self { queue, histograms, untimed, rows, notices }
    }

    fn record_waiting(&self) {
        if let Some(histograms) = self.histograms.get() {
            self.queue.take_all(|times| histograms.record(times));
        }
    }

    fn register_untimed(self: Arc<Self>, meter: &Meter) {
        meter
            .u64_observable_counter("tracing_gpu.untimed")
            .with_unit("{span}")
            .with_description("Spans on a GPU stream that were not timed there")
            .with_callback(move |counter| {
                // A collection runs its callbacks before it reads its histograms.
                self.record_waiting();
                for reason in Untimed::ALL {
                    let count = self.untimed[reason as usize].load(Ordering::Relaxed);
                    counter.observe(count, &[KeyValue::new(ERROR_TYPE, reason.as_str())]);
                }
            })
            .build();
    }

    fn register_io(&self, meter: &Meter) {
        let rows = self.rows.clone();
        meter
            .u64_observable_counter("timer.io")
            .with_unit("By")
            .with_description("Bytes that timers have sent and received")
            .with_callback(move |counter| {
                for row in rows.all() {
                    let both = ["transmit", "receive"].into_iter().zip(row.bytes_since_start());
                    for (direction, bytes) in both.filter(|&(_, bytes)| bytes > 0) {
                        let name = KeyValue::new(TIMER_NAME, row.name.clone());
                        counter.observe(bytes, &[KeyValue::new(IO_DIRECTION, direction), name]);
                    }
                }
            })
            .build();
    }
}

impl Consumer for TimerMetrics {
    fn take_closed_span(&self, span: &FinishedSpan) {
        let Some(histograms) = self.histograms.get() else { return };
        let times = Times::Host { name: span.row.name.clone(), seconds: span.host_seconds };
        // With no room, the span's own thread does the work, which is backpressure and loses nothing.
        if let Err((_, times)) = self.queue.try_push(times) {
            histograms.record(times);
        }
    }

    fn take_timed_span(&self, span: &FinishedSpan) {
        let untimed = match span.gpu_outcome() {
            Some(Ok(_)) if span.was_exported_early => Some(Untimed::Overflow),
            outcome => outcome.and_then(Result::err),
        };
        if let Some(reason) = untimed {
            self.untimed[reason as usize].fetch_add(1, Ordering::Relaxed);
        }
        let Some(seconds) = span.gpu_seconds().filter(|_| self.histograms.get().is_some()) else {
            return;
        };
        let queue_delay = span.gpu.placement().map(|placement| placement.queue_delay);
        if !self.queue.push(Times::Gpu { name: span.row.name.clone(), seconds, queue_delay }) {
            self.notices.once("metrics", "slow", "timer.duration is too slow for all GPU times");
        }
    }

    fn register_metrics(self: Arc<Self>, meter: &Meter) {
        self.histograms.get_or_init(|| Histograms::new(meter));
        self.register_io(meter);
        self.clone().register_untimed(meter);
        let own = self.clone();
        // Without this thread, each collection still empties the queue.
        _ = self.queue.start("tgpu-metrics", move || {
            own.record_waiting();
            Some(RECORD_EVERY)
        });
    }

    fn flush(&self, deadline: Deadline) -> bool {
        self.queue.flush(deadline)
    }

    fn stop(&self, deadline: Deadline) {
        self.queue.stop(deadline);
        if let missing @ 1.. = self.queue.lost().total() {
            let message = format_args!("timer.duration was too slow to take {missing} GPU times");
            self.notices.once("metrics", "histogram", message);
        }
    }
}
