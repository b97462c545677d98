//! Held time, and how much of it the GPU worked.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// How long spans held a GPU's streams, and for how much of that it had work, in seconds. The estimate
/// of that lies from `active` to `active + unknown`.
///
/// Two events measure only how long a span *held* its stream, which may have been idle meanwhile. Held
/// time is exact, and is what a bill is for. *Active* time says whether the GPU is being fed.
///
/// # Method
///
/// A stream certainly had work while a span's next event was already queued on it, or else it was
/// waiting for another stream. That time is active. The rest of the held time is in doubt. NVML's
/// utilisation, less the queued time, says how much of it was work, and each timer gets a part of that
/// in proportion to its doubtful time in the same sample period. So the figure is sound for a card,
/// approximate for a timer, and no basis for a bill.
///
/// Doubtful time is `unknown` in these cases:
///
/// - There is no utilisation, as under MIG, with NVML off, or on another clock's device.
/// - Another process used the card.
/// - Utilisation was less than half of the queued time, so the two are not about the same work.
/// - Another stream of the card had work queued, which hides this one's.
/// - It is from the last few seconds, whose samples have not come yet. While another stream has a span
///   open with no other inside it, that is up to a minute; such a span's own earlier time stays unknown.
///
/// # Blind spots
///
/// - One small kernel counts as much as a full GPU.
/// - A copy is not in NVML's utilisation, so it is active only while it is queued.
/// - Work in no GPU span is taken for that of the spans that held the card around then.
/// - Doubtful time of several streams that work at once is active only once, and they divide that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ActiveTime {
    /// The time for which spans held a stream.
    pub held: f64,
    /// The part of it in which the GPU had work.
    pub active: f64,
    /// The part of which we cannot say.
    pub unknown: f64,
}

/// The same as it is added up and saved. Each of these only grows, as doubtful time is settled.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct CardTime {
    pub held: f64,
    pub active: f64,
    pub idle: f64,
}

impl CardTime {
    pub fn is_empty(&self) -> bool {
        self.held == 0.0
    }

    pub fn unknown(self) -> f64 {
        (self.held - self.active - self.idle).max(0.0)
    }

    /// Returns `None` if nothing was held.
    pub fn summary(self) -> Option<ActiveTime> {
        let (held, unknown) = (self.held, self.unknown());
        (held > 0.0).then_some(ActiveTime { held, active: self.active.min(held), unknown })
    }

    pub fn times(self, factor: f64) -> Self {
        Self { held: self.held * factor, active: self.active * factor, idle: self.idle * factor }
    }

    /// Whether figures that were read from a file could be ours.
    pub fn is_sound(&self) -> bool {
        [self.held, self.active, self.idle].iter().all(|seconds| (0.0..1e100).contains(seconds))
    }
}

impl AddAssign for CardTime {
    fn add_assign(&mut self, other: Self) {
        self.held += other.held;
        self.active += other.active;
        self.idle += other.idle;
    }
}
