//! The counters `gpu.time` and `gpu.stream.busy`, with the bounds on their attributes.
//!
//! The aggregator adds to them and a collection reads them, so it never calls the meter provider.

use std::sync::{Arc, Mutex};

use foldhash::{HashMap, HashSet};
use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

use crate::analysis::{NameId, OTHER_NAMES};
use crate::base::names::{GPU_STREAM_NAME, GPU_TIME, HW_ID, TIMER_NAME};
use crate::base::{Notices, lock};
use crate::device::Device;
use crate::records::{Consumer, FinishedEntry, Outcome};
use crate::stats::Rows;
use crate::usage::{
    Division, Holder, LabelNames, LabelValues, MAX_GPU_TIME_SERIES, SHARED, Segment, divide,
};

const MAX_VALUES: usize = 1000;
const MAX_VALUE_BYTES: usize = 256;

/// Spans of two threads overlap for a moment in many a program that has no use for the warning.
const SHARED_SECONDS_WORTH_A_WARNING: f64 = 0.02;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Timer {
    Named(NameId),
    Shared,
    Pooled,
}

/// A device's id, with a timer and its labels or with a stream's name.
type TimeSeries = (Arc<str>, Timer, LabelValues);
type BusySeries = (Arc<str>, Option<Arc<str>>);

pub struct GpuTimeMetrics {
    totals: Mutex<Totals>,
    rows: Arc<Rows>,
    labels: LabelNames,
    notices: Arc<Notices>,
}

#[derive(Default)]
struct Totals {
    time: HashMap<TimeSeries, f64>,
    busy: HashMap<BusySeries, f64>,
    /// For each label, the values that have series of their own.
    values: HashMap<usize, HashSet<Arc<str>>>,
    /// The time that could not be given to a timer, a label or a request.
    undivided: f64,
}

impl GpuTimeMetrics {
    pub fn new(rows: Arc<Rows>, labels: LabelNames, notices: Arc<Notices>) -> Self {
        Self { totals: Mutex::default(), rows, labels, notices }
    }

    fn add_time(&self, mut series: TimeSeries, seconds: f64) {
        let Totals { time, values, .. } = &mut *lock(&self.totals);
        if let Some(total) = time.get_mut(&series) {
            return *total += seconds;
        }
        for (label, value) in series.2.0.iter_mut().enumerate() {
            let (Some(value), known) = (value, values.entry(label).or_default()) else { continue };
            if &**value == SHARED {
                continue;
            } else if known.len() < MAX_VALUES && value.len() <= MAX_VALUE_BYTES {
                known.insert(value.clone());
            } else if !known.contains(value) {
                *value = OTHER_NAMES.into();
                let name = &self.labels.0[label];
                let message = format_args!(
                    "the label {name:?} has more than {MAX_VALUES} values, or one longer than \
                     {MAX_VALUE_BYTES} bytes, so gpu.time counts those as {OTHER_NAMES}"
                );
                self.notices.once("labels", name.to_string(), message);
            }
        }
        if time.len() >= MAX_GPU_TIME_SERIES && !time.contains_key(&series) {
            // Bills go by the labels, so those are pooled last.
            let pooled = (series.0.clone(), Timer::Pooled, series.2.clone());
            let has_room = time.len() < MAX_GPU_TIME_SERIES * 3 / 2 || time.contains_key(&pooled);
            let (count, what) = if has_room {
                series = pooled;
                (MAX_GPU_TIME_SERIES, "timer's name")
            } else {
                series.2.0.iter_mut().flatten().for_each(|value| *value = OTHER_NAMES.into());
                (time.len(), "labels")
            };
            let message = format_args!(
                "gpu.time has {count} series, so any further one has {OTHER_NAMES} for its {what}; \
                 use fewer labels or timer names"
            );
            self.notices.once("label series", what, message);
        }
        *time.entry(series).or_default() += seconds;
    }

    fn add_divided(&self, device: &Device, timer: Timer, parts: Division, seconds: f64) {
        for (labels, fraction) in parts {
            self.add_time((device.id().clone(), timer, labels), seconds * fraction);
        }
    }

    fn add_undivided(&self, seconds: f64) {
        let undivided = &mut lock(&self.totals).undivided;
        *undivided += seconds;
        if *undivided >= SHARED_SECONDS_WORTH_A_WARNING {
            let message = format_args!(
                "spans of several threads overlap on one stream, and events cannot tell whose kernels \
                 ran then. A name or label on which they differ is {SHARED} in gpu.time, and of two \
                 requests neither pays. A stream for each worker would divide it"
            );
            self.notices.once("timers", "shared stream", message);
        }
    }

    fn add_busy(&self, mut series: BusySeries, seconds: f64) {
        let busy = &mut lock(&self.totals).busy;
        if busy.len() >= MAX_VALUES && !busy.contains_key(&series) {
            series.1 = Some(OTHER_NAMES.into());
            let message = format_args!(
                "streams have more than {MAX_VALUES} names, so gpu.stream.busy counts the rest as \
                 {OTHER_NAMES}"
            );
            self.notices.once("stream names", "", message);
        }
        *busy.entry(series).or_default() += seconds;
    }
}

impl Consumer for GpuTimeMetrics {
    fn take_entry(&self, entry: &FinishedEntry) {
        let Outcome::Measured(time) = &entry.outcome else { return };
        let (timer, labels) = (Timer::Named(entry.position.name), divide(entry.labels.as_deref()));
        self.add_divided(&time.device, timer, labels, time.parts.own);
        self.add_busy((time.device.id().clone(), time.stream.name()), time.parts.busy);
    }

    fn take_abandoned_entry(&self, device: &Device, entry: &Holder, seconds: f64) {
        self.add_divided(
            device,
            Timer::Named(entry.name),
            divide(entry.labels.as_deref()),
            seconds,
        );
    }

    fn take_segment(&self, segment: &Segment<'_>) {
        let Some(rivalry) = &segment.rivalry else { return };
        let timer = segment.timers.own.map_or(Timer::Shared, Timer::Named);
        self.add_divided(segment.device, timer, rivalry.labels.clone(), segment.seconds);
        let mut values = rivalry.labels.iter().flat_map(|(labels, _)| labels.iter());
        if rivalry.is_unbilled || timer == Timer::Shared || values.any(|own| &**own.1 == SHARED) {
            self.add_undivided(segment.seconds);
        }
    }

    fn register_metrics(self: Arc<Self>, meter: &Meter) {
        let own = self.clone();
        meter
            .f64_observable_counter(GPU_TIME)
            .with_unit("s")
            .with_description(
                "Time for which timers held their stream, without the timers inside them",
            )
            .with_callback(move |counter| {
                let all = lock(&own.totals).time.clone();
                for ((device, timer, values), seconds) in all {
                    let labels = (values.iter())
                        .map(|(at, value)| KeyValue::new(own.labels.0[at].clone(), value.clone()));
                    let timer = match timer {
                        Timer::Named(name) => own.rows.name(name),
                        Timer::Shared => SHARED.into(),
                        Timer::Pooled => OTHER_NAMES.into(),
                    };
                    let all = labels
                        .chain([KeyValue::new(TIMER_NAME, timer), KeyValue::new(HW_ID, device)]);
                    counter.observe(seconds, &Vec::from_iter(all));
                }
            })
            .build();
        meter
            .f64_observable_counter("gpu.stream.busy")
            .with_unit("s")
            .with_description("Time for which a stream had timed work unfinished")
            .with_callback(move |counter| {
                let all = lock(&self.totals).busy.clone();
                for ((device, stream), seconds) in all {
                    let mut attributes = vec![KeyValue::new(HW_ID, device)];
                    attributes.extend(stream.map(|name| KeyValue::new(GPU_STREAM_NAME, name)));
                    counter.observe(seconds, &attributes);
                }
            })
            .build();
    }
}
