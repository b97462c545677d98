//! The whole machine.

use std::time::Instant;

use opentelemetry::KeyValue;
use sysinfo::System;

use super::SHORTEST_WINDOW;
use crate::gauges::metrics::*;

/// A core that is used for more than this counts as active.
const ACTIVE_ABOVE: f64 = 0.05;

pub fn memory(system: &System) -> Vec<Point> {
    let (ram, swap) = (system.total_memory() as f64, system.total_swap() as f64);
    let mut points = Vec::new();
    let mut add = |[usage, utilization]: [&'static Metric; 2], key, used: u64, total: f64| {
        let states = [("used", used as f64), ("free", total - used as f64)];
        for (state, bytes) in states.into_iter().filter(|_| total > 0.0) {
            let labels = [KeyValue::new(key, state)].into();
            points.extend([usage.point(bytes, &labels), utilization.point(bytes / total, &labels)]);
        }
    };
    let of_ram = [&SYSTEM_MEMORY_USAGE, &SYSTEM_MEMORY_UTILIZATION];
    add(of_ram, "system.memory.state", system.used_memory(), ram);
    add([&SWAP_USAGE, &SWAP_UTILIZATION], "system.paging.state", system.used_swap(), swap);
    points.extend(unlabelled([(&SYSTEM_MEMORY_LIMIT, (ram > 0.0).then_some(ram))]));
    points
}

pub struct Cpus {
    /// Its own: refreshing a process makes a `System` skip the next refresh of its CPUs.
    system: System,
    refreshed: Option<Instant>,
    /// Empty until there have been two refreshes: the first would say 0.
    shares: Vec<f64>,
}

impl Cpus {
    pub fn new() -> Self {
        Self { system: System::new(), refreshed: None, shares: Vec::new() }
    }

    pub fn read(&mut self) -> impl Iterator<Item = Point> + use<> {
        let system = &mut self.system;
        if self.refreshed.is_none_or(|at| at.elapsed() >= SHORTEST_WINDOW) {
            system.refresh_cpu_usage();
            if self.refreshed.replace(Instant::now()).is_some() {
                self.shares =
                    system.cpus().iter().map(|cpu| f64::from(cpu.cpu_usage()) / 100.0).collect();
            }
        }
        let shares = || self.shares.iter().copied();
        let active: Vec<f64> = shares().filter(|&share| share > ACTIVE_ABOVE).collect();
        let mean = |shares: &[f64]| Some(shares.iter().sum::<f64>() / shares.len() as f64);
        let count = Some(system.cpus().len() as f64).filter(|&count| count > 0.0);
        // Where there is no such thing, sysinfo says 0.
        let load = Some(System::load_average()).filter(|_| cfg!(unix));
        unlabelled([
            (&SYSTEM_CPU_COUNT, count),
            (&SYSTEM_CPU_UTILIZATION, mean(&self.shares)),
            (&BUSIEST_CORE, shares().reduce(f64::max)),
            (&IDLEST_CORE, shares().reduce(f64::min)),
            (&ACTIVE_CORES, (!self.shares.is_empty()).then_some(active.len() as f64)),
            (&ACTIVE_CORES_MEAN, mean(&active)),
            (&LOAD_1M, load.as_ref().map(|load| load.one)),
            (&LOAD_5M, load.as_ref().map(|load| load.five)),
            (&LOAD_15M, load.as_ref().map(|load| load.fifteen)),
            (&LOAD_PER_CPU, load.as_ref().zip(count).map(|(load, count)| load.one / count)),
        ])
    }
}
