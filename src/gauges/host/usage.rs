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
        use crate::sys::process::{cpu_seconds, memory_sizes};

        let [virtual_size, resident] = memory_sizes()?.map(|bytes| bytes as f64);
        Some(Self { cpu_seconds: cpu_seconds()?, resident, virtual_size })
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
