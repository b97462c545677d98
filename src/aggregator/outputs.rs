//! Where finished records and warnings go, from the aggregator and from the application's threads.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::base::{Notices, Untimed, printable};
use crate::device::{DeviceStream, Fault};
use crate::export::spans::Delivery;
use crate::records::{Consumer, FinishedEntry, FinishedSpan};
use crate::stats::Statistics;
use crate::usage::{Estimates, Holder, Segment};

pub struct Outputs {
    pub consumers: Vec<Arc<dyn Consumer>>,
    pub delivery: Arc<Delivery>,
    pub statistics: Arc<Statistics>,
    pub notices: Arc<Notices>,
    pub estimates: Estimates,
    has_failed: AtomicBool,
}

impl Outputs {
    pub fn new(
        consumers: Vec<Arc<dyn Consumer>>,
        statistics: Arc<Statistics>,
        notices: Arc<Notices>,
    ) -> Self {
        let delivery = Arc::new(Delivery::new(notices.clone()));
        let (estimates, has_failed) = Default::default();
        Self { consumers, delivery, statistics, notices, estimates, has_failed }
    }

    pub fn publish_entry(&self, entry: &FinishedEntry) {
        self.consumers.iter().for_each(|consumer| consumer.take_entry(entry));
    }

    pub fn publish_segment(&self, segment: &Segment<'_>) {
        self.consumers.iter().for_each(|consumer| consumer.take_segment(segment));
    }

    pub fn publish_abandoned(&self, stream: &DeviceStream, time: Option<(Holder, f64)>) {
        if let Some(((entry, seconds), device)) = time.zip(stream.label.device()) {
            self.consumers.iter().for_each(|own| own.take_abandoned_entry(device, &entry, seconds));
        }
    }

    pub fn publish_closed(&self, span: &FinishedSpan) {
        self.consumers.iter().for_each(|consumer| consumer.take_closed_span(span));
    }

    pub fn publish_timed(&self, span: &mut FinishedSpan) {
        self.consumers.iter().for_each(|consumer| consumer.take_timed_span(span));
        span.step = None;
    }

    pub fn publish_complete(&self, span: &FinishedSpan) {
        self.consumers.iter().for_each(|consumer| consumer.take_complete_span(span));
    }

    /// Warns, the first time, that spans go untimed for `reason`, which it returns.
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

    /// Warns of a fault, and returns the reason that its span is to have. The warning of a sticky error
    /// names the spans that were on the device, so `report_failure` is called for the first of those.
    pub fn explain_fault(
        &self,
        fault: Fault,
        stream: &DeviceStream,
        report_failure: impl FnOnce(),
    ) -> Untimed {
        let reason = fault.reason();
        if fault.is_sticky() {
            if self.is_first_failure() {
                report_failure();
            }
        } else if let (Fault::OfClock(_), Some(device)) = (fault, stream.label.device()) {
            let (why, id) = (reason.as_str(), printable(device.id()));
            let words = stream.explanation(reason).unwrap_or_else(|| fault.to_string());
            let message = format_args!("spans on {id} have no GPU time ({why}): {words}");
            self.notices.once("untimed", format!("{id} {why}"), message);
        } else if !fault.is_ordinary() {
            self.explain(reason, fault);
        }
        reason
    }

    /// Returns true only once, for whoever is to report a sticky error.
    pub fn is_first_failure(&self) -> bool {
        !self.has_failed.swap(true, Ordering::Relaxed)
    }
}
