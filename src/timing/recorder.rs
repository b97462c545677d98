//! Counts spans in the statistics, their steps and the metrics.
//!
//! A span's own thread counts its host time, so that no queue can lose it. Whoever has the span's
//! GPU time counts that, which is the aggregator unless no entry could be recorded.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};

use super::gpu_time::GpuTime;
use super::message::HostTime;
use super::slices::SliceSink;
use crate::base::names::{ERROR_TYPE, IO_DIRECTION, TIMER_CLOCK, TIMER_NAME};
use crate::base::{Deadline, JobThread, Notices, Untimed};
use crate::summary::{Clock, Finished, MAX_NAMES, OTHER_NAMES, OnDevice, Row, Statistics};
use crate::sys::Fault;

/// The histogram is the application's code, and the SDK's has a lock that all threads share. So
/// times wait in their rows for the metrics thread, which is woken for this many in one row.
const WAKE_AT: usize = 2048;
const MAX_UNREPORTED: usize = 32 * WAKE_AT;
/// This is for a provider whose views drop the gauge that updates the histogram at each collection.
const UPDATE_EVERY: Duration = Duration::from_secs(2);

pub struct Recorder {
    pub statistics: Arc<Statistics>,
    pub notices: Arc<Notices>,
    pub slices: Option<Arc<dyn SliceSink>>,
    metrics_thread: Arc<JobThread>,
    histogram: OnceLock<Histogram<f64>>,
    io: OnceLock<Counter<u64>>,
    untimed: Arc<[AtomicU64; Untimed::ALL.len()]>,
    missing_from_histogram: AtomicU64,
}

/// 1, 2, 5 × 10ⁿ from 1 µs to 500 s. The SDK's default bounds are meant for milliseconds.
fn bounds() -> Vec<f64> {
    let microseconds = (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u32.pow(power)));
    microseconds.map(|bound| f64::from(bound) / 1e6).collect()
}

impl Recorder {
    pub fn new(
        statistics: Arc<Statistics>,
        notices: Arc<Notices>,
        slices: Option<Arc<dyn SliceSink>>,
    ) -> Self {
        let (metrics_thread, histogram, io, untimed, missing_from_histogram) = Default::default();
        Self {
            statistics,
            notices,
            slices,
            metrics_thread,
            histogram,
            io,
            untimed,
            missing_from_histogram,
        }
    }

    pub fn register_metrics(self: &Arc<Self>, meter: &Meter) {
        let histogram =
            meter.f64_histogram("timer.duration").with_unit("s").with_boundaries(bounds());
        let description = "Duration of spans, on the host or on their GPU stream";
        self.histogram.get_or_init(|| histogram.with_description(description).build());
        let io = meter.u64_counter("timer.io").with_unit("By");
        self.io.get_or_init(|| {
            io.with_description("Bytes that timers have sent and received").build()
        });
        let untimed = self.untimed.clone();
        meter
            .u64_observable_counter("tracing_gpu.untimed")
            .with_unit("{span}")
            .with_description("Spans on a GPU stream that could not be timed")
            .with_callback(move |counter| {
                for reason in Untimed::ALL {
                    let count = untimed[reason as usize].load(Ordering::Relaxed);
                    counter.observe(count, &[KeyValue::new(ERROR_TYPE, reason.as_str())]);
                }
            })
            .build();
        let own = self.clone();
        // Without this thread, each collection still updates the histogram.
        _ = self.metrics_thread.start("tgpu-metrics", move || {
            own.update_histogram();
            Some(UPDATE_EVERY)
        });
    }

    pub fn row(&self, name: &str) -> Arc<Row> {
        let row = self.statistics.rows.named(name);
        if *row.name != *name {
            let message = format_args!(
                "there are more than {MAX_NAMES} timer names, so the rest are counted as \
                 {OTHER_NAMES}; put ids in fields, not in span names"
            );
            self.notices.once("timers", "names", message);
        }
        row
    }

    /// Leaves a time for the histogram.
    pub fn report(&self, row: &Row, clock: Clock, seconds: f64) {
        if self.histogram.get().is_none() {
            return;
        }
        match (row.add_unreported(clock, seconds), clock) {
            (WAKE_AT, _) => self.metrics_thread.wake(),
            (MAX_UNREPORTED, Clock::Host) => self.update_row(row, clock),
            // The aggregator must not call the histogram, which may be why nobody has come.
            (MAX_UNREPORTED, Clock::Gpu) => {
                let count = row.take_unreported(clock).len();
                self.missing_from_histogram.fetch_add(count as u64, Ordering::Relaxed);
            }
            _ => {}
        }
    }

    pub fn update_histogram(&self) {
        for row in self.statistics.rows.all() {
            [Clock::Host, Clock::Gpu].into_iter().for_each(|clock| self.update_row(&row, clock));
        }
    }

    fn update_row(&self, row: &Row, clock: Clock) {
        let times = row.take_unreported(clock);
        if let Some(histogram) = self.histogram.get().filter(|_| !times.is_empty()) {
            let labels = [
                KeyValue::new(TIMER_CLOCK, clock.name()),
                KeyValue::new(TIMER_NAME, row.name.clone()),
            ];
            times.iter().for_each(|&seconds| histogram.record(seconds, &labels));
        }
    }

    /// Counts a closed span's GPU time, if it was on a stream, and adds the span to its step.
    pub fn finish(&self, host: HostTime, gpu: &GpuTime) {
        let HostTime { row, is_on_a_stream, .. } = &host;
        let gpu_seconds = gpu.seconds().ok().filter(|_| *is_on_a_stream);
        if *is_on_a_stream {
            match gpu.seconds() {
                Ok(seconds) => self.report(row, Clock::Gpu, seconds),
                Err(reason) => self.count_untimed(reason),
            }
            if let Some(generation) = host.generation {
                row.add_gpu(generation, gpu_seconds);
            }
        }
        let Some(step) = &host.step else { return };
        step.add(Finished {
            name: row.name.clone(),
            is_the_step: host.is_the_step,
            host_seconds: host.seconds,
            on_host: host.interval,
            expects_gpu: *is_on_a_stream,
            gpu_seconds,
            on_device: gpu.placement().map(|placed| OnDevice {
                stream: placed.stream,
                queued: placed.entered,
                start: placed.start.instant,
                end: placed.end.instant,
            }),
            throttle: gpu.throttle,
        });
    }

    pub fn count_untimed(&self, reason: Untimed) {
        self.untimed[reason as usize].fetch_add(1, Ordering::Relaxed);
    }

    /// The bytes go into the summary only if `is_counted`.
    pub fn record_bytes(&self, row: &Row, [sent, received]: [u64; 2], is_counted: bool) {
        if is_counted && (sent, received) != (0, 0) {
            row.add_bytes(sent, received);
        }
        for (direction, bytes) in [("transmit", sent), ("receive", received)] {
            if let Some(counter) = self.io.get().filter(|_| bytes > 0) {
                let name = KeyValue::new(TIMER_NAME, row.name.clone());
                counter.add(bytes, &[KeyValue::new(IO_DIRECTION, direction), name]);
            }
        }
    }

    /// Warns, the first time, that spans go untimed for `reason`, which it returns.
    pub fn explain(&self, reason: Untimed, detail: impl std::fmt::Display) -> Untimed {
        let name = reason.as_str();
        self.notices.once(
            "untimed",
            name,
            format_args!("spans have no GPU time ({name}): {detail}"),
        );
        reason
    }

    pub fn explain_fault(&self, fault: Fault) -> Untimed {
        if fault.is_ordinary() { fault.reason() } else { self.explain(fault.reason(), fault) }
    }

    /// Waits until the histogram has every time so far.
    pub fn flush(&self, deadline: Deadline) -> bool {
        self.metrics_thread.run_once_more(deadline)
    }

    pub fn stop(&self, deadline: Deadline) {
        self.metrics_thread.stop(deadline);
        if let missing @ 1.. = self.missing_from_histogram.load(Ordering::Relaxed) {
            let message = format_args!("timer.duration was too slow to take {missing} GPU times");
            self.notices.once("metrics", "histogram", message);
        }
    }
}
