//! The host's clock, and the device's, which drifts from it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

/// Nanoseconds on the host's monotonic clock.
pub type HostTime = u64;

/// CUDA documents "around 0.5 microseconds".
const RESOLUTION: u64 = 512;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn now() -> HostTime {
    START.elapsed().as_nanos() as u64
}

/// Nanoseconds since 1970.
pub fn wall(time: HostTime) -> i64 {
    // The best of several readings, since the thread may be descheduled between the two clocks.
    let reading = |_| {
        let (before, wall) = (now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        (now() - before, wall.as_nanos() as i64 - before as i64)
    };
    (0..8).map(reading).min().unwrap_or_default().1 + time as i64
}

/// A number that looks random, and is the same for the same `value`.
pub fn scrambled(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

pub struct DeviceClock {
    pub drift_ppm: i64,
    /// The most nanoseconds by which a timestamp errs.
    pub noise: u64,
    /// When the device's clock leapt, and how far. A leap stands in for a wait too long to test.
    pub leaps: Vec<(HostTime, u64)>,
}

impl DeviceClock {
    fn rate(&self) -> f64 {
        1.0 + self.drift_ppm as f64 / 1e6
    }

    pub fn timestamp(&self, time: HostTime) -> u64 {
        let leapt: u64 = self.leaps.iter().filter(|(at, _)| *at <= time).map(|(_, by)| by).sum();
        ((self.noisy(time) as f64 * self.rate()) as u64 + leapt) / RESOLUTION * RESOLUTION
    }

    /// All the moments of one short stretch get the same random one, which keeps them in order.
    fn noisy(&self, time: HostTime) -> HostTime {
        let Some(stretch) = time.checked_div(self.noise) else { return time };
        stretch * self.noise + scrambled(stretch) % self.noise
    }

    pub fn host_duration(&self, device_nanoseconds: u64) -> u64 {
        (device_nanoseconds as f64 / self.rate()).round() as u64
    }
}
