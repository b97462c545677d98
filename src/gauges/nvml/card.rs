//! One GPU with its MIG instances: reads it, and tells the summary and the log what it finds.

use std::sync::Arc;

use nvml_wrapper::error::NvmlError;
use opentelemetry::KeyValue;

use super::fields::{Fields, Unit};
use super::health::{State, Xids, is_failure};
use super::quirks::{Slowdown, WrappingCount, can_list_processes};
use super::utilization::Samples;
use crate::base::Notices;
use crate::base::names::{HW_ID, TARGET};
use crate::device::Device;
use crate::gauges::metrics::*;
use crate::gauges::{Options, Resources};
use crate::stats::{DeviceReading, Statistics};

/// What is to be read of every card, and where the findings go.
pub struct Reporting {
    pub options: Options,
    pub statistics: Arc<Statistics>,
    pub notices: Arc<Notices>,
}

pub struct Card {
    unit: Unit,
    /// Under MIG the memory is the instances', and everything else the card's.
    instances: Vec<Unit>,
    driver_version: Option<KeyValue>,
    can_list_processes: bool,
    /// It is watched from its first reading on, so that other ranks' cards are not.
    xids: Option<Option<Xids>>,
    samples: Samples,
    slowdown: Slowdown,
    pcie_bytes: [WrappingCount; 2],
    /// From the last thorough reading; `None` before the first.
    costly: Option<Vec<Point>>,
    hottest: f64,
}

impl Card {
    pub fn new(device: nvml_wrapper::Device<'static>) -> Result<Self, NvmlError> {
        let version = device.nvml().sys_driver_version().ok().map(Arc::<str>::from);
        let unit = Unit::new(device, None)?;
        let can_list_processes = version.as_deref().is_some_and(can_list_processes);
        Ok(Self {
            instances: unit.instances(),
            can_list_processes,
            samples: Samples::new(can_list_processes),
            driver_version: version.map(|version| KeyValue::new("hw.driver_version", version)),
            xids: None,
            slowdown: Slowdown::default(),
            pcie_bytes: Default::default(),
            costly: None,
            hottest: f64::NEG_INFINITY,
            unit,
        })
    }

    pub fn id(&self) -> &str {
        &self.unit.id
    }

    /// Whether `device` is this card or one of its instances.
    pub fn has(&self, device: &Device) -> bool {
        self.instances.iter().chain([&self.unit]).any(|unit| device.recognise(&unit.id))
    }

    /// Adds its gauges to `all`. If this process uses the card, the statistics get its readings too.
    pub fn read(
        &mut self,
        is_thorough: bool,
        in_use: &[Arc<Device>],
        reporting: &Reporting,
        all: &mut Vec<Point>,
    ) {
        let mut ours: Vec<&Arc<Device>> = in_use.iter().collect();
        ours.retain(|device| self.has(device));
        ours.sort_by_key(|device| device.number());
        ours.dedup_by_key(|device| device.number());
        if ours.is_empty() && !reporting.options.all_gpus {
            self.costly = None;
            return self.read_samples(None, None, reporting);
        }

        self.xids.get_or_insert_with(|| Xids::watch(&self.unit.device));
        let (mut points, reading, failure) =
            self.read_fields(is_thorough, !ours.is_empty(), &reporting.notices);
        let state =
            if failure.is_some() { State::Failed } else { State::of(&points, reading.throttle) };
        if let Some(error) = failure {
            let message = format_args!("{} has failed: {error}", self.unit.id);
            reporting.notices.once("gauges", "failed", message);
        }
        let mut health = Fields::of(&self.unit);
        state.report(&mut health);
        for status in &mut health.points {
            status.labels = status.labels.iter().chain(&self.driver_version).cloned().collect();
        }
        if let Some(Some(xids)) = &mut self.xids {
            xids.report(&mut health);
        }
        points.append(&mut health.points);

        for device in &ours {
            let used = value_of(&points, &MEMORY_USED, Some((HW_ID, device.id())));
            let reading = DeviceReading { used: used.map(|bytes| bytes as u64), ..reading };
            reporting.statistics.add_reading(device, &reading);
        }
        if let Some(celsius) = reading.temperature.filter(|_| !ours.is_empty()) {
            self.warn_if_hotter(celsius, &points, reporting);
        }
        self.read_samples(ours.first().copied(), value_of(&points, &MEMORY_USED, None), reporting);
        all.append(&mut points);
    }

    /// Under MIG there are none, and those of the whole card would not be an instance's.
    fn read_samples(
        &mut self,
        ours: Option<&Arc<Device>>,
        used: Option<f64>,
        reporting: &Reporting,
    ) {
        if self.instances.is_empty() {
            let ordinal = ours.map(|device| device.number());
            self.samples.read(&self.unit.device, ordinal, used, &reporting.statistics);
        }
    }

    fn read_fields(
        &mut self,
        is_thorough: bool,
        is_ours: bool,
        notices: &Notices,
    ) -> (Vec<Point>, DeviceReading, Option<NvmlError>) {
        let mut fields = Fields::of(&self.unit);
        let temperature = fields.temperature();
        let memory = if self.instances.is_empty() { fields.memory() } else { Ok(()) };
        let reading = DeviceReading {
            temperature: temperature.as_ref().ok().copied(),
            throttle: fields.throttle(&mut self.slowdown),
            ..DeviceReading::default()
        };
        let mut missing: Vec<_> = [("temperature", temperature.err()), ("memory", memory.err())]
            .into_iter()
            .filter_map(|(field, error)| Some((field, error?)))
            .collect();
        if let Some(failure) = missing.iter().position(|(_, error)| is_failure(error)) {
            self.costly = None;
            return (Vec::new(), DeviceReading::default(), Some(missing.remove(failure).1));
        }
        if !missing.is_empty() {
            let causes: Vec<_> =
                missing.iter().map(|(field, error)| format!("{field} ({error})")).collect();
            let message =
                format_args!("NVML gives no {} for {}", causes.join(" or "), self.unit.id);
            notices.once("gauges", "fields", message);
        }
        fields.load();

        let mut points = fields.points;
        if is_thorough || self.costly.is_none() {
            self.instances = self.unit.instances();
            self.costly = Some(self.read_costly_fields(is_ours));
        }
        for instance in &self.instances {
            let mut fields = Fields::of(instance);
            // If it fails, the instance is gone; the next thorough reading drops it.
            let _ = fields.memory();
            points.append(&mut fields.points);
        }
        points.extend(self.costly.iter().flatten().cloned());
        (points, reading, None)
    }

    fn read_costly_fields(&mut self, is_ours: bool) -> Vec<Point> {
        let mut card = Fields::of(&self.unit);
        card.limits();
        card.minor_sensors();
        card.traffic(&mut self.pcie_bytes);
        card.errors();
        if is_ours {
            card.pcie_rates();
        }
        let mut all: Vec<_> =
            [card].into_iter().chain(self.instances.iter().map(Fields::of)).collect();
        if self.can_list_processes {
            all.iter_mut().for_each(Fields::process_memory);
        }
        all.into_iter().flat_map(|fields| fields.points).collect()
    }

    fn warn_if_hotter(&mut self, celsius: f64, points: &[Point], reporting: &Reporting) {
        if celsius < reporting.options.hot_from || celsius <= self.hottest {
            return;
        }
        let state = Resources::of(points.iter().cloned(), "", None).values;
        let figure = |(key, value): (&String, &f64)| {
            let name = key.split_once('/').map_or(&**key, |(_device, name)| name);
            format!("{name}={value}")
        };
        let state = state.iter().map(figure).collect::<Vec<_>>().join(" ");
        let id = self.unit.id.clone();
        let is_queued = reporting.notices.repeatable(move || {
            tracing::warn!(
                target: TARGET,
                parent: None,
                { hw.id = &*id, hw.temperature = celsius, gpu.state = state },
                "a GPU is at {celsius} °C, its hottest so far"
            );
        });
        if is_queued {
            self.hottest = celsius;
        }
    }
}
