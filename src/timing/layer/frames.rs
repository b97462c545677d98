//! What the layer measures as a frame begins and ends.

use std::time::Instant;

use tracing::span::Id;

use super::TimingLayer;
use crate::analysis::Entry;
use crate::base::{UniqueId, Untimed};
use crate::stats::Statistics;
use crate::timing::entry::OpenEntry;
use crate::timing::fields::Place;
use crate::timing::message::Exit;
use crate::timing::position::Position;
use crate::timing::slices::SliceLabel;
use crate::timing::span_stack::{Frame, SpanStack};

/// When an entry ended, or why it is untimed.
type Outcome = Result<Instant, Untimed>;

impl TimingLayer {
    /// Begins an entry of `span` for the frame at index `at`.
    pub(super) fn begin_entry(&self, span: UniqueId, stack: &mut SpanStack, at: usize) {
        let (position, frame) = (stack.position(at), &mut stack.0[at]);
        match OpenEntry::begin(
            span,
            &frame.place,
            frame.turn,
            position,
            &self.inbox,
            &self.recorder,
        ) {
            Ok(entry) => frame.entry = Some(entry),
            Err(reason) => {
                frame.failure = Some(reason);
                self.spans.with_timer(&frame.key.span, |state| state.fail_entry(reason));
            }
        }
    }

    /// Returns `None` if the frame at index `at` has no entry.
    #[inline]
    pub(super) fn end_frame(&self, stack: &mut SpanStack, at: usize) -> Option<Outcome> {
        if self.synchronizes || stack.0[at].entered.is_some() {
            return self.end_frame_with_extras(stack, at);
        }
        stack.0[at].entry.as_ref()?;
        self.end_entry(stack, at, None)
    }

    /// This is for a timeline and for the debugging mode.
    #[inline(never)]
    fn end_frame_with_extras(&self, stack: &mut SpanStack, at: usize) -> Option<Outcome> {
        let (id, entered) = (&stack.0[at].key.span, stack.0[at].entered);
        let label = entered.and_then(|_| self.spans.with_timer(id, |state| state.slice_label()));
        let for_device = label.as_ref().filter(|_| stack.0[at].entry.is_some());
        let mut outcome = self.end_entry(stack, at, for_device.cloned().map(Box::new));
        if self.synchronizes {
            self.synchronize_if_asked(|| Some(stack.0[at].place.clone()));
            outcome = outcome.map(|outcome| outcome.map(|_| Instant::now()));
        }
        if let (Some(slices), Some(label), Some(entered)) = (&self.recorder.slices, label, entered)
        {
            slices.add(label.on_host(entered));
        }
        outcome
    }

    fn end_entry(
        &self,
        stack: &mut SpanStack,
        at: usize,
        mut slice: Option<Box<SliceLabel>>,
    ) -> Option<Outcome> {
        stack.0[at].entry.as_ref()?;
        let mut step = stack.step_work(stack.0[at].key.layer);
        let Frame { entry, place, name, labels, .. } = &mut stack.0[at];
        // A closure that owns nothing has nothing to drop, and so can stay in registers.
        let exit = |span| Exit {
            span,
            name: *name,
            step: step.take(),
            slice: slice.take(),
            labels: labels.take(),
        };
        let open = entry.as_mut().zip(place.stream());
        let outcome = open.map(|(entry, stream)| entry.end(stream, exit, &self.recorder));
        *entry = None;
        outcome
    }

    /// Tells the verdict of a frame that the aggregator will not tell it of.
    pub(super) fn record_on_host(
        &self,
        stack: &SpanStack,
        at: usize,
        exited: Instant,
        failure: Option<Untimed>,
    ) {
        let (Statistics { clock, activity, .. }, frame) =
            (&*self.recorder.statistics, &stack.0[at]);
        let host =
            clock.wall_time_at(frame.timed_on_host.unwrap_or(exited))..clock.wall_time_at(exited);
        // While a graph is being captured, nothing runs on the GPU.
        if !matches!(frame.place, Place::Host) && failure != Some(Untimed::Capturing) {
            if failure == Some(Untimed::Overflow)
                && let Some(step) = stack.step_work(frame.key.layer)
            {
                step.mark_unfinished();
            }
            // The verdict has left out all the time in which spans are skipped.
            if failure != Some(Untimed::Skipped) {
                activity.add_blind(host);
            }
            return;
        }
        if activity.has_steps() {
            let (name, thread, depth) =
                (frame.name, frame.lane(), Position::verdict_depth(at as u16));
            activity.add_entry(Entry { name, thread, depth, host, device: None });
        }
    }

    #[inline]
    pub(super) fn synchronize_if_asked(&self, place: impl FnOnce() -> Option<Place>) {
        if self.synchronizes
            && !self.inbox.is_closed()
            && let Some(Place::Device(stream)) = place()
        {
            stream.synchronize();
        }
    }

    /// Notes the allocated bytes at a span's first entry (0) or its last exit (1).
    pub(super) fn measure_memory(&self, id: &Id, at: usize, place: &Place) {
        let device = place.stream().and_then(|stream| stream.label.device());
        let bytes = self.allocators.allocated(device.map(|device| device.number()));
        self.spans.with_timer(id, |state| {
            state.annotations.facts.memory.get_or_insert_default()[at] = bytes
        });
    }
}
