//! This process, and the limits of its cgroup.

use std::time::Instant;

use sysinfo::System;

use super::{SHORTEST_WINDOW, cgroup};
use crate::gauges::metrics::*;

#[derive(Default)]
pub struct ProcessReader {
    window_start: Option<(Instant, f64)>,
    cores: Option<f64>,
    /// Finding these two takes most of a reading, and they seldom change.
    cpus: Option<f64>,
    has_memory_limit: bool,
}

impl ProcessReader {
    pub fn read(&mut self, system: &mut System, is_thorough: bool) -> Option<Vec<Point>> {
        let (cpu_seconds, sizes) = cpu_seconds_and_sizes(system)?;
        let [virtual_size, resident] = sizes.map(|bytes| bytes as f64);
        let cores = self.cores_in_use(cpu_seconds);
        if is_thorough {
            // It honours the CPU affinity, and the quota of a cgroup of either version.
            self.cpus = std::thread::available_parallelism().ok().map(|cpus| cpus.get() as f64);
        }
        let cpus = self.cpus;

        let cgroup = (is_thorough || self.has_memory_limit).then(cgroup::memory);
        let cgroup = cgroup.flatten().filter(|own| (1..system.total_memory()).contains(&own.limit));
        self.has_memory_limit = cgroup.is_some();
        let (limit, used) = cgroup.map(|own| (own.limit as f64, own.used as f64)).unzip();
        let figures = [
            (&CPU_TIME, Some(cpu_seconds)),
            (&CPU_CORES, cores),
            (&CPU_LIMIT, cpus),
            (&CPU_UTILIZATION, cores.zip(cpus).map(|(cores, cpus)| (cores / cpus).min(1.0))),
            (&THREADS, thread_count()),
            (&RESIDENT_MEMORY, Some(resident)),
            (&VIRTUAL_MEMORY, Some(virtual_size)),
            (&MEMORY_UTILIZATION, Some(resident / limit.unwrap_or(system.total_memory() as f64))),
            (&CONTAINER_MEMORY_LIMIT, limit),
            (&CONTAINER_MEMORY_USAGE, used),
            (&CONTAINER_MEMORY_UTILIZATION, used.zip(limit).map(|(used, limit)| used / limit)),
        ];
        Some(unlabelled(figures).collect())
    }

    /// Absent until a whole window has passed.
    fn cores_in_use(&mut self, cpu_seconds: f64) -> Option<f64> {
        let now = Instant::now();
        let (since, seconds_then) = *self.window_start.get_or_insert((now, cpu_seconds));
        if now - since >= SHORTEST_WINDOW {
            self.cores = Some((cpu_seconds - seconds_then).max(0.0) / (now - since).as_secs_f64());
            self.window_start = Some((now, cpu_seconds));
        }
        self.cores
    }
}

/// The CPU time of this process, and its virtual and resident bytes.
///
/// sysinfo must not be asked here. When it first reads a process, it raises the limit on open
/// files, for the program's children too, and may start rayon's global pool.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn cpu_seconds_and_sizes(_: &mut System) -> Option<(f64, [u64; 2])> {
    crate::sys::process::cpu_seconds().zip(crate::sys::process::memory_sizes())
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn cpu_seconds_and_sizes(system: &mut System) -> Option<(f64, [u64; 2])> {
    use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate};

    let pid = Pid::from_u32(std::process::id());
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_cpu().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, wanted);
    let process = system.process(pid)?;
    let cpu_seconds = process.accumulated_cpu_time() as f64 / 1e3;
    Some((cpu_seconds, [process.virtual_memory(), process.memory()]))
}

/// `/proc/self/task` has two links, and one more for each thread. Reading `/proc/self/status` would
/// cost far more.
#[cfg(target_os = "linux")]
fn thread_count() -> Option<f64> {
    use std::os::unix::fs::MetadataExt;
    let links = std::fs::metadata("/proc/self/task").ok()?.nlink();
    (links > 2).then(|| (links - 2) as f64)
}

#[cfg(not(target_os = "linux"))]
fn thread_count() -> Option<f64> {
    None
}
