//! The span processors, which hold an ended span back until its GPU time is known.
//!
//! The alternatives fail: attributes set after a span's end are ignored, and keeping the `tracing`
//! span open stretches it and all its ancestors.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use opentelemetry::Context;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{Span, SpanData, SpanProcessor};

use super::aggregator::Aggregator;
use super::annotations::Annotations;
use super::hand_over::{Directory, Ticket};
use super::inbox::MAX_HELD_MIB;
use super::message::Ended;
use super::source::Source;
use super::step_root::root_of;
use super::unfinished::{LayerSpans, UNFINISHED_WITHIN};
use super::weight::weight;
use crate::base::{Deadline, Untimed, finish_by, lock};

/// `force_flush` has no timeout of its own; this is the batch processor's.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// Leaves the span with the aggregator if it has results to wait for. Otherwise it is annotated and
/// given to `send`, on this thread.
#[inline(always)]
fn hold_or_send(
    aggregator: &Aggregator,
    mut data: SpanData,
    ticket: Option<Ticket>,
    processor: Option<&Arc<dyn SpanProcessor>>,
    send: impl FnOnce(SpanData, Option<Source>),
) {
    let Some(Ticket { mut annotations, awaited_as }) = ticket else { return send(data, None) };
    if annotations.is_request {
        data.end_time = data.end_time.max(SystemTime::now());
    }
    if let Some(span) = awaited_as {
        let weight = weight(&data);
        let reason = match aggregator.inbox.admit_span(span, weight) {
            Ok(()) => {
                let processor = processor.cloned();
                if let Some(held) = aggregator.inbox.for_ended() {
                    return held.send(Ended { span, data, annotations, weight, processor });
                }
                // Shutdown has come in between, and only this thread can still send the span on.
                Untimed::Timeout
            }
            Err(reason) => reason,
        };
        explain_refusal(aggregator, &annotations, reason);
        annotations.untimed.get_or_insert(reason);
    }
    annotations.write_alone(&mut data);
    send(data, annotations.into_source());
}

/// Warns of a span that could not be held, and counts it.
fn explain_refusal(aggregator: &Aggregator, annotations: &Annotations, reason: Untimed) {
    if reason == Untimed::Overflow {
        let message = format_args!(
            "spans are exported without their GPU time, which the summary still has: those that \
             wait for the device already hold {MAX_HELD_MIB} MiB of long fields and events, or \
             are too many; shorten them, or sample"
        );
        aggregator.recorder.notices.once("untimed", "held", message);
        if annotations.facts.entries > 0 && annotations.untimed.is_none() {
            aggregator.recorder.count_untimed(reason);
        }
    }
}

fn settle(aggregator: &Aggregator) -> OTelSdkResult {
    let deadline = Deadline::after(FLUSH_TIMEOUT);
    let is_done = aggregator.inbox.origin.is_inherited()
        || aggregator.settle(deadline) & aggregator.output.flush(deadline);
    if is_done { Ok(()) } else { Err(OTelSdkError::Timeout(FLUSH_TIMEOUT)) }
}

/// The processor of `init`'s pipeline, which flushes and closes its queue by itself.
#[cfg(feature = "_otlp")]
pub struct OwnProcessor<Q> {
    pub queue: Arc<Q>,
    pub aggregator: Arc<Aggregator>,
    pub adds_step_roots: bool,
}

#[cfg(feature = "_otlp")]
impl<Q: super::output::SpanQueue> SpanProcessor for OwnProcessor<Q> {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        let send = |span, source| self.queue.push_ready(span, source);
        if self.adds_step_roots
            && let Some(root) = root_of(&span)
        {
            send(root, None);
        }
        hold_or_send(&self.aggregator, span, super::hand_over::take(), None, send);
    }

    fn force_flush(&self) -> OTelSdkResult {
        settle(&self.aggregator)
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

#[cfg(feature = "_otlp")]
impl<Q> fmt::Debug for OwnProcessor<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OwnProcessor")
    }
}

/// Wraps the application's processor.
pub struct WrappedProcessor {
    pub(super) inner: Arc<dyn SpanProcessor>,
    pub(super) all_wrapped: Arc<Mutex<Vec<Weak<dyn SpanProcessor>>>>,
    pub(super) layers: Arc<Mutex<Vec<LayerSpans>>>,
    pub(super) directory: Arc<Directory>,
    pub(super) aggregator: Arc<Aggregator>,
    pub(super) adds_step_roots: bool,
}

impl SpanProcessor for WrappedProcessor {
    fn on_start(&self, span: &mut Span, context: &Context) {
        self.aggregator.output.call(|| self.inner.on_start(span, context));
    }

    fn on_end(&self, span: SpanData) {
        if self.aggregator.inbox.origin.is_inherited() {
            return self.inner.on_end(span);
        }
        let send = |span, _| self.aggregator.output.deliver(&*self.inner, [span]);
        if self.adds_step_roots
            && let Some(root) = root_of(&span)
        {
            send(root, None);
        }
        let ticket = self.directory.claim(&span.span_context);
        hold_or_send(&self.aggregator, span, ticket, Some(&self.inner), send);
    }

    fn force_flush(&self) -> OTelSdkResult {
        let settled = settle(&self.aggregator);
        self.inner.force_flush().and(settled)
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        let (deadline, aggregator) = (Deadline::after(timeout), &self.aggregator);
        if !aggregator.inbox.origin.is_inherited() {
            aggregator.give_up_by(deadline);
            deliver_open_spans(aggregator, &self.layers, &*self.inner, deadline);
            aggregator.output.flush(deadline.leaving(Duration::from_secs(1)));
            aggregator.output.discard();
        }
        self.inner.shutdown_with_timeout(deadline.remaining())
    }

    fn set_resource(&mut self, resource: &Resource) {
        // A provider calls this as it is built, before any span can share the processor.
        if let Some(inner) = Arc::get_mut(&mut self.inner) {
            inner.set_resource(resource);
            lock(&self.all_wrapped).push(Arc::downgrade(&self.inner));
        }
    }
}

/// Gives `processor` a copy of each span that is still open. Only the first call finds any.
pub(super) fn deliver_open_spans(
    aggregator: &Aggregator,
    layers: &Mutex<Vec<LayerSpans>>,
    processor: &dyn SpanProcessor,
    deadline: Deadline,
) {
    let layers = std::mem::take(&mut *lock(layers));
    let copy_all = move || Vec::from_iter(layers.iter().flat_map(LayerSpans::copies));
    for span in finish_by(deadline.within(UNFINISHED_WITHIN), copy_all).unwrap_or_default() {
        aggregator.output.deliver(processor, [span]);
    }
}

impl fmt::Debug for WrappedProcessor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WrappedProcessor").field(&self.inner).finish()
    }
}
