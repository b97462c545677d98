//! NVML. It shows every GPU in its own order, whatever CUDA has been told.

mod events;
mod memory;
mod sensors;
mod utilization;

use std::ffi::{CStr, c_char};
use std::time::Duration;

pub use events::EventSet;
pub use utilization::Meter;

use crate::abi::{Code, Handle, Out, Outcome, give, give_text};
use crate::cuda::device::Gpu;
use crate::world::{World, call_uninitialised, world};

const UNINITIALIZED: Code = 1;
const INVALID_ARGUMENT: Code = 2;
const NOT_SUPPORTED: Code = 3;
const NOT_FOUND: Code = 6;
const INSUFFICIENT_SIZE: Code = 7;
const FIRST_HANDLE: Handle = 0x0e00_0000;
/// From a card's handle to that of its MIG instance.
const INSTANCE: Handle = 0x1000;

/// Fails with the code in the setting of the function's name, if there is one.
fn call(name: &'static str, body: impl FnOnce(&mut World) -> Outcome) -> Code {
    world().count("nvml_calls", 1);
    while world().setting("hang") == Some(1) {
        std::thread::sleep(Duration::from_millis(10));
    }
    call_uninitialised(name, |world| {
        if world.nvml_users == 0 && name != "nvmlInit" {
            return Err(UNINITIALIZED);
        }
        world.setting(name).filter(|&code| code != 0).map_or(Ok(()), |code| Err(code as Code))?;
        let extra = match name {
            "nvmlDeviceGetComputeRunningProcesses" | "nvmlDeviceGetMPSComputeRunningProcesses" => {
                4_500_000
            }
            "nvmlDeviceGetTotalEnergyConsumption" => 3_000_000,
            // This is the figure for the memory's temperature.
            "nvmlDeviceGetFieldValues" => 1_000_000,
            _ => 0,
        };
        if let Some(cost) = world.setting("nvml_ns").map(|least| least + extra) {
            // The world stays locked, as the driver does for CUDA's calls.
            std::thread::sleep(Duration::from_nanos(cost as u64));
            world.count("nvml_busy_ns", cost as usize);
        }
        body(world)
    })
}

/// One GPU, with the settings that end in its index.
struct Card<'a> {
    gpu: &'a Gpu,
    world: &'a World,
    index: usize,
    is_instance: bool,
}

impl Card<'_> {
    fn setting(&self, name: &str) -> Option<i64> {
        self.world.setting(&format!("{name}.{}", self.index))
    }

    fn figure(&self, name: &str, default: i64) -> u64 {
        self.setting(name).unwrap_or(default) as u64
    }

    fn uuid(&self) -> String {
        let text =
            if self.is_instance { self.gpu.instance_uuid_text() } else { self.gpu.uuid_text() };
        if self.world.setting("bare_uuids") == Some(1) { text[4..].into() } else { text }
    }
}

fn ask(name: &'static str, handle: Handle, body: impl FnOnce(Card) -> Outcome) -> Code {
    call(name, |world| {
        let offset = handle.wrapping_sub(FIRST_HANDLE);
        let (index, is_instance) = (offset & !INSTANCE, offset & INSTANCE != 0);
        *world.nvml_calls.entry(index).or_default() += 1;
        if index < world.gpus.len() {
            world.sample_utilization(index);
        }
        let card =
            Card { gpu: world.gpus.get(index).ok_or(INVALID_ARGUMENT)?, world, index, is_instance };
        let error = card.setting("error").or(card.setting(name)).filter(|&code| code != 0);
        error.map_or_else(|| body(card), |code| Err(code as Code))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Code {
    call("nvmlInit", |world| {
        world.nvml_users += 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Code {
    call("nvmlShutdown", |world| {
        world.nvml_users -= 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(text: *mut c_char, size: u32) -> Code {
    call("nvmlSystemGetDriverVersion", |world| {
        let version = world.setting("driver_535").map(|minor| format!("535.{minor}.03-simulated"));
        // SAFETY: NVML's contract gives `text` room for `size` bytes.
        unsafe { give_text(text, size, version.as_deref().unwrap_or("595.0-simulated")) }
    })
}

/// The environment, whether the feature is on, and the mode of the developer tools.
#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetConfComputeState(state: Out<[u32; 3]>) -> Code {
    call("nvmlSystemGetConfComputeState", |world| {
        give(state, if world.setting("confidential") == Some(1) { [2, 1, 0] } else { [0; 3] })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: Out<u32>) -> Code {
    call("nvmlDeviceGetCount", |world| give(count, world.gpus.len() as u32))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Out<Handle>) -> Code {
    let found = FIRST_HANDLE + index as usize;
    ask("nvmlDeviceGetHandleByIndex", found, |_| give(handle, found))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(id: *const c_char, out: Out<Handle>) -> Code {
    // SAFETY: NVML's contract makes `id` a C string.
    let id = unsafe { CStr::from_ptr(id) }.to_string_lossy();
    let index = world().gpus.iter().position(|gpu| gpu.pci_bus_id().eq_ignore_ascii_case(&id));
    let Some(found) = index.map(|index| FIRST_HANDLE + index) else { return NOT_FOUND };
    ask("nvmlDeviceGetHandleByPciBusId", found, |_| give(out, found))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(handle: Handle, text: *mut c_char, size: u32) -> Code {
    // SAFETY: NVML's contract gives `text` room for `size` bytes.
    ask("nvmlDeviceGetUUID", handle, |card| unsafe { give_text(text, size, &card.uuid()) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(handle: Handle, text: *mut c_char, size: u32) -> Code {
    // SAFETY: NVML's contract gives `text` room for `size` bytes.
    ask("nvmlDeviceGetName", handle, |card| unsafe { give_text(text, size, &card.gpu.name) })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(handle: Handle, count: Out<u32>) -> Code {
    ask("nvmlDeviceGetMaxMigDeviceCount", handle, |card| {
        give(count, if card.gpu.has_mig { 7 } else { 0 })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(
    handle: Handle,
    slot: u32,
    instance: Out<Handle>,
) -> Code {
    ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, |card| match (card.gpu.has_mig, slot) {
        (false, _) => Err(NOT_SUPPORTED),
        // Slots need not be filled from the first on.
        (true, 2) => give(instance, handle + INSTANCE),
        (true, _) => Err(NOT_FOUND),
    })
}
