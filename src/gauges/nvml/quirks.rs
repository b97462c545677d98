//! What NVML says on some machines that must not be passed on as it is.

use std::time::{Duration, Instant};

use crate::analysis::Throttle;

/// This takes three readings in a row.
const SLOWDOWN_CONFIRMED_AFTER: Duration = Duration::from_millis(1500);

/// On Jetson, NVML's UUID lacks the prefix that CUDA's is written with.
pub fn full_uuid(uuid: String) -> String {
    if uuid.len() == 36 { format!("GPU-{uuid}") } else { uuid }
}

/// Drivers 535.43 to 535.86 write 32 bytes for each process, into records of 24.
pub fn can_list_processes(driver_version: &str) -> bool {
    let mut numbers = driver_version.split('.').map(|part| part.parse::<u32>().ok());
    !matches!((numbers.next().flatten(), numbers.next().flatten()), (Some(535), Some(43..=86)))
}

/// The hardware-slowdown bit also shows for a moment during an ordinary change of clocks.
#[derive(Default)]
pub struct Slowdown {
    since: Option<Instant>,
}

impl Slowdown {
    /// Returns whether that bit is set and cannot be believed yet.
    pub fn is_doubtful(&mut self, throttle: Throttle, now: Instant) -> bool {
        self.since = throttle.has_unexplained_slowdown().then(|| self.since.unwrap_or(now));
        self.since.is_some_and(|since| now - since < SLOWDOWN_CONFIRMED_AFTER)
    }
}

/// A count of PCIe bytes. NVML says that it wraps, and not where: at 32 bits it would do so many
/// times between two readings, whatever the width of the number that holds it.
#[derive(Default)]
pub struct WrappingCount {
    last: u64,
    has_wrapped: bool,
}

impl WrappingCount {
    /// Returns the count if it has passed 32 bits, and has never gone back.
    pub fn check(&mut self, count: u64) -> Option<u64> {
        self.has_wrapped |= count < std::mem::replace(&mut self.last, count);
        (!self.has_wrapped && count > u32::MAX.into()).then_some(count)
    }
}

#[test]
fn only_the_drivers_with_the_longer_record_are_not_asked_for_processes() {
    let versions = ["535.42", "535.43.02", "535.54.03", "535.86.10", "535.104.05", "550.54.15", ""];
    assert_eq!(versions.map(can_list_processes), [true, false, false, false, true, true, true]);
}
