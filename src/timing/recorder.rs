//! Counts finished timers: the summary, the histogram and the reasons for missing GPU time.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Histogram, Meter};

use super::tally::Tally;
use crate::base::names::{ERROR_TYPE, TIMER_CLOCK, TIMER_NAME};
use crate::base::{Notices, Untimed};
use crate::summary::{MAX_NAMES, OTHER_NAMES, Row, Statistics};
use crate::sys::Fault;

pub struct Recorder {
    pub statistics: Statistics,
    pub notices: Arc<Notices>,
    histogram: OnceLock<Histogram<f64>>,
    untimed: Arc<[AtomicU64; Untimed::ALL.len()]>,
}

/// 1, 2, 5 × 10ⁿ from 1 µs to 500 s. The SDK's default bounds are meant for milliseconds.
fn bounds() -> Vec<f64> {
    let microseconds = (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u32.pow(power)));
    microseconds.map(|bound| f64::from(bound) / 1e6).collect()
}

impl Recorder {
    pub fn new(notices: Arc<Notices>) -> Self {
        Self {
            statistics: Statistics::default(),
            notices,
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

    pub fn record_host(&self, name: &str, seconds: f64, expects_gpu: bool) -> Arc<Row> {
        let row = self.statistics.row(name);
        if *row.name != *name {
            let message = format_args!(
                "there are more than {MAX_NAMES} timer names, so the rest are counted as \
                 {OTHER_NAMES}; put ids in fields, not in span names"
            );
            self.notices.once("timers", "names", message);
        }
        row.add_host(seconds, expects_gpu);
        self.observe(&row, "host", seconds);
        row
    }

    pub fn record_gpu(&self, row: &Row, tally: &Tally) {
        match tally.seconds() {
            Ok(seconds) => {
                if let Some(device) = tally.stream.as_ref().and_then(|stream| stream.device()) {
                    self.statistics.note_device(device.ordinal, &device.name);
                }
                self.observe(row, "gpu", seconds);
            }
            Err(reason) => _ = self.untimed[reason as usize].fetch_add(1, Ordering::Relaxed),
        }
        row.add_gpu(tally.seconds().ok());
    }

    fn observe(&self, row: &Row, clock: &'static str, seconds: f64) {
        if let Some(histogram) = self.histogram.get() {
            let name = KeyValue::new(TIMER_NAME, row.name.clone());
            histogram.record(seconds, &[KeyValue::new(TIMER_CLOCK, clock), name]);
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
