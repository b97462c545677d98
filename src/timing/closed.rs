//! What a thread keeps of the spans that it has just closed.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use tracing::Subscriber;
use tracing::span::Id;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

use super::timer::Timer;

/// As deep as spans usually nest.
const MAX_SPARE: usize = 16;

thread_local! {
    static CLOSING: Cell<Option<Arc<Timer>>> = const { Cell::new(None) };
    static SPARE: RefCell<Vec<Arc<Timer>>> = const { RefCell::new(Vec::new()) };
}

/// Leaves the timer for the span processor, which the next layer is about to call on this thread.
/// That spares a lookup by span id, but is sound only if [`EndHandOver`] comes right after.
pub fn hand_over(timer: Arc<Timer>) {
    _ = CLOSING.try_with(|closing| closing.set(Some(timer)));
}

pub fn take_handed_over() -> Option<Arc<Timer>> {
    CLOSING.try_with(Cell::take).ok()?
}

/// Takes back the timer of a span that was not sampled, and so never reached the processor.
pub struct EndHandOver;

impl<S: Subscriber> Layer<S> for EndHandOver {
    fn on_close(&self, _: Id, _: Context<'_, S>) {
        take_handed_over();
    }
}

/// The timer must hold nothing that anyone is waiting for.
pub fn keep_spare(timer: &Arc<Timer>) {
    _ = SPARE.try_with(|spare| {
        if let Some(mut spare) = spare.try_borrow_mut().ok().filter(|spare| spare.len() < MAX_SPARE)
        {
            spare.push(timer.clone());
        }
    });
}

/// As `Arc::new`, but in a spare's memory. The registry's own box is then a span's only allocation.
pub fn reuse(timer: Timer) -> Arc<Timer> {
    let spare = SPARE.try_with(|spare| spare.try_borrow_mut().ok()?.pop()).ok().flatten();
    let Some(mut spare) = spare else { return Arc::new(timer) };
    let Some(old) = Arc::get_mut(&mut spare) else { return Arc::new(timer) };
    *old = timer;
    spare
}
