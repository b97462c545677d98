//! Chooses the exemplars of `timer.duration`: sampled spans that lead from a bucket to a trace.
//!
//! OpenTelemetry's SDK has no exemplars, so our OTLP pipeline takes these at each collection and adds
//! them itself. Whoever follows one is looking for a slow span, so the choice is not random.

// Only the OTLP pipeline reads them.
#![cfg_attr(not(feature = "_otlp"), expect(dead_code))]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use foldhash::HashMap;
use opentelemetry::trace::{SpanId, TraceId};

use crate::base::lock;
use crate::base::names::{GPU_CLOCK, HOST_CLOCK};
use crate::records::{Consumer, FinishedSpan};

/// Prometheus keeps a fixed number of exemplars in all, so those of quick spans would push out the rest.
const KEPT_FOR_EACH_SERIES: usize = 4;

/// A timer's name and its clock.
type Series = (Arc<str>, &'static str);

pub struct Exemplar {
    pub seconds: f64,
    pub ids: (TraceId, SpanId),
    /// When the span's duration became known.
    pub time: SystemTime,
    bucket: usize,
}

/// For each series, the slowest span of each of its highest buckets since they were last taken.
pub struct Exemplars {
    bounds: Vec<f64>,
    is_wanted: AtomicBool,
    /// The slowest comes first.
    kept: Mutex<HashMap<Series, Vec<Exemplar>>>,
}

impl Exemplars {
    /// `bounds` are the histogram's, since Prometheus takes one exemplar for each bucket.
    pub fn new(bounds: Vec<f64>) -> Self {
        Self { bounds, is_wanted: AtomicBool::new(false), kept: Mutex::default() }
    }

    /// Until this is called, a span costs nothing here.
    pub fn start(&self) {
        self.is_wanted.store(true, Ordering::Relaxed);
    }

    pub fn take(&self, name: &str, clock: &'static str) -> Vec<Exemplar> {
        let series = (name.into(), clock);
        lock(&self.kept).remove(&series).unwrap_or_default()
    }

    fn offer(&self, span: &FinishedSpan, clock: &'static str, seconds: f64) {
        // The trace of a span that we slowed would show our own cost as the cause of a slow request.
        let is_eligible = !span.is_slowed && self.is_wanted.load(Ordering::Relaxed);
        let Some(ids) = span.ids.filter(|_| is_eligible) else { return };
        let bucket = self.bounds.partition_point(|&bound| bound < seconds);

        let mut all = lock(&self.kept);
        let kept = all.entry((span.row.name.clone(), clock)).or_default();
        let place = kept.partition_point(|other| other.seconds >= seconds);
        if place == KEPT_FOR_EACH_SERIES || kept[..place].iter().any(|other| other.bucket == bucket)
        {
            return;
        }
        kept.retain(|other| other.bucket != bucket);
        kept.truncate(KEPT_FOR_EACH_SERIES - 1);
        kept.insert(place, Exemplar { seconds, ids, time: SystemTime::now(), bucket });
    }
}

impl Consumer for Exemplars {
    fn take_closed_span(&self, span: &FinishedSpan) {
        self.offer(span, HOST_CLOCK, span.host_seconds);
    }

    fn take_timed_span(&self, span: &FinishedSpan) {
        if let Some(seconds) = span.gpu_seconds() {
            self.offer(span, GPU_CLOCK, seconds);
        }
    }
}
