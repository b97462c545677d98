//! CPU and memory of this process, of its cgroup and of the machine.

mod cgroup;
mod process;
mod system;

use std::sync::Arc;
use std::time::Duration;

use sysinfo::System;

use super::Options;
use super::metrics::{Point, RESIDENT_MEMORY};
use crate::stats::Statistics;

/// The kernel counts CPU time in ticks of 10 ms, so a shorter window would be mostly noise.
const SHORTEST_WINDOW: Duration = Duration::from_millis(500);

pub fn reader(statistics: Arc<Statistics>, options: Options) -> impl FnMut(bool) -> Vec<Point> {
    let mut system = None;
    let (mut process, mut cpus) = (process::ProcessReader::default(), None);
    move |is_thorough| {
        let system = system.get_or_insert_with(System::new);
        // Even with the system's gauges off, the throughput line shows its memory.
        if is_thorough || options.shows("system.memory") {
            system.refresh_memory();
        }
        let mut points = system::memory(system);
        points.extend(process.read(system, is_thorough).unwrap_or_default());
        if options.shows("system.cpu") {
            points.extend(cpus.get_or_insert_with(system::Cpus::new).read());
        }
        if let Some(resident) = points.iter().find(|point| point.is(&RESIDENT_MEMORY)) {
            statistics.add_resident_memory(resident.value as u64);
        }
        points
    }
}
