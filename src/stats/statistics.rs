//! Everything that the summary is made from, as it stands now.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Instant;

use smallvec::SmallVec;

use super::active::ActiveTimes;
use super::activity::Activity;
use super::clock::RunClock;
use super::conditions::{Conditions, DeviceReading};
use super::rows::{RowReading, Rows};
use super::steps::Steps;
use crate::analysis::{
    InFlight, Interval, Pace, Resumed, State, StepTimes, Stretch, Summary, Throttle, Throughput,
    TimerSummary, Totals, Utilization, line_of_timers, random_id,
};
use crate::base::{Error, Rank, lock, read, write};
use crate::device::Device;

pub struct Statistics {
    pub rows: Arc<Rows>,
    pub steps: Arc<Steps>,
    pub clock: Arc<RunClock>,
    pub activity: Arc<Activity>,
    pub active: ActiveTimes,
    pub rank: Option<Rank>,
    pace: Mutex<Pace>,
    open_steps: AtomicUsize,
    conditions: RwLock<Conditions>,
    /// NVML's latest sample of each card, by [`Device::card`].
    utilization: Mutex<HashMap<usize, Utilization>>,
    /// Kept apart from this process's own figures, so that loading twice does not count twice.
    loaded: Mutex<Option<Loaded>>,
    run: String,
    host_name: String,
}

struct Loaded {
    totals: Totals,
    has_foreign_totals: bool,
}

impl Statistics {
    pub fn new(warm_up: u64, rank: Option<Rank>) -> Self {
        let (rows, clock) = (Arc::<Rows>::default(), Arc::new(RunClock::start()));
        Self {
            activity: Arc::new(Activity::new(clock.clone(), rows.clone())),
            active: ActiveTimes::new(clock.clone()),
            rows,
            steps: Arc::new(Steps::new()),
            clock,
            open_steps: AtomicUsize::new(0),
            rank,
            pace: Mutex::new(Pace::new(warm_up)),
            conditions: RwLock::default(),
            utilization: Mutex::default(),
            loaded: Mutex::default(),
            run: random_id(),
            host_name: gethostname::gethostname().to_string_lossy().into_owned(),
        }
    }

    /// Returns whether the step is past the warm-up, and whether another step is open.
    pub(super) fn begin_step(&self) -> (bool, bool) {
        let is_warm = lock(&self.pace).begin_step();
        if is_warm {
            self.rows.warm_up_ended.get_or_init(Instant::now);
        }
        (is_warm, self.open_steps.fetch_add(1, Ordering::Relaxed) > 0)
    }

    pub(super) fn end_step(&self, items: u64, epoch: Option<u64>, is_warm: bool) {
        self.open_steps.fetch_sub(1, Ordering::Relaxed);
        lock(&self.pace).end_step(items, epoch, is_warm);
    }

    pub(super) fn cancel_step(&self) {
        self.open_steps.fetch_sub(1, Ordering::Relaxed);
    }

    /// Returns the step's time. It goes into the rates only if the step has `counted_items`.
    pub(super) fn complete_step(
        &self,
        step: &StepTimes,
        counted_items: Option<u64>,
        is_unfinished: bool,
    ) -> Option<SmallVec<[Interval; 1]>> {
        let mut pace = lock(&self.pace);
        let windows = pace.complete_step(step, |since| self.clock.pauses_since(since))?;
        if let Some(items) = counted_items {
            let seconds = windows.iter().map(|window| window.end - window.start).sum();
            let counted = Stretch { steps: 1, items, seconds };
            pace.keeps_step_times = !self.activity.is_partial();
            pace.count_step(counted, step.began, is_unfinished, self.clock.now());
        }
        Some(windows)
    }

    pub fn add_loose_items(&self, count: u64) {
        if !self.clock.is_paused() {
            let mut pace = lock(&self.pace);
            pace.add_loose_items(count, self.clock.since_reset());
        }
    }

    /// Lists a device even if no sampler gets to see it.
    pub fn note_device(&self, device: &Device) {
        if !read(&self.conditions).knows(device.card()) {
            self.add_reading(device, &DeviceReading::default());
        }
    }

    pub fn add_reading(&self, device: &Device, reading: &DeviceReading) {
        let mut conditions = write(&self.conditions);
        // Spans are exported during a pause, and still need this.
        if let Some(throttle) = reading.throttle {
            conditions.add_throttle(device.card(), throttle);
        }
        let nothing = DeviceReading::default();
        let counted = if self.clock.is_paused() { &nothing } else { reading };
        conditions.add(device, counted);
    }

    #[cfg(feature = "nvml")]
    pub fn add_utilization(&self, sample: Utilization) {
        lock(&self.utilization).insert(sample.ordinal, sample.clone());
        self.active.add_sample(sample.clone());
        self.activity.add(crate::analysis::Record::Utilization(sample));
    }

    pub fn latest_utilization(&self, device: &Device) -> Option<Utilization> {
        lock(&self.utilization).get(&device.card()).cloned()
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
        read(&self.conditions).throttle_during(device.card(), start, end)
    }

    pub fn reset(&self) {
        self.rows.reset();
        self.steps.reset();
        self.clock.reset();
        lock(&self.pace).reset(self.clock.wall_time());
        self.activity.reset();
        self.active.reset();
        write(&self.conditions).reset();
        *lock(&self.loaded) = None;
    }

    /// One timer since it was last taken. With `take`, the next reading starts now.
    pub fn timer(&self, name: &str, take: bool) -> Option<TimerSummary> {
        let now = self.clock.now();
        let RowReading { id, mut totals, in_flight, since } =
            self.rows.read(name, take.then_some(now))?;
        totals.devices = self.active.of_timer(id, take);
        let run_time = since.map_or_else(|| self.clock.since_reset(), |since| now - since);
        TimerSummary::of(name, &totals, in_flight, run_time)
    }

    pub fn take_line(&self, names: &[&str], divisor: u64) -> String {
        line_of_timers(names.iter().map(|&name| (name, self.timer(name, true))), divisor)
    }

    pub fn throughput(&self) -> Option<Throughput> {
        let loaded = lock(&self.loaded).as_ref().map(|l| (l.totals.work, l.totals.run_time));
        let (mut work, loaded_time) = loaded.unwrap_or_default();
        let pace = lock(&self.pace);
        let own_time = self.clock.since_reset();
        work.append(&pace.work);
        Throughput::of(&work, loaded_time + own_time, pace.recent(self.clock.now(), own_time))
    }

    /// With `is_gpu_quiet`, here and below, no GPU span is known to be unfinished.
    pub fn summary(&self, is_gpu_quiet: bool) -> Summary {
        let (own, in_flight) = self.own_totals(is_gpu_quiet);
        let totals = self.with_loaded(&own);
        let in_flight = |name: &str| in_flight.get(name).copied().unwrap_or_default();
        let mut summary = Summary::of(self.host_name.clone(), &totals, in_flight);
        summary.throughput = self.throughput();
        summary
    }

    pub fn save(&self, path: &Path, is_gpu_quiet: bool) -> Result<(), Error> {
        self.state(is_gpu_quiet)
            .write(path)
            .map_err(|cause| Error::State { path: path.into(), cause })
    }

    pub fn state_bytes(&self, is_gpu_quiet: bool) -> Vec<u8> {
        self.state(is_gpu_quiet).to_json()
    }

    fn state(&self, is_gpu_quiet: bool) -> State {
        let (mut own, in_flight) = self.own_totals(is_gpu_quiet);
        own.timers.retain(|name, timer| {
            // Whoever loads this will never get their GPU time.
            let pending = in_flight.get(name.as_str()).map_or(0, |spans| spans.pending);
            timer.untimed = timer.untimed.saturating_add(pending);
            !timer.is_empty()
        });
        let totals = self.with_loaded(&own);
        let mut state = State::new(self.run.clone(), self.host_name.clone(), self.rank, totals);
        if let Some(loaded) = lock(&self.loaded).as_ref().filter(|_| self.rank.is_some()) {
            let has_foreign_totals = loaded.has_foreign_totals;
            state.resumed = Some(Resumed { has_foreign_totals, own_totals: own });
        }
        state
    }

    pub fn load(&self, path: &Path) -> Result<(), Error> {
        let state = State::read(path).map_err(|cause| Error::State { path: path.into(), cause })?;
        if state.run == self.run {
            self.reset();
        }
        let [saver, loader] = [state.rank, self.rank].map(|place| Some(place?.rank));
        let mut totals = state.totals;
        if saver.zip(loader).is_some_and(|(saver, loader)| saver != loader) {
            // The job's work carries on, but these describe another rank's hardware and bottleneck.
            (totals.devices, totals.peak_host_memory, totals.verdict) = Default::default();
        }
        let has_foreign_totals =
            saver != loader || state.resumed.is_some_and(|resumed| resumed.has_foreign_totals);
        *lock(&self.loaded) = Some(Loaded { totals, has_foreign_totals });
        Ok(())
    }

    fn with_loaded(&self, own: &Totals) -> Totals {
        let mut totals = lock(&self.loaded).as_ref().map(|l| l.totals.clone()).unwrap_or_default();
        totals.append(own);
        totals
    }

    fn own_totals(&self, is_gpu_quiet: bool) -> (Totals, HashMap<Arc<str>, InFlight>) {
        let (mut own, mut in_flight) = (Totals::default(), HashMap::new());
        for row in self.rows.all() {
            let (mut totals, spans) = row.whole();
            if !self.activity.has_steps() {
                // A program with no steps has no warm-up.
                (totals.warm_up_host, totals.warm_up_gpu) = Default::default();
            }
            own.timers.insert(row.name.to_string(), totals);
            in_flight.insert(row.name.clone(), spans);
        }
        own.layers = self.rows.layers.totals();
        own.run_time = self.clock.since_reset();
        let pace = lock(&self.pace);
        (own.work, own.step_times) = (pace.work, pace.step_times.clone());
        own.stretches = pace.stretches.clone();
        drop(pace);
        own.verdict = self.activity.evidence(is_gpu_quiet);
        let conditions = read(&self.conditions);
        (own.devices, own.peak_host_memory) = (conditions.totals(), conditions.peak_host_memory);
        drop(conditions);
        self.active.visit_totals(|device, timer, time| match timer.map(|id| self.rows.name(id)) {
            None => own.devices.get_mut(device).into_iter().for_each(|totals| totals.time = time),
            Some(name) => {
                own.timers.entry(name.to_string()).or_default().devices.insert(device.into(), time);
            }
        });
        (own, in_flight)
    }
}
