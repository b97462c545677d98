//! What only a whole card can tell, in NVML's own units. Most of it is constant.

use std::time::Duration;

use super::{Card, INVALID_ARGUMENT, NOT_SUPPORTED, ask};
use crate::abi::{Code, Handle, Out, Outcome, give};

fn sense<T>(
    name: &'static str,
    handle: Handle,
    out: Out<T>,
    read: impl FnOnce(Card) -> Outcome<T>,
) -> Code {
    ask(
        name,
        handle,
        |card| if card.is_instance { Err(NOT_SUPPORTED) } else { give(out, read(card)?) },
    )
}

fn nth<T: Copy>(values: &[T], index: u32) -> Outcome<T> {
    values.get(index as usize).copied().ok_or(INVALID_ARGUMENT)
}

impl Card<'_> {
    fn unless_mig<T>(&self, value: T) -> Outcome<T> {
        if self.gpu.has_mig { Err(NOT_SUPPORTED) } else { Ok(value) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperature(handle: Handle, sensor: u32, celsius: Out<u32>) -> Code {
    sense("nvmlDeviceGetTemperature", handle, celsius, |card| {
        nth(&[card.figure("temperature", 45) as u32], sensor)
    })
}

/// Shutdown, slowdown, memory maximum and GPU maximum.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperatureThreshold(
    handle: Handle,
    kind: u32,
    celsius: Out<u32>,
) -> Code {
    sense("nvmlDeviceGetTemperatureThreshold", handle, celsius, |_| nth(&[92, 89, 95, 87], kind))
}

/// Graphics, SM, memory and video.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetClockInfo(handle: Handle, clock: u32, megahertz: Out<u32>) -> Code {
    sense("nvmlDeviceGetClockInfo", handle, megahertz, |_| nth(&[1970, 1980, 2619, 1755], clock))
}

/// By default it is idle, which is a reason too.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCurrentClocksThrottleReasons(handle: Handle, mask: Out<u64>) -> Code {
    sense("nvmlDeviceGetCurrentClocksThrottleReasons", handle, mask, |card| {
        Ok(card.figure("throttle", 1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPowerUsage(handle: Handle, milliwatts: Out<u32>) -> Code {
    sense("nvmlDeviceGetPowerUsage", handle, milliwatts, |_| Ok(123_500))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetEnforcedPowerLimit(handle: Handle, milliwatts: Out<u32>) -> Code {
    sense("nvmlDeviceGetEnforcedPowerLimit", handle, milliwatts, |_| Ok(700_000))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTotalEnergyConsumption(handle: Handle, millijoules: Out<u64>) -> Code {
    sense("nvmlDeviceGetTotalEnergyConsumption", handle, millijoules, |_| Ok(9_000_000_500))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetEncoderUtilization(
    handle: Handle,
    percent: Out<u32>,
    microseconds: Out<u32>,
) -> Code {
    sense("nvmlDeviceGetEncoderUtilization", handle, percent, |card| {
        give(microseconds, 167_000).and(card.unless_mig(3))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetDecoderUtilization(
    handle: Handle,
    percent: Out<u32>,
    microseconds: Out<u32>,
) -> Code {
    sense("nvmlDeviceGetDecoderUtilization", handle, percent, |card| {
        give(microseconds, 167_000).and(card.unless_mig(4))
    })
}

/// Transmitted, then received. It counts for 20 ms.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPcieThroughput(
    handle: Handle,
    direction: u32,
    kilobytes_per_second: Out<u32>,
) -> Code {
    std::thread::sleep(Duration::from_millis(20));
    sense("nvmlDeviceGetPcieThroughput", handle, kilobytes_per_second, |_| {
        nth(&[300, 500], direction)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPcieReplayCounter(handle: Handle, count: Out<u32>) -> Code {
    sense("nvmlDeviceGetPcieReplayCounter", handle, count, |_| Ok(6))
}

/// Corrected, then uncorrected; since the driver was loaded, then for the card's whole life.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTotalEccErrors(
    handle: Handle,
    kind: u32,
    period: u32,
    count: Out<u64>,
) -> Code {
    sense("nvmlDeviceGetTotalEccErrors", handle, count, |card| {
        Ok(nth(&[2, card.figure("uncorrected", 0)], kind)? + nth(&[0, 100], period)?)
    })
}

#[repr(C)]
struct Field {
    id: u32,
    scope: u32,
    times: [i64; 2],
    value_type: u32,
    code: Code,
    value: u64,
}

impl Card<'_> {
    fn field(&self, id: u32, scope: u32) -> Outcome<(u32, u64)> {
        const NARROW: u32 = 1;
        const WIDE: u32 = 3;
        let links = if scope == u32::MAX { 18 } else { 1 };
        Ok(match id {
            _ if self.is_instance => return Err(NOT_SUPPORTED),
            // The memory's temperature, then KiB sent and received on each NVLink.
            82 => (NARROW, 52),
            138 => (WIDE, 1000 * links),
            139 => (WIDE, 2000 * links),
            // Rows remapped after corrected and uncorrected errors, and whether that has failed.
            142 => (NARROW, 5),
            143 => (NARROW, 1),
            145 => (NARROW, self.figure("remap_failed", 0)),
            // PCIe bytes. Their width is not documented, only that they wrap.
            197 | 198 => self.setting("pcie_bytes").map_or((NARROW, 12_345), |n| (WIDE, n as u64)),
            _ => return Err(NOT_SUPPORTED),
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetFieldValues(
    handle: Handle,
    count: u32,
    fields: *mut Field,
) -> Code {
    ask("nvmlDeviceGetFieldValues", handle, |card| {
        // SAFETY: NVML's contract gives `count` fields.
        for field in unsafe { std::slice::from_raw_parts_mut(fields, count as usize) } {
            let answer = card.field(field.id, field.scope);
            field.code = answer.err().unwrap_or(0);
            (field.value_type, field.value) = answer.unwrap_or((0, u64::MAX));
        }
        Ok(())
    })
}

/// The start of the structure: whether there is licensing, how many features, and the first one's
/// code and state.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGridLicensableFeatures_v4(
    handle: Handle,
    features: Out<[u32; 4]>,
) -> Code {
    sense("nvmlDeviceGetGridLicensableFeatures", handle, features, |card| {
        Ok(card.setting("licensed").map_or([0; 4], |state| [1, 1, 4, state as u32]))
    })
}
