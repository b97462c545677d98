//! The clock of `Stream::cpu()`, whose device is the thread that enters a span.

use std::time::{Duration, Instant};

use super::device_clock::{ClockError, ClockReading, DeviceClock};
use crate::measurement::{Measurement, Moment};

/// It has nothing to mark, since the host's times of a window are all there is to know.
pub struct CallingThread;

impl DeviceClock for CallingThread {
    type Begun = ();
    type Ended = ();

    const IS_PER_THREAD: bool = true;

    fn begin(&self) -> Result<(), ClockError> {
        Ok(())
    }

    fn end(&self, (): ()) -> Result<(), ClockError> {
        Ok(())
    }

    fn read(&self, (): ()) -> Result<ClockReading, ClockError> {
        Ok(ClockReading::lasting(Duration::ZERO))
    }
}

impl CallingThread {
    pub fn measure(entered: Instant, exited: Instant) -> Measurement {
        let ran = Moment::at(entered).and_then(|start| {
            Some((
                start,
                Moment { instant: exited, wall: start.wall.checked_add(exited - entered)? },
            ))
        });
        Measurement {
            seconds: (exited - entered).as_secs_f64(),
            entered,
            ran,
            placement_error: None,
        }
    }
}
