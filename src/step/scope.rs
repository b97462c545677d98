//! A step's span, and which step this thread is inside.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::base::names::TARGET;
use crate::reclaim::{self, Reason, Reclaimed};

pub struct StepSpan {
    pub span: Span,
    pub number: u64,
    reclaim_is_due: bool,
    tagged: AtomicBool,
}

impl StepSpan {
    pub fn new(number: u64, reclaim_every: u64) -> Arc<Self> {
        // A trace of its own, because a whole run in one trace is more than any viewer can open.
        let signed = i64::try_from(number).ok();
        let span = tracing::info_span!(target: TARGET, parent: None, "step", step.number = signed);
        let enclosing = Context::map_current(|context| context.span().span_context().clone());
        if enclosing.is_valid() {
            span.add_link(enclosing);
        }
        // By number and not by count, so that ranks and resumed runs all pause at the same steps.
        let reclaim_is_due = number > 0 && number.checked_rem(reclaim_every) == Some(0);
        Arc::new(Self { span, number, reclaim_is_due, tagged: AtomicBool::new(false) })
    }

    pub fn reclaim_if_due(&self) {
        if self.reclaim_is_due {
            self.reclaim(Reason::Step);
        }
    }

    fn reclaim(&self, reason: Reason) -> Option<Reclaimed> {
        let reclaimed = reclaim::reclaim(reason, Some(&self.span))?;
        if !self.tagged.swap(true, Ordering::Relaxed) {
            reclaim::tag(&self.span);
        }
        Some(reclaimed)
    }
}

thread_local! {
    static STEPS: RefCell<Vec<Arc<StepSpan>>> = const { RefCell::new(Vec::new()) };
}

/// Makes a step this thread's current one, until dropped.
pub struct Inside(Arc<StepSpan>);

impl Inside {
    pub fn enter(step: &Arc<StepSpan>) -> Self {
        let _ = STEPS.try_with(|steps| steps.borrow_mut().push(step.clone()));
        Self(step.clone())
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        let _ = STEPS.try_with(|steps| steps.borrow_mut().retain(|s| !Arc::ptr_eq(s, &self.0)));
    }
}

/// Reclaims on request, as part of the current step if there is one.
pub fn reclaim_now() -> Option<Reclaimed> {
    match STEPS.try_with(|steps| steps.borrow().last().cloned()) {
        Ok(Some(step)) => step.reclaim(Reason::Manual),
        _ => reclaim::reclaim(Reason::Manual, None),
    }
}
