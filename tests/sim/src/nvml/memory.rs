//! A card's or a MIG instance's memory, and who uses it.

use super::{Card, INSUFFICIENT_SIZE, INVALID_ARGUMENT, ask};
use crate::abi::{Code, Handle, Outcome, undefined};
use crate::cuda::device::CONTEXT_MEMORY;

const NO_PERMISSION: Code = 4;

impl Card<'_> {
    /// Under MIG, only a privileged user may ask about the whole card.
    fn may_ask_about_memory(&self) -> Outcome {
        if self.gpu.has_mig && !self.is_instance { Err(NO_PERMISSION) } else { Ok(()) }
    }

    pub(super) fn own_pid(&self) -> u32 {
        std::process::id() + 100_000 * self.figure("foreign_pids", 0) as u32
    }

    pub(super) fn other_pid(&self) -> u32 {
        self.own_pid() + 1
    }

    pub(super) fn mps_server(&self) -> Option<u32> {
        (self.setting("mps") == Some(1)).then(|| self.own_pid() + 2)
    }

    /// A process that runs kernels has a context.
    fn others_memory(&self) -> u64 {
        self.figure("other_bytes", 0) + self.figure("other_percent", 0).min(1) * CONTEXT_MEMORY
    }

    /// The id and memory of each process that uses the card.
    fn users(&self) -> Vec<(u32, u64)> {
        let other = (self.others_memory() > 0).then(|| (self.other_pid(), self.others_memory()));
        let own = (self.gpu.retains > 0).then(|| (self.own_pid(), self.gpu.used_memory()));
        other.into_iter().chain(own).collect()
    }
}

#[cfg(feature = "memory-v2")]
mod v2 {
    use super::*;
    use crate::cuda::device::FIRMWARE_MEMORY;

    const VERSION: u32 = 0x0200_0028;
    const ARGUMENT_VERSION_MISMATCH: Code = 25;

    #[repr(C)]
    #[derive(Default)]
    struct Memory {
        version: u32,
        total: u64,
        reserved: u64,
        free: u64,
        used: u64,
    }

    #[unsafe(no_mangle)]
    extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, memory: Option<&mut Memory>) -> Code {
        ask("nvmlDeviceGetMemoryInfo", handle, |card| {
            let memory = memory.ok_or(INVALID_ARGUMENT)?;
            if memory.version != VERSION {
                return Err(ARGUMENT_VERSION_MISMATCH);
            }
            card.may_ask_about_memory()?;
            *memory = Memory { version: VERSION, ..Memory::default() };
            if card.setting("unified") != Some(1) {
                let others = card.others_memory();
                (memory.total, memory.reserved) = (card.gpu.total_memory(), FIRMWARE_MEMORY);
                (memory.free, memory.used) =
                    (card.gpu.free_memory() - others, card.gpu.used_memory() + others);
            }
            Ok(())
        })
    }
}

#[repr(C)]
struct Process {
    pid: u32,
    used_memory: u64,
    gpu_instance: u32,
    compute_instance: u32,
}

/// # Safety
/// `buffer` must have room for `count` records.
unsafe fn give_processes(
    card: &Card,
    processes: &[(u32, u64)],
    count: Option<&mut u32>,
    buffer: *mut Process,
) -> Outcome {
    card.may_ask_about_memory()?;
    if let Some(43..=86) = card.world.setting("driver_535") {
        undefined(format_args!("this driver writes 32 bytes into each record of 24"));
    }
    let running = processes.len() as u32;
    if std::mem::replace(count.ok_or(INVALID_ARGUMENT)?, running) < running {
        return Err(INSUFFICIENT_SIZE);
    }
    if running > 0 && buffer.is_null() {
        return Err(INVALID_ARGUMENT);
    }
    for (index, &(pid, used_memory)) in processes.iter().enumerate() {
        let process = Process { pid, used_memory, gpu_instance: !0, compute_instance: !0 };
        // SAFETY: `index` is below the count that the caller vouches for.
        unsafe { buffer.add(index).write(process) };
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: Handle,
    count: Option<&mut u32>,
    buffer: *mut Process,
) -> Code {
    ask("nvmlDeviceGetComputeRunningProcesses", handle, |card| {
        let processes = card.mps_server().map_or_else(|| card.users(), |pid| vec![(pid, 30 << 20)]);
        // SAFETY: NVML's contract gives `buffer` room for `count` records.
        unsafe { give_processes(&card, &processes, count, buffer) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetMPSComputeRunningProcesses_v3(
    handle: Handle,
    count: Option<&mut u32>,
    buffer: *mut Process,
) -> Code {
    ask("nvmlDeviceGetMPSComputeRunningProcesses", handle, |card| {
        let clients = card.mps_server().map(|_| card.users()).unwrap_or_default();
        // SAFETY: NVML's contract gives `buffer` room for `count` records.
        unsafe { give_processes(&card, &clients, count, buffer) }
    })
}
