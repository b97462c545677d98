//! Everything that the summary is made from, as it stands now.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, RwLock};
use std::time::Instant;

use super::clock::RunClock;
use super::conditions::{Conditions, DeviceReading};
use super::pace::{Pace, Throughput};
use super::rows::{InFlight, Reading, Rows};
use super::saved::{State, random_id};
use super::snapshot::{self, Summary, TimerSummary};
use super::steps::Steps;
use super::totals::Totals;
use crate::base::{Error, Rank, Throttle, lock, read, write};
use crate::sys::Device;

pub struct Statistics {
    pub rows: Rows,
    pub steps: Arc<Steps>,
    pub clock: RunClock,
    pub rank: Option<Rank>,
    pace: Mutex<Pace>,
    conditions: RwLock<Conditions>,
    /// Kept apart from this process's own figures, so that loading twice does not count twice.
    loaded: Mutex<Totals>,
    run: String,
    host_name: String,
}

impl Statistics {
    pub fn new(warm_up: u64, rank: Option<Rank>) -> Self {
        Self {
            rows: Rows::default(),
            steps: Arc::new(Steps::new(warm_up)),
            clock: RunClock::start(),
            rank,
            pace: Mutex::new(Pace::new(warm_up)),
            conditions: RwLock::default(),
            loaded: Mutex::default(),
            run: random_id(),
            host_name: gethostname::gethostname().to_string_lossy().into_owned(),
        }
    }

    /// `began` is on the run's clock.
    pub fn add_step(&self, began: f64, items: u64, epoch: Option<u64>) {
        let mut pace = lock(&self.pace);
        pace.add_step(began, self.clock.now(), items, epoch);
    }

    /// Lists a device even if no sampler gets to see it.
    pub fn note_device(&self, device: &Device) {
        if !read(&self.conditions).knows(device.number()) {
            self.add_reading(device, &DeviceReading::default());
        }
    }

    pub fn add_reading(&self, device: &Device, reading: &DeviceReading) {
        let mut conditions = write(&self.conditions);
        // Spans are exported during a pause, and still need this.
        reading.throttle.inspect(|&throttle| conditions.add_throttle(device.number(), throttle));
        let nothing = DeviceReading::default();
        let counted = if self.clock.is_paused() { &nothing } else { reading };
        conditions.add(device.number(), device.id(), &device.name, counted);
    }

    #[cfg(feature = "host")]
    pub fn add_resident_memory(&self, bytes: u64) {
        if !self.clock.is_paused() {
            let peak = &mut write(&self.conditions).peak_host_memory;
            *peak = Some(bytes).max(*peak);
        }
    }

    pub fn throttle_during(
        &self,
        device: &Device,
        start: Instant,
        end: Instant,
    ) -> Option<Throttle> {
        read(&self.conditions).throttle_during(device.number(), start, end)
    }

    pub fn set_paused(&self, paused: bool) {
        if self.clock.is_paused() != paused {
            self.clock.set_paused(paused);
            self.steps.excuse_gap();
        }
    }

    pub fn reset(&self) {
        self.rows.reset();
        self.steps.reset();
        self.clock.reset();
        lock(&self.pace).reset();
        write(&self.conditions).reset();
        *lock(&self.loaded) = Totals::default();
    }

    /// One timer since it was last taken. With `take`, the next reading starts now.
    pub fn timer(&self, name: &str, take: bool) -> Option<TimerSummary> {
        let now = self.clock.now();
        let Reading { totals, in_flight, since } = self.rows.read(name, take.then_some(now))?;
        let run_time = since.map_or_else(|| self.clock.since_reset(), |since| now - since);
        TimerSummary::of(name, &totals, in_flight, run_time)
    }

    pub fn take_line(&self, names: &[&str], divisor: u64) -> String {
        snapshot::line(names.iter().map(|&name| (name, self.timer(name, true))), divisor)
    }

    pub fn throughput(&self) -> Option<Throughput> {
        let mut work = lock(&self.loaded).work;
        let pace = lock(&self.pace);
        work.append(&pace.work);
        Throughput::of(&work, pace.recent(self.clock.now()))
    }

    pub fn summary(&self) -> Summary {
        let (totals, in_flight) = self.totals();
        let in_flight = |name: &str| in_flight.get(name).copied().unwrap_or_default();
        Summary {
            throughput: self.throughput(),
            verdict: self.steps.verdict(),
            ..Summary::of(self.host_name.clone(), &totals, in_flight)
        }
    }

    pub fn save(&self, path: &Path) -> Result<(), Error> {
        self.state().write(path).map_err(|cause| Error::State { path: path.into(), cause })
    }

    pub fn state_bytes(&self) -> Vec<u8> {
        self.state().to_json()
    }

    fn state(&self) -> State {
        let (mut totals, in_flight) = self.totals();
        totals.timers.retain(|name, timer| {
            // Whoever loads this will never get their GPU time.
            let pending = in_flight.get(name.as_str()).map_or(0, |spans| spans.pending);
            timer.untimed = timer.untimed.saturating_add(pending);
            !timer.is_empty()
        });
        State::new(self.run.clone(), self.host_name.clone(), self.rank, totals)
    }

    pub fn load(&self, path: &Path) -> Result<(), Error> {
        let state = State::read(path).map_err(|cause| Error::State { path: path.into(), cause })?;
        if state.run == self.run {
            self.reset();
        }
        *lock(&self.loaded) = state.totals;
        Ok(())
    }

    fn totals(&self) -> (Totals, HashMap<Arc<str>, InFlight>) {
        let (mut own, mut in_flight) = (Totals::default(), HashMap::new());
        for (name, reading) in self.rows.whole() {
            own.timers.insert(name.to_string(), reading.totals);
            in_flight.insert(name, reading.in_flight);
        }
        own.run_time = self.clock.since_reset();
        own.work = lock(&self.pace).work;
        let conditions = read(&self.conditions);
        (own.devices, own.peak_host_memory) = (conditions.totals(), conditions.peak_host_memory);
        drop(conditions);
        let mut totals = lock(&self.loaded).clone();
        totals.append(&own);
        (totals, in_flight)
    }
}
