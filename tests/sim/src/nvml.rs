//! NVML. It shows every GPU in its own order, whatever CUDA has been told.

use std::ffi::{CStr, c_char};

use crate::abi::{Code, Handle, Out, Outcome, give, give_text};
use crate::device::{FIRMWARE_MEMORY, Gpu, TOTAL_MEMORY};
use crate::world::{World, call_uninitialised};

const UNINITIALIZED: Code = 1;
const INVALID_ARGUMENT: Code = 2;
const NOT_FOUND: Code = 6;
const ARGUMENT_VERSION_MISMATCH: Code = 25;
const FIRST_HANDLE: Handle = 0x0e00_0000;

/// Fails with the code in the setting of the function's name, if there is one.
fn call(name: &'static str, body: impl FnOnce(&mut World) -> Outcome) -> Code {
    call_uninitialised(name, |world| {
        world.count("nvml_calls", 1);
        if world.nvml_users == 0 && name != "nvmlInit" {
            return Err(UNINITIALIZED);
        }
        world.setting(name).filter(|&code| code != 0).map_or(Ok(()), |code| Err(code as Code))?;
        body(world)
    })
}

/// One GPU, with the settings that end in its index.
struct Card<'a> {
    gpu: &'a Gpu,
    world: &'a World,
    index: usize,
}

impl Card<'_> {
    fn setting(&self, name: &str) -> Option<i64> {
        self.world.setting(&format!("{name}.{}", self.index))
    }
}

fn ask(name: &'static str, handle: Handle, body: impl FnOnce(Card) -> Outcome) -> Code {
    call(name, |world| {
        let index = handle.wrapping_sub(FIRST_HANDLE);
        body(Card { gpu: world.gpus.get(index).ok_or(INVALID_ARGUMENT)?, world, index })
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
    // SAFETY: NVML's contract gives `text` room for `size` bytes.
    call("nvmlSystemGetDriverVersion", |_| unsafe { give_text(text, size, "595.0-simulated") })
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
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: Out<Handle>) -> Code {
    call("nvmlDeviceGetHandleByUUID", |world| {
        // SAFETY: NVML's contract ends the text with a NUL.
        let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
        let index = world.gpus.iter().position(|gpu| gpu.uuid_text() == uuid);
        give(handle, FIRST_HANDLE + index.ok_or(NOT_FOUND)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(handle: Handle, text: *mut c_char, size: u32) -> Code {
    // SAFETY: NVML's contract gives `text` room for `size` bytes.
    ask("nvmlDeviceGetUUID", handle, |card| unsafe { give_text(text, size, &card.gpu.uuid_text()) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(handle: Handle, text: *mut c_char, size: u32) -> Code {
    // SAFETY: NVML's contract gives `text` room for `size` bytes.
    ask("nvmlDeviceGetName", handle, |card| unsafe { give_text(text, size, &card.gpu.name) })
}

#[repr(C)]
struct Memory {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, memory: Option<&mut Memory>) -> Code {
    const VERSION: u32 = 0x0200_0028;
    ask("nvmlDeviceGetMemoryInfo", handle, |Card { gpu, .. }| {
        let memory = memory.ok_or(INVALID_ARGUMENT)?;
        if memory.version != VERSION {
            return Err(ARGUMENT_VERSION_MISMATCH);
        }
        (memory.total, memory.reserved) = (TOTAL_MEMORY, FIRMWARE_MEMORY);
        (memory.free, memory.used) = (gpu.free_memory(), gpu.used_memory());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperature(handle: Handle, _sensor: u32, celsius: Out<u32>) -> Code {
    ask("nvmlDeviceGetTemperature", handle, |card| {
        give(celsius, card.setting("temperature").unwrap_or(45) as u32)
    })
}
