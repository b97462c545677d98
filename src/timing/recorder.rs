//! Counts spans in the statistics, their steps and the metrics.
//!
//! A span's own thread counts its host time, so that no queue can lose it. Whoever has the span's
//! GPU time counts that, which is the aggregator unless no entry could be recorded.

use std::cell::RefCell;
use std::fmt::Display;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};
use tracing::Metadata;

use super::dial::Dial;
use super::gpu_time::GpuTime;
use super::labels::LabelNames;
use super::message::HostTime;
use super::resolved::{Resolution, ResolvedQueue};
use super::slices::SliceSink;
use super::usage_totals::UsageTotals;
use crate::analysis::{MAX_NAMES, OTHER_NAMES};
use crate::base::names::{ERROR_TYPE, IO_DIRECTION, TIMER_CLOCK, TIMER_NAME};
use crate::base::{Deadline, JobThread, Notices, UniqueId, Untimed, printable};
use crate::device::{DeviceStream, Fault};
use crate::stats::{Clock, Figures, Finished, Generation, Reported, Row, Statistics};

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
    pub labels: LabelNames,
    pub dial: Dial,
    pub usage: Arc<UsageTotals>,
    /// There is one only if the application has a callback.
    pub resolved: Option<Arc<ResolvedQueue>>,
    /// This tells its rows from another telemetry's, in a thread's cache of recent ones.
    id: UniqueId,
    metrics_thread: Arc<JobThread>,
    /// Those of durations and of queue delays.
    histograms: OnceLock<[Histogram<f64>; 2]>,
    io: OnceLock<Counter<u64>>,
    untimed: Arc<[AtomicU64; Untimed::ALL.len()]>,
    missing_from_histogram: AtomicU64,
    has_failed: AtomicBool,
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
        labels: LabelNames,
    ) -> Self {
        let (metrics_thread, histograms, io, untimed, missing_from_histogram) = Default::default();
        Self {
            usage: UsageTotals::new(labels.clone(), notices.clone()),
            resolved: None,
            dial: Dial::new(),
            statistics,
            notices,
            slices,
            labels,
            id: UniqueId::next(),
            metrics_thread,
            histograms,
            io,
            untimed,
            missing_from_histogram,
            has_failed: AtomicBool::new(false),
        }
    }

    pub fn register_metrics(self: &Arc<Self>, meter: &Meter) {
        let histogram = |(name, description)| {
            let histogram = meter.f64_histogram(name).with_unit("s").with_boundaries(bounds());
            histogram.with_description(description).build()
        };
        let histograms = [
            ("timer.duration", "Duration of spans, on the host or on their GPU stream"),
            ("timer.queue_delay", "From the host entering a span to its GPU stream reaching it"),
        ];
        self.histograms.get_or_init(|| histograms.map(histogram));
        self.usage.register_metrics(meter, self.statistics.clone());
        let io = meter.u64_counter("timer.io").with_unit("By");
        self.io.get_or_init(|| {
            io.with_description("Bytes that timers have sent and received").build()
        });
        let untimed = self.untimed.clone();
        meter
            .u64_observable_counter("tracing_gpu.untimed")
            .with_unit("{span}")
            .with_description("Spans on a GPU stream that were not timed there")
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

    pub fn set_time_one_in(&self, one_in: u64) {
        self.statistics.activity.set_partial(one_in != 1, || self.dial.set(one_in));
    }

    pub fn row(&self, name: &str) -> Arc<Row> {
        let row = self.statistics.rows.named(name);
        if *row.name == *OTHER_NAMES && name != OTHER_NAMES {
            let message = format_args!(
                "there are more than {MAX_NAMES} timer names, so the rest are counted as \
                 {OTHER_NAMES}; put ids in fields, not in span names"
            );
            self.notices.once("timers", "names", message);
        }
        row
    }

    /// Like [`Self::row`], but it spares most spans the lock and the hash of their name.
    pub fn row_of_callsite(&self, metadata: &'static Metadata<'static>) -> Arc<Row> {
        type Recent = [Option<(UniqueId, &'static Metadata<'static>, Arc<Row>)>; 32];
        thread_local!(static RECENT: RefCell<Recent> = const { RefCell::new([const { None }; 32]) });
        let recent = RECENT.try_with(|recent| {
            let slot = &mut recent.borrow_mut()
                [ptr::from_ref(metadata).addr() / size_of::<Metadata>() % 32];
            slot.take_if(|(id, known, _)| *id != self.id || !ptr::eq(*known, metadata));
            slot.get_or_insert_with(|| (self.id, metadata, self.row(metadata.name()))).2.clone()
        });
        recent.unwrap_or_else(|_| self.row(metadata.name()))
    }

    /// Counts a closed span's host time. It goes into the summary only if the span was `opened` there.
    #[inline]
    pub fn record_host(
        &self,
        row: &Row,
        opened: Option<Instant>,
        seconds: f64,
        expects_gpu: bool,
    ) -> Option<Generation> {
        let mut figures = row.lock();
        let generation = opened.map(|created| figures.close(created, seconds, expects_gpu));
        self.report(row, figures, Reported::Duration(Clock::Host), seconds);
        generation
    }

    /// Leaves a time for the histogram.
    #[inline]
    fn report(
        &self,
        row: &Row,
        mut figures: MutexGuard<'_, Figures>,
        kind: Reported,
        seconds: f64,
    ) {
        let unreported = self.histograms.get().map_or(0, |_| figures.add_unreported(kind, seconds));
        drop(figures);
        if matches!(unreported, WAKE_AT | MAX_UNREPORTED) {
            self.relieve(row, kind, unreported);
        }
    }

    #[cold]
    fn relieve(&self, row: &Row, kind: Reported, unreported: usize) {
        match (unreported, kind) {
            (WAKE_AT, _) => self.metrics_thread.wake(),
            (_, Reported::Duration(Clock::Host)) => self.update_row(row, kind),
            // The aggregator must not call a histogram, which may be why nobody has come.
            _ => {
                let count = row.lock().take_unreported(kind).len();
                if let Reported::Duration(_) = kind {
                    self.missing_from_histogram.fetch_add(count as u64, Ordering::Relaxed);
                }
                let message = "timer.duration is too slow for all GPU times";
                self.notices.once("metrics", "slow", message);
            }
        }
    }

    pub fn update_histogram(&self) {
        for row in self.statistics.rows.all() {
            Reported::ALL.into_iter().for_each(|kind| self.update_row(&row, kind));
        }
    }

    fn update_row(&self, row: &Row, kind: Reported) {
        let times = row.lock().take_unreported(kind);
        let Some([durations, delays]) = self.histograms.get().filter(|_| !times.is_empty()) else {
            return;
        };
        let name = KeyValue::new(TIMER_NAME, row.name.clone());
        let (histogram, labels) = match kind {
            Reported::Duration(clock) => {
                (durations, vec![KeyValue::new(TIMER_CLOCK, clock.name()), name])
            }
            Reported::QueueDelay => (delays, vec![name]),
        };
        times.iter().for_each(|&seconds| histogram.record(seconds, &labels));
    }

    /// What the application's callback is to get of a span, if there is a callback.
    pub fn resolution(&self, host: &HostTime, gpu: &GpuTime) -> Option<Resolution> {
        self.resolved.as_ref()?;
        let seconds = gpu.seconds().ok().filter(|_| host.is_on_a_stream);
        Some(Resolution {
            row: host.row.clone(),
            labels: host.labels.clone(),
            host: host.seconds,
            gpu: seconds,
            own_gpu: seconds.and(Some(gpu.own_seconds)),
            queue_delay: gpu.placement().map(|placement| placement.queue_delay),
            share: None,
            request_gpu_time: None,
        })
    }

    pub fn resolve(&self, resolution: Option<Resolution>) {
        if let Some((queue, resolution)) = self.resolved.as_ref().zip(resolution) {
            queue.push(resolution);
        }
    }

    /// Counts a closed span's GPU time, if it was on a stream, and adds the span to its step.
    pub fn finish(&self, host: HostTime, gpu: &GpuTime) {
        let HostTime { row, is_on_a_stream, .. } = &host;
        let gpu_seconds = gpu.seconds().ok().filter(|_| *is_on_a_stream);
        if *is_on_a_stream {
            let mut figures = row.lock();
            if let Some(generation) = host.generation {
                figures.add_gpu(generation, gpu.seconds());
            }
            match gpu.seconds() {
                Ok(seconds) => self.report(row, figures, Reported::Duration(Clock::Gpu), seconds),
                Err(reason) => self.count_untimed(reason),
            }
        }
        if let Some(placement) = gpu.placement() {
            self.report(row, row.lock(), Reported::QueueDelay, placement.queue_delay);
        }
        let Some(step) = &host.step else { return };
        let (name, expects_gpu) = (row.name.clone(), *is_on_a_stream);
        step.add(Finished { name, host_seconds: host.seconds, expects_gpu, gpu_seconds });
    }

    pub fn count_untimed(&self, reason: Untimed) {
        self.untimed[reason as usize].fetch_add(1, Ordering::Relaxed);
    }

    /// The bytes go into the summary only if `is_counted`.
    #[inline]
    pub fn record_bytes(&self, row: &Row, [sent, received]: [u64; 2], is_counted: bool) {
        if (sent, received) != (0, 0) {
            self.record_some_bytes(row, [sent, received], is_counted);
        }
    }

    fn record_some_bytes(&self, row: &Row, [sent, received]: [u64; 2], is_counted: bool) {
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

    /// Warns, the first time, that spans go untimed for `reason`, which it returns.
    #[cold]
    pub fn explain(&self, reason: Untimed, detail: impl Display) -> Untimed {
        self.explain_as(reason.as_str(), reason, detail)
    }

    /// Likewise, the first time for this `cause`.
    pub fn explain_as(
        &self,
        cause: &'static str,
        reason: Untimed,
        detail: impl Display,
    ) -> Untimed {
        let message = format_args!("spans have no GPU time ({}): {detail}", reason.as_str());
        self.notices.once("untimed", cause, message);
        reason
    }

    /// Returns true only once, for whoever is to report a sticky error.
    pub fn is_first_failure(&self) -> bool {
        !self.has_failed.swap(true, Ordering::Relaxed)
    }

    pub fn explain_fault(&self, fault: Fault, stream: &DeviceStream) -> Untimed {
        let reason = fault.reason();
        if let (Fault::OfClock(_), Some(device)) = (fault, stream.label.device()) {
            let (why, id) = (reason.as_str(), printable(device.id()));
            let words = stream.explanation(reason).unwrap_or_else(|| fault.to_string());
            let message = format_args!("spans on {id} have no GPU time ({why}): {words}");
            self.notices.once("untimed", format!("{id} {why}"), message);
        } else if !fault.is_ordinary() {
            self.explain(reason, fault);
        }
        reason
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
