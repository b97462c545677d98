//! Why a GPU's clocks are being held down.

use std::ops::BitOr;

/// A set of reasons, with the bits that NVML gives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throttle(u64);

impl Throttle {
    /// NVML also reports an idle GPU and clocks that someone has set, which are no trouble.
    const REASONS: [(u64, &str); 6] = [
        (0x04, "power_cap"),
        (0x08, "hardware_slowdown"),
        (0x10, "sync_boost"),
        (0x20, "software_thermal"),
        (0x40, "hardware_thermal"),
        (0x80, "power_brake"),
    ];

    #[cfg(feature = "nvml")]
    pub fn from_nvml(bits: u64) -> Self {
        Self(bits & Self::REASONS.iter().map(|(bit, _)| bit).sum::<u64>())
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether the GPU is protecting itself. Reaching the power cap is what a busy one does.
    #[cfg(feature = "nvml")]
    pub fn is_unhealthy(self) -> bool {
        self.0 & (0x08 | 0x20 | 0x40 | 0x80) != 0
    }

    /// Whether the hardware slows down, with no heat or power brake to account for it.
    #[cfg(feature = "nvml")]
    pub fn has_unexplained_slowdown(self) -> bool {
        self.0 & (0x08 | 0x40 | 0x80) == 0x08
    }

    #[cfg(feature = "nvml")]
    pub fn without_slowdown(self) -> Self {
        Self(self.0 & !0x08)
    }

    /// Every reason, and whether it is in the set.
    pub fn each(self) -> impl Iterator<Item = (&'static str, bool)> {
        Self::REASONS.into_iter().map(move |(bit, name)| (name, self.0 & bit != 0))
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.each().filter_map(|(name, is_set)| is_set.then_some(name))
    }
}

impl BitOr for Throttle {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
