//! Timers that a thread keeps at hand.
//!
//! Most spans are made, entered, left and closed in a row. Finding each time's timer through the
//! registry takes six atomic operations, which are most of what a timer costs.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use tracing::Subscriber;
use tracing::span::Id;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

use super::frames::Key;
use super::timer::Timer;

/// As deep as spans usually nest.
const MAX_SPARE: usize = 16;

#[derive(Default)]
struct AtHand {
    latest: Cell<Option<(Key, Arc<Timer>)>>,
    spare: RefCell<Vec<Arc<Timer>>>,
}

thread_local! {
    static AT_HAND: AtHand = AtHand::default();
    /// With no destructor, so that it still works for a span that closes as its thread ends.
    static CLOSING: Cell<Option<ManuallyDrop<Arc<Timer>>>> = const { Cell::new(None) };
}

/// For a span that has just been made or left.
pub fn remember(key: Key, timer: Arc<Timer>) {
    _ = AT_HAND.try_with(|own| own.latest.set(Some((key, timer))));
}

pub fn recall(wanted: &Key) -> Option<Arc<Timer>> {
    let (key, timer) = AT_HAND.try_with(|own| own.latest.take()).ok()??;
    // It may have closed on another thread, and its id now be another span's.
    (key == *wanted && !timer.is_closed()).then_some(timer)
}

/// Leaves the timer for the span processor, which the next layer is about to call on this thread.
/// That spares a lookup by span id, but is right only if [`EndHandOver`] comes straight after.
pub fn hand_over(timer: Arc<Timer>) {
    drop(CLOSING.replace(Some(ManuallyDrop::new(timer))).map(ManuallyDrop::into_inner));
}

pub fn take_handed_over() -> Option<Arc<Timer>> {
    CLOSING.take().map(ManuallyDrop::into_inner)
}

/// Takes back the timer of a span that was not sampled, and so never reached the processor.
pub struct EndHandOver;

impl<S: Subscriber> Layer<S> for EndHandOver {
    fn on_close(&self, _: Id, _: Context<'_, S>) {
        take_handed_over().into_iter().for_each(keep_spare);
    }
}

/// For the timer of a closed span.
pub fn keep_spare(timer: Arc<Timer>) {
    _ = AT_HAND.try_with(|own| {
        if let Some(mut spare) = own.spare.try_borrow_mut().ok().filter(|all| all.len() < MAX_SPARE)
        {
            spare.push(timer);
        }
    });
}

/// Someone else may still hold it. Reusing one leaves the registry's box as a span's only allocation.
pub fn take_spare() -> Option<Arc<Timer>> {
    AT_HAND.try_with(|own| own.spare.try_borrow_mut().ok()?.pop()).ok()?
}
