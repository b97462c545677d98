//! What the samplers have seen of the GPUs that this process uses.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::analysis::{DeviceTotals, Throttle, ThrottleCounts};
use crate::device::Device;

/// A reading stands until the next one, but no longer than this.
const VALID_FOR: Duration = Duration::from_secs(5);
/// At one reading a second, minutes longer than a span waits for its result.
const PERIODS_KEPT: usize = 256;

/// One sample of a device. Each source fills in what it knows.
#[derive(Clone, Copy, Default)]
pub struct DeviceReading {
    pub temperature: Option<f64>,
    pub throttle: Option<Throttle>,
    pub used: Option<u64>,
    pub peak_allocated: Option<u64>,
    pub peak_reserved: Option<u64>,
}

/// A time through which the readings were the same.
struct Period {
    start: Instant,
    end: Instant,
    throttle: Throttle,
}

/// By [`Device::card`], because under MIG a device's `hw.id` is known only once NVML has started.
#[derive(Default)]
pub struct Conditions {
    devices: BTreeMap<usize, (String, DeviceTotals)>,
    periods: HashMap<usize, VecDeque<Period>>,
    pub peak_host_memory: Option<u64>,
}

impl Conditions {
    pub fn knows(&self, card: usize) -> bool {
        self.devices.contains_key(&card)
    }

    pub fn add(&mut self, device: &Device, reading: &DeviceReading) {
        let DeviceReading { used: peak_used, peak_allocated, peak_reserved, .. } = *reading;
        let (name, temperature) = (device.name.clone(), Default::default());
        let reasons = reading.throttle.into_iter().flat_map(Throttle::names);
        let throttle = ThrottleCounts {
            readings: reading.throttle.is_some().into(),
            reasons: reasons.map(|reason| (reason.into(), 1)).collect(),
        };
        let mut sample = DeviceTotals {
            name,
            ordinal: device.number(),
            temperature,
            peak_used,
            peak_allocated,
            peak_reserved,
            throttle,
            time: Default::default(),
        };
        if let Some(celsius) = reading.temperature {
            sample.temperature.add(celsius);
        }
        let (known_id, totals) = self.devices.entry(device.card()).or_default();
        *known_id = device.id().to_string();
        totals.append(&sample);
    }

    pub fn add_throttle(&mut self, card: usize, throttle: Throttle) {
        let (now, periods) = (Instant::now(), self.periods.entry(card).or_default());
        if let Some(last) = periods.back_mut().filter(|last| last.end >= now) {
            if last.throttle == throttle {
                last.end = now + VALID_FOR;
                return;
            }
            last.end = now;
        }
        if periods.len() == PERIODS_KEPT {
            periods.pop_front();
        }
        periods.push_back(Period { start: now, end: now + VALID_FOR, throttle });
    }

    /// `None` if no reading covers any of that time.
    pub fn throttle_during(&self, card: usize, start: Instant, end: Instant) -> Option<Throttle> {
        let since_start = self.periods.get(&card)?.iter().rev().take_while(|p| p.end > start);
        since_start.filter(|p| p.start <= end).map(|p| p.throttle).reduce(|a, b| a | b)
    }

    pub fn totals(&self) -> BTreeMap<String, DeviceTotals> {
        self.devices.values().cloned().collect()
    }

    pub fn reset(&mut self) {
        self.devices.clear();
        self.peak_host_memory = None;
    }
}
