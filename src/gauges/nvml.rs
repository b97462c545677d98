//! Memory and temperature of every device that NVML shows. NVML needs no CUDA context.

use std::sync::{Arc, OnceLock};

use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use opentelemetry::KeyValue;

use super::metrics::*;
use crate::base::Notices;
use crate::base::names::HW_ID;
use crate::sys::with_live_streams;

/// Never dropped: unloading the library could pull it from under a call that hangs.
static NVML: OnceLock<Result<Nvml, NvmlError>> = OnceLock::new();

pub fn reader(notices: Arc<Notices>) -> impl FnMut() -> Vec<Point> {
    move || match NVML.get_or_init(Nvml::init) {
        Ok(nvml) => (0..nvml.device_count().unwrap_or(0))
            .filter_map(|index| read_device(&nvml.device_by_index(index).ok()?))
            .flatten()
            .collect(),
        Err(error) => {
            explain(error, &notices);
            Vec::new()
        }
    }
}

/// Having no NVML is worth a warning only on a machine that evidently has a GPU.
fn explain(error: &NvmlError, notices: &Notices) {
    let is_absent = matches!(
        error,
        NvmlError::LibloadingError(_)
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::DriverNotLoaded
    );
    if !is_absent || with_live_streams(|streams| streams.iter().any(|s| s.device().is_some())) {
        let message = format_args!(
            "there are no hw.* gauges, because NVML (libnvidia-ml.so.1) did not start: {error}"
        );
        notices.once("gauges", "nvml", message);
    }
}

/// Each field fails alone, since many devices support only some.
fn read_device(device: &Device<'_>) -> Option<Vec<Point>> {
    let uuid = KeyValue::new(HW_ID, device.uuid().ok()?);
    let name = device.name().ok().map(|name| KeyValue::new("hw.name", name));
    let id: Arc<[KeyValue]> = [uuid.clone()].into();
    let id_and_name: Arc<[KeyValue]> = [uuid].into_iter().chain(name).collect();

    let mut points = Vec::new();
    if let Some(memory) = device.memory_info().ok().filter(|memory| memory.total > 0) {
        let (used, total) = (memory.used as f64, memory.total as f64);
        points.extend([
            MEMORY_USED.point(used, &id),
            MEMORY_TOTAL.point(total, &id),
            HW_MEMORY_USAGE.point(used, &id_and_name),
            HW_MEMORY_LIMIT.point(total, &id_and_name),
            HW_MEMORY_UTILIZATION.point(used / total, &id_and_name),
        ]);
    }
    if let Ok(celsius) = device.temperature(TemperatureSensor::Gpu) {
        points.push(HW_TEMPERATURE.point(celsius.into(), &id_and_name));
    }
    Some(points)
}
