//! What a program does with running telemetry.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::running::Running;
use crate::base::Deadline;
use crate::reclaim::Reclaimed;
use crate::step::{self, Step};
use crate::summary::Summary;

/// Running telemetry, for any thread or task. [`Telemetry`](crate::Telemetry) has the same methods.
///
/// A handle does not keep telemetry running, and is harmless after shutdown.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Running>);

impl Handle {
    /// Enters a span named `step`, until the result is dropped.
    ///
    /// The step starts a trace of its own, linked to any span around it, and every timer inside it
    /// gets `step.number`. When `number` is above 0 and a multiple of
    /// [`reclaim_every`](crate::Builder::reclaim_every), dropping it also [reclaims](Self::reclaim).
    pub fn step(&self, number: u64) -> Step {
        Step::begin(number, self.0.reclaim_every)
    }

    /// Runs `work` as a [step](Self::step), from its first poll on. A cancelled step does not
    /// reclaim.
    pub fn in_step<F: Future>(
        &self,
        number: u64,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        step::in_step(number, self.0.reclaim_every, work)
    }

    /// The statistics so far. It never waits: spans whose GPU time is not known yet are shown as
    /// pending.
    pub fn summary(&self) -> Summary {
        self.0.timing.summary()
    }

    /// Waits, for at most `deadline`, until the spans that have closed have their GPU time and have
    /// been exported, with the logs and the current metrics. Returns whether all that happened.
    ///
    /// It blocks this thread, but does not synchronise with the device. With
    /// [`build_parts`](crate::Builder::build_parts), flush your own providers afterwards.
    pub fn flush(&self, deadline: Duration) -> bool {
        self.0.flush(Deadline::after(deadline))
    }

    /// Returns the CUDA pools' spare memory to their devices, and the C allocator's to the system,
    /// in a span named `garbage_collection`.
    ///
    /// It runs on this thread. While a stream is capturing a graph, or this thread is panicking,
    /// it does nothing and returns `None`.
    pub fn reclaim(&self) -> Option<Reclaimed> {
        step::reclaim_now()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
