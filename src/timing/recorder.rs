//! Counts finished timers: their metrics, and the reasons for missing GPU time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};

use super::slices::SliceSink;
use super::tally::Tally;
use crate::base::names::{ERROR_TYPE, IO_DIRECTION, TIMER_CLOCK, TIMER_NAME};
use crate::base::{Alarm, Notices, Untimed};
use crate::summary::{MAX_NAMES, OTHER_NAMES, Row, Statistics};
use crate::sys::Fault;

/// The SDK's histogram has a lock that all threads share, so host times wait in their rows for the
/// resolver. It is woken for this many in one row, and if it does not come we stop waiting.
const WAKE_AT: usize = 2048;
const STOP_WAITING_AT: usize = 32 * WAKE_AT;

pub struct Recorder {
    pub statistics: Arc<Statistics>,
    pub notices: Arc<Notices>,
    pub slices: Option<Arc<dyn SliceSink>>,
    resolver: Arc<Alarm>,
    is_report_due: AtomicBool,
    histogram: OnceLock<Histogram<f64>>,
    io: OnceLock<Counter<u64>>,
    untimed: Arc<[AtomicU64; Untimed::ALL.len()]>,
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
        resolver: Arc<Alarm>,
    ) -> Self {
        Self {
            statistics,
            io: OnceLock::new(),
            notices,
            slices,
            resolver,
            is_report_due: AtomicBool::new(false),
            histogram: OnceLock::new(),
            untimed: Arc::default(),
        }
    }

    pub fn register_metrics(&self, meter: &Meter) {
        self.histogram.get_or_init(|| {
            meter
                .f64_histogram("timer.duration")
                .with_unit("s")
                .with_description("Duration of spans, on the host or on their GPU stream")
                .with_boundaries(bounds())
                .build()
        });
        self.io.get_or_init(|| {
            let counter = meter.u64_counter("timer.io").with_unit("By");
            counter.with_description("Bytes that timers have sent and received").build()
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

    pub fn record_host(&self, row: &Row, seconds: f64) {
        match self.histogram.get().map(|_| row.add_unreported(seconds)) {
            Some(WAKE_AT) => {
                self.is_report_due.store(true, Ordering::Relaxed);
                self.resolver.ring();
            }
            Some(STOP_WAITING_AT) => self.observe(row, "host", &row.take_unreported()),
            _ => {}
        }
    }

    pub fn take_report_due(&self) -> bool {
        self.is_report_due.swap(false, Ordering::Relaxed)
    }

    /// Brings the histogram up to date.
    pub fn report_host_times(&self) {
        if self.histogram.get().is_some() {
            let rows = self.statistics.rows.all();
            rows.iter().for_each(|row| self.observe(row, "host", &row.take_unreported()));
        }
    }

    pub fn record_gpu(&self, row: &Row, tally: &Tally) {
        match tally.seconds() {
            Ok(seconds) => {
                let device = tally.stream.as_ref().and_then(|stream| stream.device());
                device.inspect(|device| self.statistics.note_device(device));
                self.observe(row, "gpu", &[seconds]);
            }
            Err(reason) => _ = self.untimed[reason as usize].fetch_add(1, Ordering::Relaxed),
        }
    }

    /// They go into the summary only if `is_counted`.
    pub fn record_bytes(&self, row: &Row, sent: u64, received: u64, is_counted: bool) {
        if sent == 0 && received == 0 {
            return;
        }
        if is_counted {
            row.add_bytes(sent, received);
        }
        for (direction, bytes) in [("transmit", sent), ("receive", received)] {
            if let Some(counter) = self.io.get().filter(|_| bytes > 0) {
                let name = KeyValue::new(TIMER_NAME, row.name.clone());
                counter.add(bytes, &[KeyValue::new(IO_DIRECTION, direction), name]);
            }
        }
    }

    fn observe(&self, row: &Row, clock: &'static str, times: &[f64]) {
        if let Some(histogram) = self.histogram.get().filter(|_| !times.is_empty()) {
            let labels =
                [KeyValue::new(TIMER_CLOCK, clock), KeyValue::new(TIMER_NAME, row.name.clone())];
            times.iter().for_each(|&seconds| histogram.record(seconds, &labels));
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
}
