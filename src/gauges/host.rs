//! CPU, memory and threads of this process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::metrics::*;

/// The kernel counts CPU time in ticks of 10 ms, so a shorter window would be mostly noise.
const SHORTEST_WINDOW: Duration = Duration::from_millis(500);

pub fn reader() -> impl FnMut() -> Vec<Point> {
    let mut system = None;
    let mut load = Load::default();
    move || {
        let system = system.get_or_insert_with(System::new).as_mut().ok();
        system.and_then(|system| read(system, &mut load)).unwrap_or_default()
    }
}

fn read(system: &mut System, load: &mut Load) -> Option<Vec<Point>> {
    let pid = Pid::from_u32(std::process::id());
    // With tasks, sysinfo would keep a file open for each of our threads.
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_cpu().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, wanted);
    let process = system.process(pid)?;
    let cpu_seconds = process.accumulated_cpu_time() as f64 / 1e3;

    let none = Arc::default();
    let mut points = vec![
        CPU_TIME.point(cpu_seconds, &none),
        RESIDENT_MEMORY.point(process.memory() as f64, &none),
        VIRTUAL_MEMORY.point(process.virtual_memory() as f64, &none),
    ];
    points.extend(load.update(cpu_seconds).map(|share| CPU_UTILIZATION.point(share, &none)));
    points.extend(thread_count().map(|threads| THREADS.point(threads, &none)));
    Some(points)
}

/// Worked out from CPU time, since sysinfo's own figure starts with a false 0.
#[derive(Default)]
struct Load {
    window_start: Option<(Instant, f64)>,
    share: Option<f64>,
}

impl Load {
    fn update(&mut self, cpu_seconds: f64) -> Option<f64> {
        let now = Instant::now();
        let (since, seconds_then) = *self.window_start.get_or_insert((now, cpu_seconds));
        if now - since >= SHORTEST_WINDOW {
            let cores = (cpu_seconds - seconds_then) / (now - since).as_secs_f64();
            let available = std::thread::available_parallelism().ok();
            self.share = available.map(|cpus| (cores / cpus.get() as f64).clamp(0.0, 1.0));
            self.window_start = Some((now, cpu_seconds));
        }
        self.share
    }
}

/// Linux only.
fn thread_count() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix("Threads:"))?.trim().parse().ok()
}
