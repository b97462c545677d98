//! Memory figures from the CUDA driver, for the devices that have a live `Stream`.

use std::sync::Arc;

use opentelemetry::KeyValue;

use super::metrics::*;
use crate::base::names::HW_ID;
use crate::sys::{DeviceStream, with_live_streams};

pub fn read() -> Vec<Point> {
    with_live_streams(|streams| {
        DeviceStream::one_per_device(streams)
            .into_iter()
            .filter_map(read_device)
            .flatten()
            .collect()
    })
}

fn read_device(stream: &DeviceStream) -> Option<Vec<Point>> {
    let id: Arc<[KeyValue]> = [KeyValue::new(HW_ID, stream.device()?.uuid.clone())].into();
    let mut figures = Vec::new();
    if let Some(memory) = stream.device_memory() {
        figures.extend([(&MEMORY_USED, memory.used), (&MEMORY_TOTAL, memory.total)]);
    }
    if let Some(pool) = stream.pool_memory() {
        figures.extend([
            (&POOL_ALLOCATED, pool.allocated),
            (&POOL_RESERVED, pool.reserved),
            (&POOL_PEAK_ALLOCATED, pool.peak_allocated),
            (&POOL_PEAK_RESERVED, pool.peak_reserved),
        ]);
    }
    Some(figures.into_iter().map(|(metric, bytes)| metric.point(bytes as f64, &id)).collect())
}
