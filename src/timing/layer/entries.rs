//! The events that an enter and its exit record on a stream.

use std::sync::Arc;

use super::TimingLayer;
use crate::base::Untimed;
use crate::sys::StartedPair;
use crate::timing::fields::Place;
use crate::timing::frames::{Frames, InStep, Key};
use crate::timing::ledger::OpenEntry;
use crate::timing::timer::Timer;

impl TimingLayer {
    pub(super) fn begin_entry(&self, timer: &Timer, place: &Place) -> Option<OpenEntry> {
        let stream = match place {
            Place::Host => return None,
            Place::Device(stream) => Some(stream),
            Place::Unknown => None,
        };
        if !timer.begin_entry(stream) {
            return None;
        }
        let recorder = &self.books.recorder;
        let start = || {
            let stream = stream.ok_or_else(|| {
                let detail = "gpu.stream must be the id() of a Stream that is still alive";
                recorder.explain(Untimed::UnknownStream, detail)
            })?;
            if self.ledger.is_closed() {
                return Err(Untimed::Timeout);
            }
            let permit = self.ledger.admit().ok_or_else(|| {
                let limit = self.ledger.limit;
                let detail = format_args!(
                    "{limit} are already waiting for the device; if it is only far behind, raise \
                     Builder::max_pending"
                );
                recorder.explain(Untimed::Overflow, detail)
            })?;
            let pair = StartedPair::start(stream.clone()).map_err(|f| recorder.explain_fault(f))?;
            Ok(OpenEntry { pair, permit })
        };
        start().map_err(|reason| timer.settle_entry(Err(reason))).ok()
    }

    pub(super) fn end_entry(&self, timer: &Arc<Timer>, OpenEntry { pair, permit }: OpenEntry) {
        if self.ledger.is_closed() {
            return timer.settle_entry(Err(Untimed::Timeout));
        }
        match pair.end() {
            Ok(pair) => self.ledger.submit(timer, pair, permit),
            Err(fault) => timer.settle_entry(Err(self.books.recorder.explain_fault(fault))),
        }
    }

    /// Keeps GPU work that no step will hear about from passing for idle time.
    pub(super) fn note_stray_work(&self, own: Option<&InStep>, outer: Option<&InStep>) {
        match (own, outer) {
            (Some(own), Some(outer)) if !own.record.ptr_eq(&outer.record) => {
                outer.record.upgrade().inspect(|step| step.spoil());
            }
            (None, _) => self.books.recorder.statistics.steps.excuse_gap(),
            _ => {}
        }
    }

    /// Applies a `gpu.stream` recorded from inside the span: its time there starts now.
    pub(super) fn move_frames(&self, frames: &mut Frames, key: &Key, timer: &Timer, place: &Place) {
        for (depth, frame) in frames.of(key).enumerate() {
            if depth == 0 && !frame.scope.place.is_stream(place) {
                if frame.entry.take().is_some() {
                    timer.cancel_entry();
                }
                frame.entry = self.begin_entry(timer, place);
            }
            frame.scope.place = place.clone();
        }
    }
}
