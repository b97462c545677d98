//! The timed spans that this thread is inside.
//!
//! A stream is inherited from here and not from the registry's ancestry: what decides where a
//! kernel goes is the code that is running, not where its span was made.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::span::Id;

use super::marks::OpenEntry;
use crate::base::{Untimed, thread_number, with_local};
use crate::layer::adoption::entries::stored_behind;
use crate::layer::adoption::thread_cost;
use crate::layer::cards::{Site, card_among_several};
use crate::layer::core::LayerCore;
use crate::layer::fields::RunsOn;
use crate::layer::state::InStep;
use crate::layer::timed_span::TimedSpan;
use crate::records::Position;
use crate::stats::StepWork;

/// One enter of a timed span, until its exit.
pub struct Frame {
    pub timed: Arc<TimedSpan>,
    pub position: Position,
    pub runs_on: RunsOn,
    /// Where it would run if it had not followed its thread to another card. Spans inside it start from this.
    pub inherited: Option<RunsOn>,
    /// Only a program with several cards has sites.
    pub site: Option<Site>,
    /// How many entries have been made directly inside it, which gives each its position.
    children: Cell<u32>,
    /// Another card whose context has been current since before the span that named the stream was
    /// entered. The thread's earlier work left it so.
    pub leftover_card: Option<usize>,
    pub step: Option<Arc<InStep>>,
    pub is_a_step: bool,
    pub entered: Instant,
    /// What timing adopted spans had cost its thread by then.
    pub cost_before: Duration,
    /// The seconds so far of the entries directly inside it.
    pub seconds_inside: f64,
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
        let inherited = outer.map(|outer| outer.inherited.as_ref().unwrap_or(&outer.runs_on));
        let inherited = inherited.filter(|runs_on| runs_on.is_inherited());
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
            sampled_one_in: (state.adopted.as_ref())
                .map(|entry| entry.call.stands_for.round() as u32)
                .filter(|&one_in| one_in > 1),
            ..around
        };
        if position.is_in_loop
            && let Some(exited) = state.last_exit
        {
            state.extras().suspended.get_or_insert((exited, position.depth));
        }
        let parent = outer.filter(|outer| std::ptr::eq(timed.parent.as_ptr(), &*outer.timed));
        let is_covered = parent.is_some_and(|parent| parent.runs_on.is_same_stream(&runs_on));
        state.entries.is_uncovered |= !is_recursion && !is_covered;
        let mut frame = Self {
            timed: timed.clone(),
            position,
            runs_on,
            inherited: None,
            site: None,
            children: Cell::new(0),
            leftover_card: None,
            step: state.step.clone(),
            is_a_step,
            entered: Instant::now(),
            cost_before: thread_cost(),
            seconds_inside: 0.0,
            marks: Marks::NotNeeded,
            #[cfg(feature = "nvtx")]
            _range: {
                let style = state.extras.as_ref().map(|extras| extras.style.clone());
                crate::sys::nvtx::Range::start(&state.row.name, &style.unwrap_or_default())
            },
        };
        drop(state);
        frame.follow_to_card(outer);
        frame
    }

    /// Moves it to the card on which its site worked last, if it only inherits its stream.
    fn follow_to_card(&mut self, outer: Option<&Frame>) {
        let Some(stream) = self.runs_on.stream() else { return };
        let Some(card) = card_among_several(stream) else { return };
        let around = outer.and_then(|outer| outer.leftover_card);
        self.leftover_card = match self.position.has_own_stream {
            true => stream.other_current_device(),
            false => around.filter(|_| stream.other_current_device() == around),
        };
        let outer = outer.filter(|_| !self.position.has_own_stream).and_then(|outer| {
            Some((outer.site?, outer.children.replace(outer.children.get().saturating_add(1))))
        });
        let site = Site::new(card, self.position.name, outer, stored_behind(&self.timed.span));
        self.site = Some(site);
        if !self.position.has_own_stream
            && let Some(other) = self.timed.core.shared.cards.follow(site, stream)
        {
            self.inherited = Some(std::mem::replace(&mut self.runs_on, RunsOn::Stream(other)));
            self.timed.state().entries.is_uncovered = true;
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
        with_local(&STACK, access)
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
