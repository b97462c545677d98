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
use crate::records::{Consumer, FinishedEntry, Outcome};
use crate::stats::Rows;
use crate::usage::{LabelNames, LabelValues, MAX_GPU_TIME_SERIES};

const MAX_VALUES: usize = 1000;
const MAX_VALUE_BYTES: usize = 256;

/// A device's id, with a timer and its labels or with a stream's name.
type TimeSeries = (Arc<str>, NameId, LabelValues);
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
            if known.len() < MAX_VALUES && value.len() <= MAX_VALUE_BYTES {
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
            series.2.0.iter_mut().flatten().for_each(|value| *value = OTHER_NAMES.into());
            let message = format_args!(
                "gpu.time has {MAX_GPU_TIME_SERIES} series, so the labels of any further one are \
                 {OTHER_NAMES}; use fewer labels or timer names"
            );
            self.notices.once("label series", "", message);
        }
        *time.entry(series).or_default() += seconds;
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
        let add = |(labels, fraction): (LabelValues, f64)| {
            self.add_time(
                (time.device.id().clone(), entry.position.name, labels),
                time.own_seconds * fraction,
            )
        };
        match &entry.labels {
            None => add((LabelValues::default(), 1.0)),
            Some(scope) => scope.divide().into_iter().for_each(add),
        }
        self.add_busy((time.device.id().clone(), time.stream.name()), time.busy_seconds);
    }

    fn register_metrics(self: Arc<Self>, meter: &Meter) {
        let own = self.clone();
        meter
            .f64_observable_counter(GPU_TIME)
            .with_unit("s")
            .with_description("Timers' own GPU time, without the timers inside them")
            .with_callback(move |counter| {
                let all = lock(&own.totals).time.clone();
                let names = own.rows.names();
                for ((device, name, values), seconds) in all {
                    let labels = (values.iter())
                        .map(|(at, value)| KeyValue::new(own.labels.0[at].clone(), value.clone()));
                    let timer = KeyValue::new(TIMER_NAME, names[name.index()].clone());
                    let all = labels.chain([timer, KeyValue::new(HW_ID, device)]);
                    counter.observe(seconds, &Vec::from_iter(all));
                }
            })
            .build();
        let own = self.clone();
        meter
            .f64_observable_counter("gpu.stream.busy")
            .with_unit("s")
            .with_description("Time for which a stream had timed work unfinished")
            .with_callback(move |counter| {
                let all = lock(&own.totals).busy.clone();
                for ((device, stream), seconds) in all {
                    let mut attributes = vec![KeyValue::new(HW_ID, device)];
                    attributes.extend(stream.map(|name| KeyValue::new(GPU_STREAM_NAME, name)));
                    counter.observe(seconds, &attributes);
                }
            })
            .build();
    }
}
