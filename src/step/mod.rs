//! Steps of a loop: one trace each, their throughput, and a reclaim after every so many.

mod cadence;
mod progress;
mod scope;
mod shared;

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use tracing::Instrument;
use tracing::span::EnteredSpan;

pub use progress::Progress;
use scope::{Inside, StepSpan};
pub use shared::SharedSteps;

/// One step of a loop, from [`Handle::step`](crate::Handle::step) until it is dropped.
///
/// It stays on its thread, so it cannot be held across an `.await` in a spawned task; use
/// [`Handle::in_step`](crate::Handle::in_step) there.
#[must_use = "the step ends when this is dropped; bind it, as in `let _step = …`"]
pub struct Step {
    entered: Option<(EnteredSpan, Inside)>,
    step: Arc<StepSpan>,
}

impl Step {
    pub(crate) fn begin(number: u64, progress: Arc<Progress>) -> Self {
        let step = StepSpan::new(number, progress, false);
        Self { entered: Some((step.span.clone().entered(), Inside::enter(&step))), step }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        // The span ends at this exit, which keeps the reclaim out of the step's time.
        self.entered = None;
        self.step.end();
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("number", &self.step.number).finish_non_exhaustive()
    }
}

pub async fn in_step<F: Future>(number: u64, progress: Arc<Progress>, work: F) -> F::Output {
    let step = StepSpan::new(number, progress, true);
    let output = {
        let mut work = pin!(work.instrument(step.span.clone()));
        poll_fn(|context| {
            let _inside = Inside::enter(&step);
            work.as_mut().poll(context)
        })
        .await
    };
    step.end();
    output
}
