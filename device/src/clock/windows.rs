//! The windows that a [`DeviceClock`] has begun or ended, and every call on that clock.
//!
//! They stay here under a number, and only that number travels. So the aggregator never owns a value
//! of the application's, whose destructor might block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use foldhash::HashMap;

use super::device_clock::{ClockError, ClockReading, DeviceClock};
use crate::command::WindowId;
use crate::process::lock;

/// A clock, without its types. No method panics.
pub trait AnyWindows: Send + Sync {
    fn begin(&self) -> Result<WindowId, ClockError>;
    fn end(&self, window: WindowId) -> Result<(), ClockError>;
    fn read(&self, window: WindowId) -> Result<ClockReading, ClockError>;
    fn discard(&self, window: WindowId);
    fn count(&self) -> usize;
}

enum Window<C: DeviceClock> {
    Begun(C::Begun),
    Ended(C::Ended),
}

pub struct Windows<C: DeviceClock> {
    clock: C,
    windows: Mutex<HashMap<WindowId, Window<C>>>,
    issued: AtomicUsize,
    has_panicked: AtomicBool,
}

impl<C: DeviceClock> Windows<C> {
    pub fn new(clock: C) -> Self {
        let (windows, issued, has_panicked) = Default::default();
        Self { clock, windows, issued, has_panicked }
    }

    fn call<T>(&self, call: impl FnOnce(&C) -> Result<T, ClockError>) -> Result<T, ClockError> {
        let panicked = || ClockError::Failed("its clock panicked, and is not called again".into());
        // `call` is also dropped inside the guard, with the window that it holds.
        let unless_broken = || match self.has_panicked.load(Ordering::Relaxed) {
            true => Err(panicked()),
            false => call(&self.clock),
        };
        catch_unwind(AssertUnwindSafe(unless_broken)).unwrap_or_else(|_| {
            self.has_panicked.store(true, Ordering::Relaxed);
            Err(panicked())
        })
    }

    fn take(&self, window: WindowId) -> Option<Window<C>> {
        lock(&self.windows).remove(&window)
    }
}

impl<C: DeviceClock> AnyWindows for Windows<C> {
    fn begin(&self) -> Result<WindowId, ClockError> {
        let begun = self.call(C::begin)?;
        let window = WindowId(self.issued.fetch_add(1, Ordering::Relaxed));
        lock(&self.windows).insert(window, Window::Begun(begun));
        Ok(window)
    }

    fn end(&self, window: WindowId) -> Result<(), ClockError> {
        let Some(Window::Begun(begun)) = self.take(window) else { return Err(given_up()) };
        let ended = self.call(|clock| clock.end(begun))?;
        lock(&self.windows).insert(window, Window::Ended(ended));
        Ok(())
    }

    fn read(&self, window: WindowId) -> Result<ClockReading, ClockError> {
        let Some(Window::Ended(ended)) = self.take(window) else { return Err(given_up()) };
        self.call(|clock| clock.read(ended))
    }

    fn discard(&self, window: WindowId) {
        let window = self.take(window);
        _ = self.call(|_| {
            drop(window);
            Ok(())
        });
    }

    fn count(&self) -> usize {
        lock(&self.windows).len()
    }
}

fn given_up() -> ClockError {
    ClockError::Failed("a span was still open at shutdown".into())
}
