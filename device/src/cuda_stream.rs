//! One of the application's CUDA streams, and the calls on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::command::Command;
use crate::cuda::context::Context;
use crate::cuda::driver::{Driver, Raw, check, drop_device_resources};
use crate::cuda::events::Event;
use crate::fault::Fault;
use crate::label::StreamLabel;
use crate::poller::pollers;
use crate::poller::thread::{Owner, Poller};
use crate::process::Worker;
use crate::untimed::Untimed;

/// The application's stream and its context are alive for as long as this is.
pub struct CudaStream {
    label: Arc<StreamLabel>,
    raw: Raw,
    /// The context that the binding says the stream is in, or null.
    stated_context: Raw,
    poller: OnceLock<Arc<Poller>>,
    /// It is remembered, since even asking again could make that context current on another thread.
    is_green: AtomicBool,
    pub(crate) owner: OnceLock<Owner>,
}

impl CudaStream {
    /// # Safety
    /// The stream and `context`, if not null, must live as long as the result's owner does. With no
    /// owner, they must meet the contract of `Stream::from_raw`.
    pub(crate) unsafe fn new(label: Arc<StreamLabel>, raw: Raw, context: Raw) -> Self {
        let (poller, is_green, owner) = Default::default();
        Self { label, raw, stated_context: context, poller, is_green, owner }
    }

    /// Records an event. It calls `just_before` once it has one, since making one may be slow.
    pub fn record<T>(&self, just_before: impl FnOnce() -> T) -> Result<(Event, T), Fault> {
        let context = &*self.bind()?.context;
        let record = || {
            let (event, before) = (context.events.take()?, just_before());
            // SAFETY: the stream outlives `self`.
            let recorded = unsafe {
                // An event recorded during a capture would join the graph and never happen.
                (context.driver.ensure_not_capturing(self.raw))
                    .and_then(|()| context.events.record(&event, self.raw))
            };
            match recorded {
                Ok(()) => Ok((event, before)),
                Err(fault) => {
                    context.events.give_back([event]);
                    Err(fault)
                }
            }
        };
        // SAFETY: `self` is one of the context's streams.
        unsafe { context.run(record) }
    }

    /// Takes back the event of a mark of this stream that nobody will read.
    pub fn discard(&self, event: Event) {
        if let Some(poller) = self.poller.get() {
            poller.context.events.give_back([event]);
        }
    }

    /// Whether it is a different stream on each thread.
    pub fn is_per_thread(&self) -> bool {
        self.raw == Raw::PER_THREAD_STREAM
    }

    pub fn poller(&self) -> Option<&Arc<Poller>> {
        self.poller.get()
    }

    /// Hands `commands`, which are about marks of this stream's context, to its poller.
    pub fn submit(&self, commands: &mut Vec<Command>) {
        if let Some(poller) = self.poller.get() {
            poller.submit(commands);
        }
    }

    /// Whether this stream's context may have another entry, if all together may have `limit`.
    ///
    /// A blocked poller still holds the events of entries that have been given up, and must leave
    /// room for any other context.
    pub fn has_room_within(&self, limit: usize) -> bool {
        let Some(poller) = self.poller.get().filter(|poller| poller.backlog() > limit / 2) else {
            return true;
        };
        poller.backlog() / 2 < limit
            && !(poller.is_blocked() && pollers::contexts_in_use().len() > 1)
    }

    pub fn is_poller_blocked(&self) -> bool {
        self.poller.get().is_none_or(|poller| poller.is_blocked())
    }

    pub fn is_capturing(&self) -> bool {
        let status = self.bind().and_then(|Poller { context, .. }| {
            // SAFETY: `self` is one of the context's streams, and that stream outlives it.
            unsafe { context.run(|| context.driver.ensure_not_capturing(self.raw)) }
        });
        status.is_err_and(|fault| fault.reason() == Untimed::Capturing)
    }

    /// Waits for the stream, unless it is capturing. Only the two options that say so call this.
    pub fn synchronize(&self) {
        let Ok(Poller { context, .. }) = self.bind() else { return };
        // A failure that matters is sticky, so the application's next call reports it too.
        // SAFETY: the stream outlives `self`.
        let _ = context.run_relaxed(|| unsafe {
            context.driver.ensure_not_capturing(self.raw)?;
            check("cuStreamSynchronize", (context.driver.api.synchronize_stream)(self.raw))
        });
    }

    /// Finds the stream's context, once.
    pub(crate) fn bind(&self) -> Result<&Poller, Fault> {
        self.poller.get().map_or_else(|| self.find_poller(), |poller| Ok(poller))
    }

    fn find_poller(&self) -> Result<&Poller, Fault> {
        let driver = Driver::get()?;
        if self.is_green.load(Ordering::Relaxed) {
            return Err(Fault::GreenContext);
        }
        let raw_context = self.ask_for_context(driver).inspect_err(|fault| {
            self.is_green.fetch_or(matches!(fault, Fault::GreenContext), Ordering::Relaxed);
        })?;
        // SAFETY: each of its streams keeps the context alive until the poller has released that
        // stream, and the poller closes the gate before it releases the last.
        let context = unsafe { Context::new(driver, raw_context) }?;
        let poller = self.poller.get_or_init(|| pollers::add_stream(context));
        self.label.device.get_or_init(|| poller.context.device.clone());
        Ok(poller)
    }

    fn ask_for_context(&self, driver: &'static Driver) -> Result<Raw, Fault> {
        let stated = Some(self.stated_context).filter(|&context| context != Raw::NULL);
        if self.raw.is_default_stream() && stated.is_none() {
            // The call is for its error: without a working driver, that is the better reason.
            return Err(driver.current_context().err().unwrap_or(Fault::NoContext));
        }
        // A green context has no per-thread stream to ask, and any default stream has the same context.
        let asked = if self.raw.is_default_stream() { Raw::LEGACY_STREAM } else { self.raw };
        let mut context = Raw::NULL;
        // SAFETY: the stream and its context outlive `self`, and the pointer is to a live local.
        unsafe {
            let _current = stated.map(|context| driver.make_current(context)).transpose()?;
            // Asking a capturing stream about itself can break the capture.
            driver.ensure_not_capturing(asked)?;
            driver.ensure_not_green(asked)?;
            check("cuStreamGetCtx", (driver.api.stream_context)(asked, &mut context))?;
        }
        Ok(context)
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        match (self.poller.get(), self.owner.take()) {
            (Some(poller), owner) if poller.context.origin.is_inherited() => {
                std::mem::forget(owner)
            }
            (Some(poller), owner) => poller.drop_stream(owner),
            // It was wrapped during a capture and never used, so it has no poller to release it.
            (None, Some(owner)) if pollers::has_users() => {
                _ = Worker::spawn("tgpu-release", move || drop_device_resources(owner));
            }
            (None, _) => {}
        }
    }
}
