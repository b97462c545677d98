//! The GPUs, and how CUDA numbers them.

use std::ffi::{CStr, c_char};

use crate::abi::*;
use crate::cuda::pool::Pool;
use crate::nvml::Meter;
use crate::queues::Queues;
use crate::world::{World, call, call_uninitialised};
use crate::{exit, fork};

const TOTAL_MEMORY: u64 = 80 << 30;
const INSTANCE_MEMORY: u64 = 10 << 30;
/// Taken by the driver and firmware, even on an idle card.
pub const FIRMWARE_MEMORY: u64 = 900 << 20;
pub const CONTEXT_MEMORY: u64 = 500 << 20;

pub struct Gpu {
    pub name: String,
    pub uuid: [u8; 16],
    /// Holders of the primary context, which exists while there is one.
    pub retains: u32,
    /// An error that every call in the context returns from now on.
    pub sticky: Option<Code>,
    pub pool: Pool,
    pub unpooled_bytes: u64,
    pub queues: Queues,
    /// With MIG it has one instance, which is all that CUDA sees of it.
    pub has_mig: bool,
    pub meter: Meter,
}

impl Gpu {
    pub fn new(index: u8) -> Self {
        let mut uuid = *b"\x51\x3a\x00\x0d\x0e\x0f\x40\x01\x80\x02\x00\x00\x00\x00\x00\x00";
        uuid[15] = index;
        Self {
            name: format!("Simulated GPU {}", char::from(b'A' + index)),
            uuid,
            retains: 0,
            sticky: None,
            pool: Pool::default(),
            unpooled_bytes: 0,
            queues: Queues::default(),
            has_mig: false,
            meter: Meter::default(),
        }
    }

    pub fn uuid_text(&self) -> String {
        spelled("GPU", self.uuid)
    }

    pub fn pci_bus_id(&self) -> String {
        format!("0000:{:02X}:00.0", 0x1a + self.uuid[15])
    }

    pub fn instance_uuid_text(&self) -> String {
        spelled("MIG", self.cuda_uuid())
    }

    fn cuda_uuid(&self) -> [u8; 16] {
        let mut uuid = self.uuid;
        uuid[14] = self.has_mig.into();
        uuid
    }

    pub fn total_memory(&self) -> u64 {
        if self.has_mig { INSTANCE_MEMORY } else { TOTAL_MEMORY }
    }

    pub fn used_memory(&self) -> u64 {
        u64::from(self.retains > 0) * CONTEXT_MEMORY + self.pool.reserved + self.unpooled_bytes
    }

    pub fn free_memory(&self) -> u64 {
        self.total_memory() - FIRMWARE_MEMORY - self.used_memory()
    }
}

fn spelled(prefix: &str, uuid: [u8; 16]) -> String {
    let group = |range: std::ops::Range<usize>| -> String {
        uuid[range].iter().map(|byte| format!("{byte:02x}")).collect()
    };
    format!("{prefix}-{}", [0..4, 4..6, 6..8, 8..10, 10..16].map(group).join("-"))
}

impl World {
    /// The index of the GPU that CUDA calls `ordinal`.
    pub fn gpu_index(&self, ordinal: i32) -> Outcome<usize> {
        let visible = self.visible.as_ref().ok_or(NOT_INITIALIZED)?;
        usize::try_from(ordinal).ok().and_then(|o| visible.get(o).copied()).ok_or(INVALID_DEVICE)
    }

    fn enumerate(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.gpus.len()).collect();
        if self.setting("reversed") == Some(1) {
            order.reverse();
        }
        let Ok(chosen) = std::env::var("CUDA_VISIBLE_DEVICES") else { return order };
        // CUDA stops at the first entry that names no device.
        let find = |entry: &str| match entry.parse::<usize>() {
            Ok(position) => order.get(position).copied(),
            Err(_) => self.gpus.iter().position(|gpu| gpu.uuid_text() == entry),
        };
        chosen.split(',').map_while(find).collect()
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Code {
    fork::watch();
    if fork::is_forked() {
        return NOT_INITIALIZED;
    }
    exit::tear_down_at_exit();
    call_uninitialised("cuInit", |world| {
        world.visible = world.visible.take().or(Some(world.enumerate()).filter(|v| !v.is_empty()));
        world.visible.as_ref().map(drop).ok_or(NO_DEVICE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Code {
    call_uninitialised("cuDriverGetVersion", |_| give(version, 13020))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_code: Code, text: Out<*const c_char>) -> Code {
    const TEXT: &CStr = c"an error of the simulated driver";
    call_uninitialised("cuGetErrorString", |_| give(text, TEXT.as_ptr()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: Code, text: Out<*const c_char>) -> Code {
    cuGetErrorString(code, text)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Code {
    call("cuDeviceGetCount", |world| give(count, world.visible.iter().flatten().count() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Code {
    call("cuDeviceGet", |world| world.gpu_index(ordinal).and_then(|_| give(device, ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, size: u32, ordinal: i32) -> Code {
    call("cuDeviceGetName", |world| {
        // SAFETY: CUDA's contract gives `name` room for `size` bytes.
        unsafe { give_text(name, size, &world.gpus[world.gpu_index(ordinal)?].name) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut c_char, size: u32, ordinal: i32) -> Code {
    call("cuDeviceGetPCIBusId", |world| {
        // SAFETY: CUDA's contract gives `id` room for `size` bytes.
        unsafe { give_text(id, size, &world.gpus[world.gpu_index(ordinal)?].pci_bus_id()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, ordinal: i32) -> Code {
    call("cuDeviceGetUuid", |world| give(uuid, world.gpus[world.gpu_index(ordinal)?].cuda_uuid()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<u64>, ordinal: i32) -> Code {
    call("cuDeviceTotalMem", |world| {
        give(bytes, world.gpus[world.gpu_index(ordinal)?].total_memory() - FIRMWARE_MEMORY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, ordinal: i32) -> Code {
    const INTEGRATED: u32 = 18;
    const MEMORY_POOLS_SUPPORTED: u32 = 115;
    call("cuDeviceGetAttribute", |world| {
        world.gpu_index(ordinal)?;
        match attribute {
            INTEGRATED => give(value, world.setting("integrated").unwrap_or(0) as i32),
            MEMORY_POOLS_SUPPORTED => give(value, cfg!(feature = "pools").into()),
            _ => Err(NOT_SUPPORTED),
        }
    })
}
