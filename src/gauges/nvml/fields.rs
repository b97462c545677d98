//! NVML's fields as points. Each fails alone, since most devices support only some.

use std::sync::Arc;
use std::time::Instant;

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{
    Clock, EccCounter, MemoryError, PcieUtilCounter, TemperatureSensor, TemperatureThreshold,
};
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::*;
use opentelemetry::KeyValue;

use super::quirks::{Slowdown, WrappingCount, full_uuid};
use crate::analysis::Throttle;
use crate::base::names::{ERROR_TYPE, HW_ID, IO_DIRECTION};
use crate::gauges::metrics::*;
use crate::sys::nvml::{is_licensed, total_over_links};

pub const GPU_TYPE: (&str, &str) = ("hw.type", "gpu");
const ON_DIE: (&str, &str) = ("hw.sensor_location", "gpu");
const GENERAL_TASK: (&str, &str) = ("hw.gpu.task", "general");
pub const UNCORRECTED: (&str, &str) = (ERROR_TYPE, "uncorrected");

/// A card or a MIG instance.
pub struct Unit {
    pub device: Device<'static>,
    pub id: Arc<str>,
    /// What the `hw.*` metrics have besides the id.
    pub description: Vec<KeyValue>,
}

impl Unit {
    pub fn new(device: Device<'static>, parent: Option<&Self>) -> Result<Self, NvmlError> {
        let name = device.name().ok().map(|name| KeyValue::new("hw.name", Arc::<str>::from(name)));
        let parent = parent.map(|parent| KeyValue::new("hw.parent", parent.id.clone()));
        Ok(Self {
            id: full_uuid(device.uuid()?).into(),
            description: name.into_iter().chain(parent).collect(),
            device,
        })
    }

    /// Empty unless MIG is on. In a container, NVML shows only the container's instances.
    pub fn instances(&self) -> Vec<Self> {
        let slots = 0..self.device.mig_device_count().unwrap_or(0);
        slots
            .filter_map(|slot| {
                Self::new(self.device.mig_device_by_index(slot).ok()?, Some(self)).ok()
            })
            .collect()
    }
}

/// Collects the points of one unit.
pub struct Fields<'a> {
    unit: &'a Unit,
    pub points: Vec<Point>,
}

impl<'a> Fields<'a> {
    pub fn of(unit: &'a Unit) -> Self {
        Self { unit, points: Vec::new() }
    }

    pub fn add(
        &mut self,
        metric: &'static Metric,
        own: &[(&'static str, &'static str)],
        value: Option<f64>,
    ) {
        let Some(value) = value else { return };
        let description = self.unit.description.iter().filter(|_| metric.name.starts_with("hw."));
        let own = own.iter().map(|&(key, value)| KeyValue::new(key, value));
        let id = KeyValue::new(HW_ID, self.unit.id.clone());
        self.points.push(
            metric.point(value, &[id].into_iter().chain(description.cloned()).chain(own).collect()),
        );
    }

    pub fn memory(&mut self) -> Result<(), NvmlError> {
        // Some devices that share the host's memory succeed, with a size of 0.
        let memory = Some(self.unit.device.memory_info()?).filter(|memory| memory.total > 0);
        let memory = memory.ok_or(NvmlError::NotSupported)?;
        let (used, total) = (memory.used as f64, memory.total as f64);
        for (metric, value) in [
            (&MEMORY_USED, used),
            (&MEMORY_TOTAL, total),
            (&MEMORY_FREE, memory.free as f64),
            (&MEMORY_OVERHEAD, memory.reserved as f64),
            (&HW_MEMORY_USAGE, used),
            (&HW_MEMORY_LIMIT, total),
            (&HW_MEMORY_UTILIZATION, used / total),
        ] {
            self.add(metric, &[], Some(value));
        }
        Ok(())
    }

    /// Listing the processes takes milliseconds. In a container the list may have the host's ids
    /// for them, or no sizes.
    pub fn process_memory(&mut self) {
        let processes = self.unit.device.running_compute_processes().unwrap_or_default();
        let ours = processes.into_iter().find(|process| process.pid == std::process::id());
        if let Some(UsedGpuMemory::Used(bytes @ 1..)) = ours.map(|process| process.used_gpu_memory)
        {
            self.add(&PROCESS_MEMORY, &[], Some(bytes as f64));
        }
    }

    pub fn temperature(&mut self) -> Result<f64, NvmlError> {
        let celsius = self.unit.device.temperature(TemperatureSensor::Gpu).map(f64::from);
        self.add(&HW_TEMPERATURE, &[ON_DIE], celsius.as_ref().ok().copied());
        celsius
    }

    pub fn throttle(&mut self, slowdown: &mut Slowdown) -> Option<Throttle> {
        let read = Throttle::from_nvml(self.unit.device.current_throttle_reasons().ok()?.bits());
        let is_doubtful = slowdown.is_doubtful(read, Instant::now());
        let believed = if is_doubtful { read.without_slowdown() } else { read };
        for ((reason, is_set), (_, was_read)) in believed.each().zip(read.each()) {
            let value = (is_set == was_read).then_some(f64::from(is_set));
            self.add(&THROTTLED, &[("gpu.throttle.reason", reason)], value);
        }
        Some(believed)
    }

    /// The memory's temperature takes about a millisecond, and few programs use the video engines.
    pub fn minor_sensors(&mut self) {
        // A device with no sensor there says 0.
        let memory = self.field(NVML_FI_DEV_MEMORY_TEMP).filter(|&celsius| celsius > 0.0);
        self.add(&HW_TEMPERATURE, &[("hw.sensor_location", "memory")], memory);
        let device = &self.unit.device;
        self.utilization("encoder", device.encoder_utilization().ok().map(|e| e.utilization));
        self.utilization("decoder", device.decoder_utilization().ok().map(|d| d.utilization));
    }

    fn utilization(&mut self, task: &'static str, percent: Option<u32>) {
        self.add(&HW_UTILIZATION, &[(GENERAL_TASK.0, task)], percent.map(|p| f64::from(p) / 100.0));
    }

    pub fn load(&mut self) {
        let device = &self.unit.device;
        let rates = device.utilization_rates().ok();
        self.utilization(GENERAL_TASK.1, rates.as_ref().map(|rates| rates.gpu));
        self.utilization("memory", rates.map(|rates| rates.memory));
        for (domain, clock) in [("sm", Clock::SM), ("memory", Clock::Memory)] {
            self.add(
                &CLOCK,
                &[("gpu.clock.domain", domain)],
                scaled(device.clock_info(clock), 1e6),
            );
        }
        self.add(&HW_POWER, &[GPU_TYPE], thousandths(device.power_usage().map(u64::from)));
    }

    pub fn limits(&mut self) {
        let device = &self.unit.device;
        self.add(&POWER_LIMIT, &[], thousandths(device.enforced_power_limit().map(u64::from)));
        for (limit, threshold) in [
            ("throttled", TemperatureThreshold::GpuMax),
            ("high.degraded", TemperatureThreshold::Slowdown),
            ("high.critical", TemperatureThreshold::Shutdown),
        ] {
            let celsius = scaled(device.temperature_threshold(threshold), 1.0).filter(|&c| c > 0.0);
            self.add(&HW_TEMPERATURE_LIMIT, &[ON_DIE, ("hw.limit_type", limit)], celsius);
        }
        self.add(&LICENSED, &[], is_licensed(device).map(f64::from));
    }

    /// NVML takes 20 ms to measure each.
    pub fn pcie_rates(&mut self) {
        for (direction, rate) in
            [("transmit", PcieUtilCounter::Send), ("receive", PcieUtilCounter::Receive)]
        {
            let rate = scaled(self.unit.device.pcie_throughput(rate), 1024.0);
            self.add(&PCIE_THROUGHPUT, &[(IO_DIRECTION, direction)], rate);
        }
    }

    pub fn traffic(&mut self, [sent, received]: &mut [WrappingCount; 2]) {
        let device = &self.unit.device;
        self.add(&HW_ENERGY, &[GPU_TYPE], thousandths(device.total_energy_consumption()));
        for (direction, count, pcie, nvlink) in [
            (
                "transmit",
                sent,
                NVML_FI_DEV_PCIE_COUNT_TX_BYTES,
                NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
            ),
            (
                "receive",
                received,
                NVML_FI_DEV_PCIE_COUNT_RX_BYTES,
                NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
            ),
        ] {
            let direction = (IO_DIRECTION, direction);
            if let Some(SampleValue::U64(bytes)) = self.sample(pcie) {
                let bytes = count.check(bytes).map(|bytes| bytes as f64);
                self.add(&HW_IO, &[("gpu.link", "pcie"), direction], bytes);
            }
            let bytes = total_over_links(device, nvlink).map(|kibibytes| kibibytes as f64 * 1024.0);
            self.add(&HW_IO, &[("gpu.link", "nvlink"), direction], bytes);
        }
    }

    pub fn errors(&mut self) {
        let device = &self.unit.device;
        for (kind, error, rows) in [
            ((ERROR_TYPE, "corrected"), MemoryError::Corrected, NVML_FI_DEV_REMAPPED_COR),
            (UNCORRECTED, MemoryError::Uncorrected, NVML_FI_DEV_REMAPPED_UNC),
        ] {
            let count = device.total_ecc_errors(error, EccCounter::Volatile).ok();
            self.add(&HW_ERRORS, &[GPU_TYPE, kind], count.map(|count| count as f64));
            self.add(&REMAPPED_ROWS, &[kind], self.field(rows));
        }
        self.add(&REMAP_FAILED, &[], self.field(NVML_FI_DEV_REMAPPED_FAILURE));
        let replays = scaled(device.pcie_replay_counter(), 1.0);
        self.add(&HW_ERRORS, &[GPU_TYPE, (ERROR_TYPE, "pcie_replay")], replays);
    }

    fn sample(&self, field: u32) -> Option<SampleValue> {
        self.unit.device.field_values_for(&[FieldId(field)]).ok()?.pop()?.ok()?.value.ok()
    }

    fn field(&self, field: u32) -> Option<f64> {
        Some(match self.sample(field)? {
            SampleValue::F64(value) => value,
            SampleValue::U32(value) => value.into(),
            SampleValue::U64(value) => value as f64,
            SampleValue::I64(value) => value as f64,
        })
    }
}

fn scaled(value: Result<u32, NvmlError>, by: f64) -> Option<f64> {
    value.ok().map(|value| f64::from(value) * by)
}

fn thousandths(value: Result<u64, NvmlError>) -> Option<f64> {
    value.ok().map(|value| value as f64 / 1e3)
}
