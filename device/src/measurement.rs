//! What is learnt of an entry once the device has finished it.

use std::time::{Duration, Instant, SystemTime};

use crate::process::UniqueId;

/// What the two marks of an entry say.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// This always comes from the two marks: a difference of two placements would be far coarser.
    pub seconds: f64,
    /// When the host recorded the start.
    pub entered: Instant,
    /// When the stream reached the start and the end, unless that is beyond the host's clocks.
    pub ran: Option<(Moment, Moment)>,
    /// With no anchor to place them by, the true times may be so many seconds later.
    pub placement_error: Option<f64>,
}

impl Measurement {
    /// The most by which an anchor misplaces a mark on the host's clock.
    pub const ANCHOR_ERROR: Duration = Duration::from_micros(100);
}

/// Where an entry's end lies among the other marks of its lane, in seconds on the device's own clock.
///
/// A lane's ends are read in order, so these measure every stretch between two of its marks in which
/// any entry was open.
#[derive(Clone, Debug, Default)]
pub struct Distances {
    /// From the last end that was measured. It is not read if no entry was open after that end.
    pub since_last_end: Option<f64>,
    /// The other entries that have begun since that end, each with the time from its start.
    pub since_starts: Vec<(UniqueId, f64)>,
}

/// One moment on both host clocks.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub instant: Instant,
    pub wall: SystemTime,
}

impl Moment {
    /// The wall time is read afresh, and the best of a few readings, since the thread may be
    /// descheduled between the two clocks.
    pub fn at(instant: Instant) -> Option<Self> {
        let reading = |_| {
            let now = Self { instant: Instant::now(), wall: SystemTime::now() };
            (now.instant.elapsed(), now)
        };
        let (_, now) = (0..3).map(reading).min_by_key(|&(doubt, _)| doubt)?;
        Some(Self { instant, wall: now.wall.checked_sub(now.instant - instant)? })
    }

    pub(crate) fn plus(self, seconds: f64) -> Option<Self> {
        let by = Duration::try_from_secs_f64(seconds.abs()).ok()?;
        Some(if seconds < 0.0 {
            Self { instant: self.instant.checked_sub(by)?, wall: self.wall.checked_sub(by)? }
        } else {
            Self { instant: self.instant.checked_add(by)?, wall: self.wall.checked_add(by)? }
        })
    }
}
