//! The metrics of each timer: `timer.duration`, `timer.queue_delay`, `timer.io`, and the count of
//! spans that were not timed.
//!
//! A histogram is the application's code if the meter provider is. So times wait in a queue for a
//! thread of their own, or for the next collection.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Histogram, Meter};

use crate::base::names::{
    ERROR_TYPE, GPU_CLOCK, HOST_CLOCK, IO_DIRECTION, TIMER_CLOCK, TIMER_DURATION, TIMER_NAME,
};
use crate::base::{Deadline, Notices, PerProvider, Queue, Untimed, Weigh};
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
    histograms: PerProvider<Histograms>,
    untimed: [AtomicU64; Untimed::ALL.len()],
    rows: Arc<Rows>,
    notices: Arc<Notices>,
}

/// One span's, in seconds.
struct Times {
    name: Arc<str>,
    is_on_gpu: bool,
    seconds: f64,
    queue_delay: Option<f64>,
}

impl Weigh for Times {
    /// Only host times weigh anything, so the limit on weight is the limit on their number.
    fn weight(&self) -> usize {
        usize::from(!self.is_on_gpu)
    }
}

struct Histograms {
    duration: Histogram<f64>,
    queue_delay: Histogram<f64>,
}

/// 1, 2, 5 × 10ⁿ from 1 µs to 500 s. The SDK's default bounds are meant for milliseconds.
fn coarse_microseconds() -> impl Iterator<Item = u32> {
    (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u32.pow(power)))
}

fn in_seconds(microseconds: impl IntoIterator<Item = u32>) -> Vec<f64> {
    microseconds.into_iter().map(|bound| f64::from(bound) / 1e6).collect()
}

/// The coarse bounds, and ten a decade from 1 ms to a minute, where a service's latencies are.
pub fn duration_bounds() -> Vec<f64> {
    const FIRST_DECADE: [u32; 10] = [1000, 1250, 1600, 2000, 2500, 3200, 4000, 5000, 6300, 8000];
    let fine = (0..5).flat_map(|power| FIRST_DECADE.map(|bound| bound * 10u32.pow(power)));
    let fine = fine.filter(|&bound| bound <= 63_000_000);
    in_seconds(BTreeSet::from_iter(coarse_microseconds().chain(fine)))
}

impl Histograms {
    fn new(meter: &Meter) -> Self {
        let histogram = |name, description, bounds| {
            let builder = meter.f64_histogram(name).with_unit("s").with_description(description);
            builder.with_boundaries(bounds).build()
        };
        Self {
            duration: histogram(
                TIMER_DURATION,
                "Duration of spans, on the host or on their GPU stream",
                duration_bounds(),
            ),
            queue_delay: histogram(
                "timer.queue_delay",
                "From the host entering a span to its GPU stream reaching it",
                in_seconds(coarse_microseconds()),
            ),
        }
    }

    fn record(&self, times: &Times) {
        let clock =
            KeyValue::new(TIMER_CLOCK, if times.is_on_gpu { GPU_CLOCK } else { HOST_CLOCK });
        let name = KeyValue::new(TIMER_NAME, times.name.clone());
        self.duration.record(times.seconds, &[clock, name.clone()]);
        if let Some(seconds) = times.queue_delay {
            self.queue_delay.record(seconds, &[name]);
        }
    }
}

impl TimerMetrics {
    pub fn new(rows: Arc<Rows>, notices: Arc<Notices>) -> Self {
        let (histograms, untimed) = Default::default();
        let queue = Queue::new(MAX_WAITING, MAX_HOST_TIMES, WAKE_AT);
        Self { queue, histograms, untimed, rows, notices }
    }

    fn record(&self, times: &Times) {
        self.histograms.iter().for_each(|histograms| histograms.record(times));
    }

    fn record_waiting(&self) {
        self.queue.take_all(|times| self.record(&times));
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
        if self.histograms.is_empty() {
            return;
        }
        let (name, seconds) = (span.row.name.clone(), span.host_seconds);
        let times = Times { name, is_on_gpu: false, seconds, queue_delay: None };
        // With no room, the span's own thread does the work, which is backpressure and loses nothing.
        if let Err((_, times)) = self.queue.try_push(times) {
            self.record(&times);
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
        let Some(seconds) = span.gpu_seconds().filter(|_| !self.histograms.is_empty()) else {
            return;
        };
        let queue_delay = span.gpu.placement().map(|placement| placement.queue_delay);
        let times = Times { name: span.row.name.clone(), is_on_gpu: true, seconds, queue_delay };
        if !self.queue.push(times) {
            self.notices.once("metrics", "slow", "timer.duration is too slow for all GPU times");
        }
    }

    fn register_metrics(self: Arc<Self>, meter: &Meter) {
        let has_thread = !self.histograms.is_empty();
        self.histograms.add(Histograms::new(meter));
        self.register_io(meter);
        self.clone().register_untimed(meter);
        if has_thread {
            return;
        }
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
