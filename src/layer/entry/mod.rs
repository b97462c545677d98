//! What happens when a timed span is entered and left, or has a field recorded in between.
//!
//! Each pushes a frame on the thread's `stack` and, if it is on a stream, records two `marks`: a CUDA
//! event at either end. An `adopted` span gets here through its stand-in, if its call is timed.

pub mod adopted;
mod marks;
mod stack;

use std::sync::Arc;
use std::time::Instant;

pub use stack::SpanStack;

use super::adoption::thread_cost;
use super::cards::Site;
use super::core::Shared;
use super::exported_ids;
use super::fields::{Fields, RunsOn};
use super::timed_span::TimedSpan;
use crate::base::Untimed;
use crate::device::only_stream_on;
use crate::records::{EntryDetails, FinishedEntry, Outcome};
use crate::stats::StepWork;
use marks::OpenEntry;
use stack::{Frame, Marks};

// Every entry that waits for the device or the disk holds a copy of its span's fields.
const MAX_DETAIL_FIELDS: usize = 32;
const MAX_DETAIL_TEXT_BYTES: usize = 1024;

pub fn enter(timed: &Arc<TimedSpan>) {
    let first_on = SpanStack::with(|stack| {
        let is_recursion = stack.0.iter().any(|outer| outer.is_of(timed));
        let mut frame = Frame::new(timed, stack.innermost(&timed.core), is_recursion);
        frame.marks = if is_recursion { Marks::InOuterFrame } else { mark_start(&frame) };
        let mut state = timed.state();
        let is_first = !std::mem::replace(&mut state.was_entered, true);
        let first_on = (is_first && state.tracks_memory()).then(|| frame.runs_on.clone());
        stack.0.push(frame);
        first_on
    });
    // This runs the application's callbacks, so the stack must not be borrowed.
    if let Some(runs_on) = first_on {
        let bytes = allocated_bytes(timed, &runs_on);
        timed.state().extras().memory.get_or_insert_default().before = bytes;
    }
}

fn mark_start(Frame { timed, runs_on, position, .. }: &Frame) -> Marks {
    if matches!(runs_on, RunsOn::Host) {
        return Marks::NotNeeded;
    }
    if !timed.state().entries.begin(runs_on) {
        return Marks::Missing(None);
    }
    // This comes before the mark, which keeps it out of the GPU time.
    exported_ids::keep_handle_for_trace_ids(timed);
    OpenEntry::begin(timed, runs_on, *position).map_or_else(
        |reason| {
            timed.state().entries.fail(reason);
            Marks::Missing(Some(reason))
        },
        Marks::Open,
    )
}

pub fn exit(timed: &Arc<TimedSpan>) {
    let ended = SpanStack::with(|stack| {
        let at = stack.0.iter().rposition(|frame| frame.is_of(timed))?;
        let is_on_host = matches!(stack.0[at].runs_on, RunsOn::Host);
        let step = if is_on_host { None } else { stack.step_work(&timed.core) };
        let frame = stack.0.remove(at);
        let runs_on = timed.state().tracks_memory().then(|| frame.runs_on.clone());
        let (entered, cost_before, inside) =
            (frame.entered, frame.cost_before, frame.seconds_inside);
        let exited = end_frame(frame, step);

        let (seconds, around) = ((exited - entered).as_secs_f64(), &mut stack.0[..at]);
        if let Some(outer) = around.iter_mut().rfind(|outer| outer.timed.core.id == timed.core.id) {
            outer.seconds_inside += seconds;
        }
        let mut state = timed.state();
        if around.iter().any(|outer| outer.is_of(timed)) {
            // The outer frame of the same span takes all of this one for another timer's.
            state.seconds_inside += inside - seconds;
        } else {
            state.seconds_inside += inside;
            state.timing_cost += thread_cost() - cost_before;
        }
        Some((exited, runs_on))
    });
    // There is no frame if the span was entered on another thread, or this one is ending.
    let (exited, tracked_on) = ended.unwrap_or_else(|| (Instant::now(), None));
    timed.state().last_exit = Some(exited);
    if let Some(runs_on) = tracked_on {
        let bytes = allocated_bytes(timed, &runs_on);
        let device = runs_on.stream().and_then(|stream| Some(stream.label.device()?.id().clone()));
        let mut state = timed.state();
        let memory = state.extras().memory.get_or_insert_default();
        (memory.after, memory.device) = (bytes, device);
    }
    exported_ids::find_at_exit(timed);
}

/// Records the end mark, and publishes the entry. Returns when the host left it.
fn end_frame(frame: Frame, step: Option<Arc<StepWork>>) -> Instant {
    let Frame { timed, position, runs_on, entered, marks, site, leftover_card, .. } = frame;
    let shared = &timed.core.shared;
    let (outcome, recorded) = match marks {
        Marks::NotNeeded if frame.is_a_step => (Outcome::Covered, None),
        Marks::NotNeeded => (Outcome::OnHost, None),
        Marks::InOuterFrame => (Outcome::Covered, None),
        Marks::Missing(reason) => (Outcome::Unrecorded(reason), None),
        Marks::Open(_)
            if !position.has_own_stream && has_left(shared, site, &runs_on, leftover_card) =>
        {
            (Outcome::Unrecorded(Some(Untimed::OtherDevice)), None)
        }
        Marks::Open(entry) => match entry.end() {
            Ok(end) => (Outcome::Pending, Some((entry, end))),
            Err(reason) => (Outcome::Unrecorded(Some(reason)), None),
        },
    };
    let exited = if shared.synchronizes {
        shared.synchronize(runs_on.stream());
        Instant::now()
    } else {
        recorded.as_ref().map_or_else(Instant::now, |(_, end)| end.recorded())
    };
    let details = shared.has_details.then(|| details_of(&timed));
    let labels = timed.state().labels.clone();
    let record = FinishedEntry { position, host: entered..exited, step, labels, details, outcome };
    shared.aggregator.outputs.publish_entry(&record);

    let sent: Option<Result<(), Untimed>> = match (recorded, &record.outcome) {
        (Some((entry, end)), _) => Some(entry.send(end, record)),
        (None, Outcome::Unrecorded(reason)) => reason.map(Err),
        (None, _) => None,
    };
    match sent {
        Some(Ok(())) => timed.state().entries.ended += 1,
        Some(Err(reason)) => timed.state().entries.fail(reason),
        None => {}
    }
    exited
}

/// Whether the thread has been working on another card than that of the stream that it inherited.
fn has_left(
    shared: &Shared,
    site: Option<Site>,
    runs_on: &RunsOn,
    leftover: Option<usize>,
) -> bool {
    let Some(card) = runs_on.stream().and_then(|stream| shared.cards.check(site, stream, leftover))
    else {
        return false;
    };
    if only_stream_on(card).is_none() {
        let detail = format_args!(
            "they inherit a stream, but their thread works on device {card}, which has no Stream or \
             several. Give them a gpu.stream of their own"
        );
        shared.aggregator.outputs.explain(Untimed::OtherDevice, detail);
    }
    true
}

fn details_of(timed: &TimedSpan) -> Arc<EntryDetails> {
    let state = timed.state();
    Arc::new(EntryDetails {
        name: state.row.name.clone(),
        step: state.step.as_ref().map(|step| step.number),
        thread: std::thread::current(),
        fields: state.fields.abridged(MAX_DETAIL_FIELDS, MAX_DETAIL_TEXT_BYTES),
    })
}

fn allocated_bytes(timed: &TimedSpan, runs_on: &RunsOn) -> Option<i64> {
    let device = runs_on.stream().and_then(|stream| stream.label.device());
    timed.core.shared.allocators.allocated(device.map(|device| device.number()))?.try_into().ok()
}

/// Takes the fields of a `record`, which also change the entries that this thread is inside.
pub fn record(timed: &Arc<TimedSpan>, fields: Fields) {
    let (runs_on, changes_step) = (fields.runs_on.clone(), fields.step.or(fields.epoch).is_some());
    let mut state = timed.state();
    // This may be the last holder of a stream, which is not to be released under the lock.
    let _former = state.runs_on.clone();
    state.update(&timed.core.shared, fields);
    let (name, step) = (state.row.id, state.step.clone());
    drop(state);
    SpanStack::with(|stack| {
        for frame in stack.0.iter_mut().filter(|frame| frame.is_of(timed)) {
            frame.position.name = name;
            if changes_step {
                frame.step = step.clone();
                if frame.is_a_step || !frame.position.is_in_loop {
                    frame.position.step = step.as_ref().map(|step| step.number);
                }
            }
            if let Some(runs_on) = &runs_on {
                move_frame(frame, runs_on);
            }
        }
        Some(())
    });
}

/// With a `gpu.stream` that is recorded from inside, the time on it starts now.
fn move_frame(frame: &mut Frame, runs_on: &RunsOn) {
    let has_moved = !frame.runs_on.is_same_stream(runs_on);
    (frame.runs_on, frame.inherited, frame.leftover_card) = (runs_on.clone(), None, None);
    frame.position.has_own_stream = true;
    frame.timed.state().entries.is_uncovered |= has_moved;
    if has_moved && !matches!(frame.marks, Marks::InOuterFrame) {
        if let Marks::Open(_) = std::mem::replace(&mut frame.marks, Marks::NotNeeded) {
            frame.timed.state().entries.cancel();
        }
        frame.marks = mark_start(frame);
    }
}
