//! A device's memory at one moment.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A device's memory, in bytes; from [`Handle::memory`](crate::Handle::memory).
///
/// `Display` prints one line in GiB with two decimals. The format's precision changes the decimals,
/// and [`in_unit`](Self::in_unit) the unit:
///
/// ```
/// use tracing_gpu::{Memory, MemoryUnit};
///
/// let mut memory = Memory::default();
/// memory.allocated = Some(3 << 29);
/// assert_eq!(
///     format!("{:.0}", memory.in_unit(MemoryUnit::MiB)),
///     "allocated 1536 MiB, reserved unknown, used unknown, total unknown"
/// );
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// This process's live allocations: those of the CUDA pool, and of any allocator
    /// [added](crate::Handle::add_allocator) for the device.
    pub allocated: Option<u64>,
    /// What the pool and those allocators hold, in use or not.
    pub reserved: Option<u64>,
    /// The sum of their own high-water marks for `allocated`.
    pub peak_allocated: Option<u64>,
    /// Likewise for `reserved`.
    pub peak_reserved: Option<u64>,
    /// In use on the whole device, by all processes and by the driver itself.
    pub used: Option<u64>,
    /// The size of the device's memory.
    pub total: Option<u64>,
}

/// A unit to print [`Memory`] in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryUnit {
    /// 2¹⁰ bytes.
    KiB,
    /// 2²⁰ bytes.
    MiB,
    /// 2³⁰ bytes.
    GiB,
    /// 10³ bytes.
    KB,
    /// 10⁶ bytes.
    MB,
    /// 10⁹ bytes.
    GB,
}

impl MemoryUnit {
    fn bytes(self) -> f64 {
        f64::from(match self {
            Self::KiB => 1 << 10,
            Self::MiB => 1 << 20,
            Self::GiB => 1 << 30,
            Self::KB => 1_000,
            Self::MB => 1_000_000,
            Self::GB => 1_000_000_000,
        })
    }
}

struct InUnit(Memory, MemoryUnit);

impl fmt::Display for InUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(memory, unit) = self;
        let decimals = f.precision().unwrap_or(2);
        let size = |bytes: u64| format!("{:.decimals$} {unit:?}", bytes as f64 / unit.bytes());
        let [allocated, reserved, used, total] =
            [memory.allocated, memory.reserved, memory.used, memory.total]
                .map(|figure| figure.map_or("unknown".into(), size));
        write!(f, "allocated {allocated}, reserved {reserved}, used {used}, total {total}")
    }
}

impl Memory {
    /// The same line as `Display` gives, in `unit`.
    pub fn in_unit(self, unit: MemoryUnit) -> impl fmt::Display {
        InUnit(self, unit)
    }

    /// Adds another allocator on the same device.
    pub(super) fn and(self, other: Self) -> Self {
        let sum = |a: Option<u64>, b| a.into_iter().chain(b).reduce(u64::saturating_add);
        Self {
            allocated: sum(self.allocated, other.allocated),
            reserved: sum(self.reserved, other.reserved),
            peak_allocated: sum(self.peak_allocated, other.peak_allocated),
            peak_reserved: sum(self.peak_reserved, other.peak_reserved),
            used: self.used.or(other.used),
            total: self.total.or(other.total),
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.in_unit(MemoryUnit::GiB).fmt(f)
    }
}
