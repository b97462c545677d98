//! What a program asks of running telemetry.

use std::path::Path;

use super::Handle;
use crate::base::names::TARGET;
use crate::base::{Error, Rank};
use crate::gauges::{Memory, Resources};
use crate::summary::{StepTotals, Summary, TimerSummary};
use crate::timing::Status;

/// Reading. None of these waits for the GPU: a time that is not known yet is in a later reading.
impl Handle {
    /// The statistics of the whole run so far. Spans that await their GPU time show as pending.
    pub fn summary(&self) -> Summary {
        let timing = &self.running().timing;
        timing.statistics().summary(timing.is_gpu_quiet())
    }

    /// The statistics of one timer since it was last [taken](Self::take_timer), if there are any.
    /// They leave out a [loaded state](Self::load_state).
    pub fn timer(&self, name: &str) -> Option<TimerSummary> {
        self.running().timing.statistics().timer(name, false)
    }

    /// Reads one [timer](Self::timer) and resets it. The [summary](Self::summary) keeps the whole run.
    pub fn take_timer(&self, name: &str) -> Option<TimerSummary> {
        self.running().timing.statistics().timer(name, true)
    }

    /// [Takes](Self::take_timer) each of `names`, and logs their [line](Summary::line) at INFO
    /// if this is one of the [`log_ranks`](crate::Builder::log_ranks).
    pub fn log_timers(&self, names: &[&str], divisor: u64) {
        let line = self.running().timing.statistics().take_line(names, divisor);
        if self.running().logs {
            tracing::info!(target: TARGET, "{line}");
        }
    }

    /// The totals of each step that has become complete since the last call, in that order. A step
    /// is complete once all its spans have their GPU time. The last 1,024 are kept.
    pub fn take_steps(&self) -> Vec<StepTotals> {
        self.running().timing.statistics().steps.take()
    }

    /// This process's place in its job, if the builder or a launcher gave it one.
    pub fn rank(&self) -> Option<Rank> {
        self.running().timing.statistics().rank
    }

    /// The memory of the GPU that CUDA numbers `device`, now.
    ///
    /// It asks the driver on this thread, and only about a device that has a live
    /// [`Stream`](crate::Stream), so that it never creates a context.
    pub fn memory(&self, device: usize) -> Memory {
        self.running().timing.allocators.memory(device)
    }

    /// Which span each stream is at, and the [memory](Self::memory) of each device in use: for a
    /// status route, or to print when an allocation fails.
    ///
    /// It usually takes milliseconds, and at most a second whatever the device or the driver does.
    pub fn status(&self) -> Status {
        self.running().timing.status()
    }

    /// The latest reading of every gauge that is switched on, as a flat map under `prefix`. It
    /// reads nothing anew, so it is empty for a moment after the start.
    pub fn resources(&self, prefix: &str) -> Resources {
        self.running().gauges.resources(prefix, self.running().progress.last_step())
    }
}

/// What the summary covers. Traces and metrics are not affected.
impl Handle {
    /// Stops the run's clock, and leaves out the spans and steps that begin from now on.
    pub fn pause(&self) {
        self.running().timing.statistics().clock.set_paused(true);
    }

    /// Ends a [pause](Self::pause).
    pub fn resume(&self) {
        self.running().timing.statistics().clock.set_paused(false);
    }

    /// Forgets all statistics, the GPU times that are still pending and any loaded state.
    pub fn reset(&self) {
        self.running().timing.statistics().reset();
    }

    /// Writes the summary's totals to `path`, as JSON, replacing the file atomically.
    ///
    /// Spans that await their GPU time are saved as untimed; [`flush`](Self::flush) first to
    /// include it.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. One that was there is then unchanged.
    pub fn save_state(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let timing = &self.running().timing;
        timing.statistics().save(path.as_ref(), timing.is_gpu_quiet())
    }

    /// What [`save_state`](Self::save_state) writes, to gather for a [`Merger`](crate::Merger).
    pub fn state_bytes(&self) -> Vec<u8> {
        let timing = &self.running().timing;
        timing.statistics().state_bytes(timing.is_gpu_quiet())
    }

    /// Carries on from a [saved state](Self::save_state): its totals and run time are added to
    /// this process's, in place of any state loaded before.
    ///
    /// A state that this same process saved is a rollback, and replaces everything.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, or is truncated, damaged, foreign, larger than 64 MiB or from
    /// a newer release. The statistics are then unchanged.
    pub fn load_state(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.running().timing.statistics().load(path.as_ref())
    }
}
