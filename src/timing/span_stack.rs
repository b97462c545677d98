//! The spans that this thread is inside.
//!
//! Stream and step are inherited from here and not from the registry's ancestry: what decides
//! where a kernel goes is the code that is running, not where its span was made.

use std::cell::RefCell;
use std::sync::Weak;
use std::time::Instant;

use tracing::span::Id;

use super::entry::OpenEntry;
use super::fields::Place;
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
    /// This is weak, so that a span which outlives its step does not keep it from being complete.
    pub record: Weak<StepRecord>,
}

/// One enter of a span. Those that are entered inside it inherit its place and its step.
pub struct Frame {
    pub key: Key,
    pub place: Place,
    pub step: Option<InStep>,
    /// Only the outermost frame of a span has one, so that recursion counts time once.
    pub entry: Option<OpenEntry>,
    /// Only a timeline needs to know when the frame began.
    pub entered: Option<Instant>,
    #[cfg(feature = "nvtx")]
    pub _range: crate::sys::nvtx::Range,
}

pub struct SpanStack(pub Vec<Frame>);

thread_local! {
    static STACK: RefCell<SpanStack> = const { RefCell::new(SpanStack(Vec::new())) };
}

impl SpanStack {
    /// Returns `None` once this thread's locals have been destroyed.
    pub fn with<T>(access: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        STACK.try_with(|stack| access(&mut *stack.try_borrow_mut().ok()?)).ok()?
    }

    pub fn innermost(&self, layer: usize) -> Option<&Frame> {
        self.0.iter().rfind(|frame| frame.key.layer == layer)
    }

    /// The span's frames, outermost first.
    pub fn frames_of<'a>(&'a mut self, key: &'a Key) -> impl Iterator<Item = &'a mut Frame> {
        self.0.iter_mut().filter(move |frame| frame.key == *key)
    }
}
