//! A step's span, and which step this thread is inside.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::progress::{Progress, StepPlan, add_saturating};
use crate::base::lock;
use crate::base::names::{STEP, STEP_ITEMS, TARGET};
use crate::compat::unless_thread_is_ending;
use crate::reclaim::{self, Reason, Reclaimed};
use crate::stats::StepWork;

pub struct StepSpan {
    pub span: Span,
    pub number: u64,
    plan: StepPlan,
    /// This is `None` during a pause, and once the step has ended.
    work: Mutex<Option<Arc<StepWork>>>,
    items: AtomicU64,
    progress: Arc<Progress>,
    tagged: AtomicBool,
}

impl StepSpan {
    pub fn new(number: u64, progress: Arc<Progress>, is_async: bool) -> Arc<Self> {
        let (plan, work) =
            (progress.begin(number), StepWork::begin(&progress.statistics, is_async));
        // A trace of its own, because a whole run in one trace is more than any viewer can open.
        let make_span = || {
            tracing::info_span!(
                target: TARGET,
                parent: None,
                STEP,
                step.number = signed(number),
                step.epoch = plan.epoch.and_then(signed),
                step.items = Empty,
            )
        };
        let span = StepWork::offer(work.as_ref(), make_span);
        if let Some(shared) = &progress.shared {
            // It fails only for a span that is not exported.
            _ = span.set_parent(shared.parent(number, plan.epoch));
        }
        let enclosing = || Context::map_current(|context| context.span().span_context().clone());
        if let Some(enclosing) = unless_thread_is_ending(enclosing).filter(|span| span.is_valid()) {
            span.add_link(enclosing);
        }
        let (items, tagged) = Default::default();
        Arc::new(Self { span, number, plan, work: Mutex::new(work), items, progress, tagged })
    }

    /// Call it after the span's last exit.
    pub fn end(&self) {
        if self.progress.origin.is_inherited() {
            return;
        }
        let own_items = self.items.load(Ordering::Relaxed);
        let work = lock(&self.work).take();
        let items = self.progress.end(self.number, self.plan, work, own_items);
        self.span.record(STEP_ITEMS, signed(items).filter(|&items| items > 0));
        if self.plan.follows_reclaim {
            self.progress.reclaimer.look_for_regrowth();
        }
        if self.plan.reclaims {
            self.reclaim(Reason::Step);
        }
    }

    fn reclaim(&self, reason: Reason) -> Option<Reclaimed> {
        let reclaimed = self.progress.reclaimer.reclaim(reason, Some(&self.span))?;
        if !self.tagged.swap(true, Ordering::Relaxed) {
            reclaim::tag(&self.span);
        }
        Some(reclaimed)
    }
}

fn signed(number: u64) -> Option<i64> {
    number.try_into().ok()
}

thread_local! {
    static STEPS: RefCell<Vec<Arc<StepSpan>>> = const { RefCell::new(Vec::new()) };
}

/// Makes a step this thread's current one, until dropped.
pub struct Inside(Arc<StepSpan>);

impl Inside {
    pub fn enter(step: &Arc<StepSpan>) -> Self {
        _ = STEPS.try_with(|steps| steps.borrow_mut().push(step.clone()));
        Self(step.clone())
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        _ = STEPS.try_with(|steps| steps.borrow_mut().retain(|s| !Arc::ptr_eq(s, &self.0)));
    }
}

impl Progress {
    fn current_step(&self) -> Option<Arc<StepSpan>> {
        let is_ours = |step: &&Arc<StepSpan>| std::ptr::eq(&*step.progress, self);
        STEPS.try_with(|steps| steps.borrow().iter().rfind(is_ours).cloned()).ok()?
    }

    /// Reclaims on request, as part of the current step if there is one.
    pub fn reclaim_now(&self) -> Option<Reclaimed> {
        match self.current_step() {
            Some(step) => step.reclaim(Reason::Manual),
            None => self.reclaimer.reclaim(Reason::Manual, None),
        }
    }

    pub fn add_items(&self, count: u64) {
        match self.current_step() {
            Some(step) => add_saturating(&step.items, count),
            None => self.add_loose_items(count),
        }
    }
}
