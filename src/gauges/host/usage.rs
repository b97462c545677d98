//! The CPU time and memory of this process, as the operating system counts them.

use sysinfo::System;

pub struct Usage {
    pub cpu_seconds: f64,
    /// In bytes, as is the next.
    pub resident: f64,
    pub virtual_size: f64,
}

impl Usage {
    /// sysinfo must not be asked here. When it first reads a process, it raises the limit on open
    /// files, for the program's children too, and may start rayon's global pool.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    pub fn now(_: &mut System) -> Option<Self> {
        use rustix::time::{ClockId, clock_gettime};

        let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
        let page = rustix::param::page_size() as f64;
        let mut sizes = statm.split(' ').map_while(|pages| Some(pages.parse::<f64>().ok()? * page));
        let (virtual_size, resident) = (sizes.next()?, sizes.next()?);
        let cpu = std::time::Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).ok()?;
        Some(Self { cpu_seconds: cpu.as_secs_f64(), resident, virtual_size })
    }

    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    pub fn now(system: &mut System) -> Option<Self> {
        use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate};

        let pid = Pid::from_u32(std::process::id());
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_cpu().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, wanted);
        let process = system.process(pid)?;
        Some(Self {
            cpu_seconds: process.accumulated_cpu_time() as f64 / 1e3,
            resident: process.memory() as f64,
            virtual_size: process.virtual_memory() as f64,
        })
    }
}
