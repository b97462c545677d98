//! Whether a card is well: its `hw.status`, and the Xid errors that the driver reports.

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::fields::{Fields, GPU_TYPE, UNCORRECTED};
use crate::analysis::Throttle;
use crate::base::names::ERROR_TYPE;
use crate::gauges::metrics::*;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Ok,
    Degraded,
    PredictedFailure,
    Failed,
    /// NVML answers nothing about the card.
    Unknown,
}

pub fn is_failure(error: &NvmlError) -> bool {
    matches!(error, NvmlError::GpuLost | NvmlError::ResetRequired)
}

impl State {
    /// That of a card which has not failed.
    pub fn of(points: &[Point], throttle: Option<Throttle>) -> Self {
        let is_set =
            |metric, label| value_of(points, metric, label).is_some_and(|value| value > 0.0);
        if points.is_empty() {
            Self::Unknown
        } else if is_set(&REMAP_FAILED, None) {
            Self::PredictedFailure
        } else if throttle.is_some_and(Throttle::is_unhealthy)
            || is_set(&HW_ERRORS, Some(UNCORRECTED))
        {
            Self::Degraded
        } else {
            Self::Ok
        }
    }

    pub fn report(self, fields: &mut Fields<'_>) {
        let known = [
            (Self::Ok, "ok"),
            (Self::Degraded, "degraded"),
            (Self::PredictedFailure, "predicted_failure"),
            (Self::Failed, "failed"),
        ];
        // An `ok` of 0 would raise alerts about a card that may be well.
        let states = if self == Self::Unknown { &[(Self::Unknown, "unknown")][..] } else { &known };
        for &(state, name) in states {
            fields.add(&HW_STATUS, &[GPU_TYPE, ("hw.state", name)], Some(f64::from(state == self)));
        }
    }
}

/// NVML tells of Xid errors only as events, only on Linux, and only from our registration on.
pub struct Xids {
    next: Box<dyn Fn() -> Option<Option<u64>> + Send>,
    count: u64,
    last: Option<u64>,
}

impl Xids {
    #[cfg(target_os = "linux")]
    pub fn watch(device: &Device<'static>) -> Option<Self> {
        use nvml_wrapper::bitmasks::event::EventTypes;
        use nvml_wrapper::enums::event::XidError;

        // The wrapper panics when it drops a set whose library cannot free it.
        device.nvml().lib().nvmlEventSetFree.as_ref().ok()?;
        let events = device.nvml().create_event_set().ok()?;
        let events = device.register_events(EventTypes::CRITICAL_XID_ERROR, events).ok()?;
        let next = move || match events.wait(0).ok()?.event_data? {
            XidError::Value(code) => Some(Some(code)),
            XidError::Unknown => Some(None),
        };
        Some(Self { next: Box::new(next), count: 0, last: None })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn watch(_: &Device<'static>) -> Option<Self> {
        None
    }

    pub fn report(&mut self, fields: &mut Fields<'_>) {
        const PER_READING: usize = 1024;
        for code in std::iter::from_fn(&self.next).take(PER_READING) {
            self.count += 1;
            self.last = code;
        }
        fields.add(&HW_ERRORS, &[GPU_TYPE, (ERROR_TYPE, "xid")], Some(self.count as f64));
        fields.add(&LAST_XID, &[], self.last.map(|code| code as f64));
    }
}
