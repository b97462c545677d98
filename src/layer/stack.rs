//! The timed spans that this thread is inside.
//!
//! A stream is inherited from here and not from the registry's ancestry: what decides where a
//! kernel goes is the code that is running, not where its span was made.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use tracing::span::Id;

use super::core::LayerCore;
use super::fields::RunsOn;
use super::marks::OpenEntry;
use super::state::InStep;
use super::timed_span::TimedSpan;
use crate::base::{Untimed, thread_number};
use crate::records::Position;
use crate::stats::StepWork;

/// One enter of a timed span, until its exit.
pub struct Frame {
    pub timed: Arc<TimedSpan>,
    pub position: Position,
    pub runs_on: RunsOn,
    pub step: Option<Arc<InStep>>,
    pub is_a_step: bool,
    pub entered: Instant,
    pub marks: Marks,
    #[cfg(feature = "nvtx")]
    _range: crate::sys::nvtx::Range,
}

pub enum Marks {
    /// It is on no stream.
    NotNeeded,
    /// An outer frame of the same span has them, so that recursion counts its time once.
    InOuterFrame,
    Open(OpenEntry),
    /// The start could not be recorded for this reason, or was not tried.
    Missing(Option<Untimed>),
}

impl Frame {
    /// Enters `timed` inside the `outer` frame. The new one has no marks yet. With
    /// `is_recursion`, this thread is inside the span already.
    pub fn new(timed: &Arc<TimedSpan>, outer: Option<&Frame>, is_recursion: bool) -> Self {
        let mut state = timed.state();
        if state.step.is_none() {
            state.step = outer.and_then(|outer| outer.step.clone());
        }
        let inherited = outer.map(|outer| &outer.runs_on).filter(|runs_on| runs_on.is_inherited());
        let runs_on = state.runs_on.as_ref().or(inherited).cloned().unwrap_or_default();
        let (around, is_a_step) =
            (outer.map(|outer| outer.position.one_deeper()).unwrap_or_default(), state.is_a_step());
        let position = Position {
            name: state.row.id,
            thread: thread_number(),
            is_in_loop: around.is_in_loop || is_a_step,
            // A span that is kept and entered again still has the number of its first step.
            step: if around.is_in_loop {
                around.step
            } else {
                state.step.as_ref().map(|step| step.number)
            },
            has_own_stream: state.runs_on.is_some(),
            sampled_one_in: state.sampled_one_in,
            ..around
        };
        if position.is_in_loop
            && let Some(exited) = state.last_exit
        {
            state.extras().suspended.get_or_insert((exited, position.depth));
        }
        // A parent's window on another clock covers the spans inside it that name no stream.
        let is_in_window = outer.is_some() && inherited.is_none() && state.runs_on.is_none();
        if !is_recursion && (is_in_window || !matches!(runs_on, RunsOn::Host)) {
            let parent = outer.filter(|outer| std::ptr::eq(timed.parent.as_ptr(), &*outer.timed));
            let covers = |parent: &Frame| is_in_window || parent.runs_on.is_same_stream(&runs_on);
            state.cost.note_entry(parent.is_some_and(covers));
        }
        Self {
            timed: timed.clone(),
            position,
            runs_on,
            step: state.step.clone(),
            is_a_step,
            entered: Instant::now(),
            marks: Marks::NotNeeded,
            #[cfg(feature = "nvtx")]
            _range: {
                let style = state.extras.as_ref().map(|extras| extras.style.clone());
                crate::sys::nvtx::Range::start(&state.row.name, &style.unwrap_or_default())
            },
        }
    }

    pub fn is_of(&self, timed: &TimedSpan) -> bool {
        self.timed.id == timed.id
    }
}

/// The frames of all our layers, the outermost first.
pub struct SpanStack(pub Vec<Frame>);

thread_local! {
    static STACK: RefCell<SpanStack> = const { RefCell::new(SpanStack(Vec::new())) };
}

impl SpanStack {
    /// Returns `None` once this thread's locals have been destroyed, and inside another such call.
    pub fn with<T>(access: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        STACK.try_with(|stack| access(&mut *stack.try_borrow_mut().ok()?)).ok()?
    }

    fn of_layer(&self, layer: &LayerCore) -> impl DoubleEndedIterator<Item = &Frame> + use<'_> {
        let id = layer.id;
        self.0.iter().filter(move |frame| frame.timed.core.id == id)
    }

    pub fn innermost(&self, layer: &LayerCore) -> Option<&Frame> {
        self.of_layer(layer).next_back()
    }

    pub fn entered(&self, layer: &LayerCore, span: &Id) -> Option<Arc<TimedSpan>> {
        self.of_layer(layer)
            .rfind(|frame| frame.timed.span == *span)
            .map(|frame| frame.timed.clone())
    }

    /// The step that this thread is working for, if it is not complete yet.
    pub fn step_work(&self, layer: &LayerCore) -> Option<Arc<StepWork>> {
        let work = |frame: &Frame| frame.step.as_ref()?.work.upgrade();
        let of_step = self.of_layer(layer).rfind(|frame| frame.is_a_step).and_then(work);
        of_step.or_else(|| self.of_layer(layer).find_map(work))
    }
}
