//! Memory figures from the CUDA driver, for the devices that have a live `Stream`, and from the
//! application's own allocators.

use std::collections::HashMap;
use std::sync::Arc;

use opentelemetry::KeyValue;

use super::allocators::{pool_of, whole_device_of};
use super::metrics::*;
use super::sampler::{Readings, latest};
use super::{Allocators, Memory};
use crate::base::names::{GPU_DEVICE, HW_ID};
use crate::device::{Context, Device, one_context_per_device};
use crate::stats::{DeviceReading, Statistics};

pub fn reader(
    statistics: Arc<Statistics>,
    allocators: Arc<Allocators>,
    nvml: Option<Arc<Readings>>,
) -> impl FnMut(bool) -> Vec<Point> {
    let mut whole_devices = WholeDevices { nvml, last: HashMap::new() };
    move |is_thorough| {
        read(&statistics, &allocators, |context| whole_devices.read(context, is_thorough))
    }
}

/// The driver's figures for whole devices. That call has been seen to take 8 ms, so it is made only
/// where NVML has no such figure, and only as often as the other costly readings.
struct WholeDevices {
    nvml: Option<Arc<Readings>>,
    /// By device number, for each that has been seen. It is `None` until the driver is asked.
    last: HashMap<usize, Option<Memory>>,
}

impl WholeDevices {
    fn read(&mut self, context: &Context, is_thorough: bool) -> Memory {
        let number = context.device.number();
        let is_new = !self.last.contains_key(&number);
        let last = self.last.entry(number).or_default();
        let is_left_to = |nvml: &Arc<Readings>| {
            let id = KeyValue::new(HW_ID, context.device.id().clone());
            let points = latest(std::slice::from_ref(nvml), &MEMORY_USED);
            // NVML hears of a new device when we do, so it gets until our next reading.
            points.iter().any(|point| point.labels.contains(&id)) || is_new && !nvml.is_stopping()
        };
        if self.nvml.as_ref().is_some_and(is_left_to) {
            *last = None;
        } else if is_thorough || last.is_none() {
            *last = Some(whole_device_of(context));
        }
        last.unwrap_or_default()
    }
}

fn read(
    statistics: &Statistics,
    allocators: &Allocators,
    mut whole_device: impl FnMut(&Context) -> Memory,
) -> Vec<Point> {
    let ask = |context: Arc<Context>| {
        (context.device.clone(), pool_of(&context).and(whole_device(&context)))
    };
    let mut devices: Vec<(Arc<Device>, Memory)> =
        one_context_per_device().into_iter().map(ask).collect();
    let mut points = Vec::new();
    for (device, memory) in &devices {
        let id = [KeyValue::new(HW_ID, device.id().clone())].into();
        let whole = [(&MEMORY_USED, memory.used), (&MEMORY_TOTAL, memory.total)];
        points.extend(known(whole, &id).chain(pool_points(memory, &id)));
    }
    for (allocator, memory) in allocators.read(None) {
        let mut labels = vec![KeyValue::new(GPU_DEVICE, allocator.device as i64)];
        if let Some((device, sum)) =
            devices.iter_mut().find(|(d, _)| d.number() == allocator.device)
        {
            labels.push(KeyValue::new(HW_ID, device.id().clone()));
            *sum = sum.and(memory);
        }
        labels.push(KeyValue::new("gpu.memory.pool.name", allocator.name.clone()));
        points.extend(pool_points(&memory, &labels.into()));
    }
    for (device, memory) in devices {
        let reading = DeviceReading {
            // An added allocator may keep no marks.
            peak_allocated: memory.peak_allocated.max(memory.allocated),
            peak_reserved: memory.peak_reserved.max(memory.reserved),
            ..DeviceReading::default()
        };
        statistics.add_reading(&device, &reading);
    }
    points
}

fn pool_points(memory: &Memory, labels: &Labels) -> impl Iterator<Item = Point> {
    let figures = [
        (&POOL_ALLOCATED, memory.allocated),
        (&POOL_RESERVED, memory.reserved),
        (&POOL_PEAK_ALLOCATED, memory.peak_allocated),
        (&POOL_PEAK_RESERVED, memory.peak_reserved),
    ];
    known(figures, labels)
}

fn known<const N: usize>(
    figures: [(&'static Metric, Option<u64>); N],
    labels: &Labels,
) -> impl Iterator<Item = Point> {
    figures.into_iter().filter_map(|(metric, bytes)| Some(metric.point(bytes? as f64, labels)))
}
