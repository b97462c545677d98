//! burn's profiling windows, as a [`DeviceClock`].

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use burn_backend::{
    Backend, ExecutionError, ProfileDuration, ProfileOptions, ProfileToken, TimingMethod, read_sync,
};
use tracing_gpu::{ClockError, ClockReading, DeviceClock};

use crate::runtime::Runtime;

/// This is what cubecl gives for a window whose events it could not read.
const UNREADABLE: Duration = Duration::from_secs(3600);
/// burn's ticks look like instants but have an origin of their own, which is taken to be within this
/// of ours.
const EPOCH_BEFORE: Duration = Duration::from_secs(86_400);
/// cubecl places events on the host's clock by an anchor that it renews every second, so this allows
/// for the drift since.
const DRIFT: Duration = Duration::from_micros(200);

pub struct BurnClock<B: Backend> {
    device: B::Device,
    runtime: Runtime,
    created: Instant,
    may_wait: bool,
    /// Why no more windows are opened.
    refusal: OnceLock<ClockError>,
}

/// A window that is left open costs burn something at every later launch, so a drop abandons it.
pub struct Window<B: Backend> {
    device: B::Device,
    token: Option<ProfileToken>,
}

impl<B: Backend> BurnClock<B> {
    pub fn new(device: B::Device, runtime: Runtime, may_wait: bool) -> Self {
        let (created, refusal) = (Instant::now(), OnceLock::new());
        let clock = Self { device, runtime, created, may_wait, refusal };
        if is_metal(&clock.runtime.name, cfg!(target_vendor = "apple")) {
            clock.refuse_to_wait("on Metal");
        }
        // Only a window shows how it is timed, and this one keeps that from being a span's.
        _ = clock.begin().and_then(|window| clock.end(window));
        clock
    }

    /// Launches this thread's operations that wait to be fused.
    fn end_fusion(&self) -> Result<(), ClockError> {
        if !self.runtime.is_cubecl() {
            return B::flush(&self.device).map_err(failed);
        }
        // On CUDA, `flush` would also wait for the work before the last flush, in order to free its
        // uploads. Asking for the pool's usage drains the same queue, and waits for no kernel.
        B::memory_pool_usage(&self.device);
        Ok(())
    }

    /// A span's edge would change which kernels are fused, and a recording fails unless it launches
    /// those of its warm-up. So both are left alone.
    fn ensure_not_capturing(&self) -> Result<(), ClockError> {
        if self.runtime.is_capturing() { Err(ClockError::Capturing) } else { Ok(()) }
    }

    fn refuse_to_wait(&self, place: &str) {
        if !self.may_wait {
            self.refusal.get_or_init(|| {
                ClockError::Unsupported(format!(
                    "{place}, burn waits for the GPU at each edge of a span. To accept that, use \
                     tracing_gpu_burn::stream_with and Options::may_wait"
                ))
            });
        }
    }
}

impl<B: Backend> DeviceClock for BurnClock<B> {
    type Begun = Window<B>;
    type Ended = ProfileDuration;

    const IS_PER_THREAD: bool = true;

    fn read_spins(&self) -> bool {
        self.runtime.times_with_events()
    }

    fn begin(&self) -> Result<Window<B>, ClockError> {
        if let Some(refusal) = self.refusal.get() {
            return Err(refusal.clone());
        }
        self.ensure_not_capturing()?;
        // Earlier operations would otherwise run inside the window.
        self.end_fusion()?;
        let started = self.runtime.relaxed(|| B::profile_start(&self.device));
        let Some(token) = started.map_err(failed)? else {
            let no_clock = || ClockError::Unsupported("this backend has no device clock".into());
            return Err(self.refusal.get_or_init(no_clock).clone());
        };
        Ok(Window { device: self.device.clone(), token: Some(token) })
    }

    fn end(&self, mut window: Window<B>) -> Result<ProfileDuration, ClockError> {
        self.ensure_not_capturing()?;
        let token = window.token.take().ok_or(ClockError::Empty)?;
        // Likewise, this window's last operations would run inside the next.
        let options = ProfileOptions::default().flush();
        let end = || B::profile_end(&self.device, token, options);
        let ended = self.runtime.relaxed(end).map_err(failed)?;
        // wgpu also falls back to this for a thread that comes when its timestamps have run out.
        if ended.timing_method() == TimingMethod::System {
            self.refuse_to_wait("with no timestamps on this adapter");
        }
        Ok(ended)
    }

    fn read(&self, ended: ProfileDuration) -> Result<ClockReading, ClockError> {
        let ticks = read_sync(ended.resolve()).ok_or(ClockError::Empty)?;
        let mut reading = reading_of(ticks.duration())?;
        if self.runtime.times_with_events() {
            let finished = self.created + ticks.end_duration_since(self.created);
            reading = reading.finished_by(finished + DRIFT);
        }
        // A start before the epoch comes as zero.
        let start =
            self.created.checked_sub(EPOCH_BEFORE).map(|epoch| ticks.start_duration_since(epoch));
        Ok(start.filter(|start| !start.is_zero()).map_or(reading, |at| reading.starting_at(at)))
    }
}

impl<B: Backend> Drop for Window<B> {
    fn drop(&mut self) {
        if let Some(token) = self.token.take() {
            B::profile_abandon(&self.device, token);
        }
    }
}

/// wgpu does not name its graphics API, but on Apple's systems that is Metal.
fn is_metal(runtime: &str, is_apple: bool) -> bool {
    runtime == "metal" || runtime == "wgpu" && is_apple
}

fn reading_of(duration: Duration) -> Result<ClockReading, ClockError> {
    match duration {
        Duration::ZERO => Err(ClockError::Empty),
        UNREADABLE => Err(ClockError::Failed("burn could not read a window's events".into())),
        _ => Ok(ClockReading::lasting(duration)),
    }
}

fn failed(error: ExecutionError) -> ClockError {
    // A backtrace follows the cause.
    let text = error.to_string();
    let cause = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()).take(3));
    ClockError::Failed(format!("burn says: {}", cause.join(" ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_burn_gives_in_place_of_a_time_is_no_time() {
        assert!(matches!(reading_of(Duration::ZERO), Err(ClockError::Empty)));
        assert!(matches!(reading_of(Duration::from_secs(3600)), Err(ClockError::Failed(_))));
        assert!(reading_of(Duration::from_nanos(1)).is_ok());
    }

    #[test]
    fn metal_is_known_by_its_name_or_as_wgpu_on_apple() {
        assert!(is_metal("metal", true) && is_metal("wgpu", true));
        assert!(!is_metal("wgpu", false) && !is_metal("cpu", true) && !is_metal("cuda", false));
    }
}
