//! The spans that this thread is inside.
//!
//! Stream and step are inherited from here and not from the registry's ancestry: what decides
//! where a kernel goes is the code that is running, not where its span was made.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::Instant;

use tracing::span::Id;

use super::dial::Turn;
use super::entry::OpenEntry;
use super::fields::Place;
use super::labels::LabelScope;
use super::position::{ENCLOSING_KEPT, Position};
use crate::analysis::{Lane, NameId};
use crate::base::{Untimed, thread_number};
use crate::stats::{StepRecord, StepWork};

/// A span, and the layer that saw it: two subscribers on one thread reuse each other's ids.
#[derive(Clone, PartialEq)]
pub struct Key {
    pub layer: usize,
    pub span: Id,
}

/// The step that a span is part of.
#[derive(Clone, Default)]
pub struct InStep {
    pub number: i64,
    pub epoch: Option<i64>,
    /// These are weak, so that a span which outlives its step does not keep it from being complete.
    pub record: Weak<StepRecord>,
    pub work: Weak<StepWork>,
}

/// One enter of a span. Those that are entered inside it inherit its place and its step.
pub struct Frame {
    pub key: Key,
    pub name: NameId,
    pub place: Place,
    pub has_own_stream: bool,
    pub step: Option<Arc<InStep>>,
    /// It is a step's own span, or it is inside one on this thread.
    pub is_the_step: bool,
    pub is_in_loop: bool,
    pub labels: Option<Arc<LabelScope>>,
    pub turn: Option<Turn>,
    /// Only the outermost frame of a span has one, so that recursion counts time once.
    pub entry: Option<OpenEntry>,
    /// Only a timeline needs to know when the frame began.
    pub entered: Option<Instant>,
    /// Likewise for the verdict, unless an entry tells it.
    pub timed_on_host: Option<Instant>,
    /// Why its own entry could not be recorded.
    pub failure: Option<Untimed>,
    #[cfg(feature = "nvtx")]
    pub _range: crate::sys::nvtx::Range,
}

impl Frame {
    pub fn lane(&self) -> Lane {
        if self.is_in_loop { Lane::Loop } else { Lane::Thread(thread_number()) }
    }
}

pub struct SpanStack(pub Vec<Frame>);

thread_local! {
    static STACK: RefCell<SpanStack> = const { RefCell::new(SpanStack(Vec::new())) };
}

impl SpanStack {
    /// Returns `None` once this thread's locals have been destroyed.
    #[inline(always)]
    pub fn with<T>(access: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        STACK.try_with(|stack| access(&mut *stack.try_borrow_mut().ok()?)).ok()?
    }

    #[inline]
    pub fn innermost(&self, layer: usize) -> Option<&Frame> {
        self.0.iter().rfind(|frame| frame.key.layer == layer)
    }

    /// That of the frame at index `at`.
    #[inline]
    pub fn position(&self, at: usize) -> Position {
        let (frame, mut enclosing) = (&self.0[at], [NameId::default(); ENCLOSING_KEPT]);
        let (mut depth, mut step) = (0u16, frame.step.as_ref());
        for outer in self.0[..at].iter().rev().filter(|outer| outer.key.layer == frame.key.layer) {
            if let Some(name) = enclosing.get_mut(usize::from(depth)) {
                *name = outer.name;
            }
            depth = depth.saturating_add(1);
            // A span that is kept and entered again still has the number of its first step.
            step = outer.step.as_ref().filter(|_| outer.is_the_step).or(step);
        }
        let Frame { name, has_own_stream, is_in_loop, .. } = *frame;
        let step = step.map(|step| step.number);
        Position {
            name,
            thread: thread_number(),
            is_in_loop,
            depth,
            enclosing,
            step,
            has_own_stream,
        }
    }

    /// The step that this thread is working for, if it is not complete yet.
    #[inline]
    pub fn step_work(&self, layer: usize) -> Option<Arc<StepWork>> {
        let frames = || self.0.iter().filter(|frame| frame.key.layer == layer);
        let work = |frame: &Frame| frame.step.as_ref()?.work.upgrade();
        frames().rfind(|frame| frame.is_the_step).and_then(work).or_else(|| frames().find_map(work))
    }

    #[inline]
    pub fn remove(&mut self, at: usize) {
        // The innermost one is dropped where it is, which saves copying it.
        if at + 1 == self.0.len() { self.0.truncate(at) } else { drop(self.0.remove(at)) }
    }

    /// The span's frames, outermost first.
    pub fn frames_of<'a>(&'a mut self, key: &'a Key) -> impl Iterator<Item = &'a mut Frame> {
        self.0.iter_mut().filter(move |frame| frame.key == *key)
    }
}
