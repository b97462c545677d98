//! The spans that this thread is inside.
//!
//! Stream and step are inherited from here and not from the registry's ancestry: what decides
//! where a kernel goes is the code that is running, not where its span was made.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::Instant;

use tracing::span::Id;

use super::fields::Place;
use super::ledger::OpenEntry;
use super::timer::Timer;
use crate::summary::StepRecord;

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
    /// Weak, so that a span which outlives its step does not keep it from being complete.
    pub record: Weak<StepRecord>,
}

/// What a span passes on to those entered inside it.
#[derive(Clone, Default)]
pub struct Scope {
    pub place: Place,
    pub step: Option<InStep>,
}

pub struct Frame {
    pub key: Key,
    pub timer: Arc<Timer>,
    pub scope: Scope,
    /// Only the outermost frame of a span has one, so that recursion counts time once.
    pub entry: Option<OpenEntry>,
    /// Only for a timeline.
    pub entered: Option<Instant>,
    #[cfg(feature = "nvtx")]
    pub _range: crate::sys::nvtx::Range,
}

#[derive(Default)]
pub struct Frames(Vec<Frame>);

thread_local! {
    static FRAMES: RefCell<Frames> = const { RefCell::new(Frames(Vec::new())) };
}

impl Frames {
    /// `None` once this thread's locals have been destroyed.
    pub fn with<T>(access: impl FnOnce(&mut Self) -> T) -> Option<T> {
        FRAMES.try_with(|frames| Some(access(&mut *frames.try_borrow_mut().ok()?))).ok()?
    }

    pub fn innermost(&self, layer: usize) -> Option<&Frame> {
        self.0.iter().rfind(|frame| frame.key.layer == layer)
    }

    pub fn scope(&self, layer: usize) -> Option<&Scope> {
        self.innermost(layer).map(|frame| &frame.scope)
    }

    pub fn push(&mut self, frame: Frame) {
        self.0.push(frame);
    }

    /// Removes the span's innermost frame, which need not be on top.
    pub fn remove(key: &Key) -> Option<Frame> {
        // Returning it from the closure would copy it once for each wrapper on the way.
        let mut removed = None;
        Self::with(|Self(frames)| {
            removed =
                frames.iter().rposition(|frame| frame.key == *key).map(|at| frames.remove(at));
        });
        removed
    }

    /// The span's frames, outermost first.
    pub fn of<'a>(&'a mut self, key: &'a Key) -> impl Iterator<Item = &'a mut Frame> {
        self.0.iter_mut().filter(move |frame| frame.key == *key)
    }
}
