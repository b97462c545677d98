//! Holds an ended span back until its GPU time is known.
//!
//! The alternatives fail: attributes set after a span's end are ignored, and keeping the `tracing`
//! span open stretches it and all its ancestors.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::Context;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{Span, SpanData, SpanProcessor};

use super::at_hand;
use super::books::Books;
use super::ledger::Ledger;
use super::outlet::Outlet;
use super::step_root;
use crate::base::Deadline;

/// `force_flush` has no timeout of its own; this is the batch processor's.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct HoldingProcessor<P> {
    outlet: Arc<Outlet<P>>,
    books: Arc<Books>,
    ledger: Arc<Ledger>,
    adds_step_roots: bool,
}

impl<P> HoldingProcessor<P> {
    pub(super) fn new(
        inner: P,
        books: Arc<Books>,
        ledger: Arc<Ledger>,
        adds_step_roots: bool,
    ) -> Self {
        Self { outlet: Arc::new(Outlet::new(inner)), books, ledger, adds_step_roots }
    }
}

impl<P: SpanProcessor + 'static> SpanProcessor for HoldingProcessor<P> {
    fn on_start(&self, span: &mut Span, context: &Context) {
        self.outlet.processor.on_start(span, context);
    }

    fn on_end(&self, span: SpanData) {
        let send = |span| self.outlet.processor.on_end(span);
        if self.adds_step_roots {
            step_root::root_of(&span).into_iter().for_each(send);
        }
        let Some(timer) = self.books.claim(&span.span_context) else { return send(span) };
        let may_wait = || self.ledger.admit_request(&timer);
        timer.take_ended(span, send, || self.outlet.clone(), may_wait);
        at_hand::keep_spare(timer);
    }

    fn force_flush(&self) -> OTelSdkResult {
        if self.books.origin.is_inherited() {
            return self.outlet.processor.force_flush();
        }
        let settled = self.ledger.wait_until_settled(Deadline::after(FLUSH_TIMEOUT));
        self.outlet.processor.force_flush()?;
        if settled { Ok(()) } else { Err(OTelSdkError::Timeout(FLUSH_TIMEOUT)) }
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        let deadline = Deadline::after(timeout);
        if !self.books.origin.is_inherited() {
            self.ledger.wait_before_shutdown(deadline);
            self.ledger.give_up_all_by(deadline);
        }
        self.outlet.processor.shutdown_with_timeout(deadline.remaining())
    }

    fn set_resource(&mut self, resource: &Resource) {
        // A provider calls this as it is built, before any span can share the outlet.
        if let Some(outlet) = Arc::get_mut(&mut self.outlet) {
            outlet.processor.set_resource(resource);
        }
    }
}

impl<P: fmt::Debug> fmt::Debug for HoldingProcessor<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HoldingProcessor").field(&self.outlet.processor).finish()
    }
}
