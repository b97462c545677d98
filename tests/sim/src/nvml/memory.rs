//! A card's or a MIG instance's memory, and who uses it.

use super::{Card, INVALID_ARGUMENT, ask};
use crate::abi::{Code, Handle, Outcome, undefined};

const NO_PERMISSION: Code = 4;
const INSUFFICIENT_SIZE: Code = 7;

impl Card<'_> {
    /// Under MIG, only a privileged user may ask about the whole card.
    fn may_ask_about_memory(&self) -> Outcome {
        if self.gpu.has_mig && !self.is_instance { Err(NO_PERMISSION) } else { Ok(()) }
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
                let others = card.figure("other_bytes", 0);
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

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: Handle,
    count: Option<&mut u32>,
    first: Option<&mut Process>,
) -> Code {
    ask("nvmlDeviceGetComputeRunningProcesses", handle, |card| {
        card.may_ask_about_memory()?;
        if let Some(43..=86) = card.world.setting("driver_535") {
            undefined(format_args!("this driver writes 32 bytes into each record of 24"));
        }
        let running = u32::from(card.gpu.retains > 0);
        if std::mem::replace(count.ok_or(INVALID_ARGUMENT)?, running) < running {
            return Err(INSUFFICIENT_SIZE);
        }
        if running > 0 {
            *first.ok_or(INVALID_ARGUMENT)? = Process {
                pid: std::process::id() + 100_000 * card.figure("foreign_pids", 0) as u32,
                used_memory: card.gpu.used_memory(),
                gpu_instance: u32::MAX,
                compute_instance: u32::MAX,
            };
        }
        Ok(())
    })
}
