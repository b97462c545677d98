//! Writes a timer's findings onto its exported span.

use std::sync::Arc;

use opentelemetry::trace::{SpanContext, SpanKind, Status};
use opentelemetry::{Array, KeyValue, Value};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SpanData};

use super::fields::Unsigned;
use super::frames::InStep;
use super::share::{Pot, Share};
use super::tally::{Envelope, Tally};
use crate::base::names::*;
use crate::sys::StreamLabel;

#[derive(Clone, Default)]
pub struct Findings {
    pub gpu: Option<Tally>,
    pub step: Option<InStep>,
    /// Allocated bytes at the first entry and the last exit, if the span asked for them.
    pub memory: [Option<u64>; 2],
    /// Its `gpu.stream` is that of `Stream::host()`, which is no device attribute.
    pub is_host_only: bool,
    pub unsigned: Unsigned,
    /// If it is a batch.
    pub pot: Option<Arc<Pot>>,
    /// If it is a request in any batch.
    pub share: Option<Share>,
}

impl Findings {
    pub fn is_empty(&self) -> bool {
        self.has_nothing_to_add() && self.unsigned.is_empty()
    }

    fn has_nothing_to_add(&self) -> bool {
        self.gpu.is_none()
            && self.step.is_none()
            && self.memory == [None; 2]
            && !self.is_host_only
            && self.pot.is_none()
            && self.share.is_none()
    }

    /// Returns the span's device child, if it has one.
    pub fn write_onto(&self, span: &mut SpanData) -> Option<SpanData> {
        self.restore_integers(&mut span.attributes);
        if self.has_nothing_to_add() {
            return None;
        }
        let stream = self.gpu.as_ref().and_then(|tally| tally.stream.as_deref());
        let mut shared = stream.map(identity).unwrap_or_default();
        if let Some(step) = &self.step {
            shared.push(KeyValue::new(STEP_NUMBER, step.number));
            shared.extend(step.epoch.map(|epoch| KeyValue::new(STEP_EPOCH, epoch)));
        }
        shared.extend(self.throttle_reasons());
        span.attributes.retain(|own| {
            let is_host_id = self.is_host_only && own.key.as_str() == GPU_STREAM;
            !is_host_id && shared.iter().all(|ours| ours.key != own.key)
        });
        // Room for the duration and the queue delay too, so that it grows once.
        span.attributes.reserve_exact(shared.len() + if self.gpu.is_some() { 2 } else { 0 });
        span.attributes.extend_from_slice(&shared);
        span.attributes.extend(self.memory_change());
        let share = self.share.as_ref().and_then(Share::seconds);
        span.attributes.extend(share.map(|seconds| KeyValue::new(GPU_SHARE, seconds)));
        let requests = self.pot.as_ref().map(|pot| pot.requests() as i64);
        span.attributes.extend(requests.map(|count| KeyValue::new(BATCH_REQUESTS, count)));

        let tally = self.gpu.as_ref()?;
        match tally.seconds() {
            Ok(seconds) => span.attributes.push(KeyValue::new(GPU_DURATION, seconds)),
            Err(reason) => span.attributes.push(KeyValue::new(GPU_UNTIMED, reason.as_str())),
        }
        if tally.entries > 1 && tally.seconds().is_ok() {
            span.attributes.push(KeyValue::new(GPU_ENTRIES, tally.entries as i64));
        }
        let envelope = tally.envelope()?;
        span.attributes.push(KeyValue::new(GPU_QUEUE_DELAY, envelope.queue_delay));
        Some(device_child(span, envelope, shared))
    }

    fn throttle_reasons(&self) -> Option<KeyValue> {
        let throttle = self.gpu.as_ref()?.throttle.filter(|throttle| !throttle.is_empty())?;
        let reasons = Array::String(throttle.names().map(Into::into).collect());
        Some(KeyValue::new(GPU_THROTTLE_REASONS, Value::Array(reasons)))
    }

    fn memory_change(&self) -> impl Iterator<Item = KeyValue> {
        let [before, after] = self.memory.map(|bytes| i64::try_from(bytes?).ok());
        let change = after.zip(before).map(|(after, before)| after - before);
        let figures = [
            ("gpu.memory.before", before),
            ("gpu.memory.after", after),
            ("gpu.memory.change", change),
        ];
        figures.into_iter().filter_map(|(key, bytes)| Some(KeyValue::new(key, bytes?)))
    }

    fn restore_integers(&self, attributes: &mut [KeyValue]) {
        for &(name, number) in &self.unsigned {
            for attribute in attributes.iter_mut().filter(|a| a.key.as_str() == name) {
                if matches!(&attribute.value, Value::String(s) if s.as_str().parse() == Ok(number))
                {
                    attribute.value = Value::I64(number);
                }
            }
        }
    }
}

fn identity(stream: &StreamLabel) -> Vec<KeyValue> {
    let mut attributes = Vec::with_capacity(6);
    attributes.push(KeyValue::new(GPU_STREAM, stream.id()));
    attributes.extend(stream.name().map(|name| KeyValue::new(GPU_STREAM_NAME, name)));
    if let Some(device) = stream.device() {
        attributes.push(KeyValue::new(GPU_DEVICE, device.number() as i64));
        attributes.push(KeyValue::new(HW_ID, device.id().clone()));
    }
    attributes
}

/// Built by hand, since tracers stop working once their provider starts to shut down. It has no
/// `gpu.duration`, so that summing that attribute counts each span once.
fn device_child(parent: &SpanData, envelope: Envelope, attributes: Vec<KeyValue>) -> SpanData {
    let context = &parent.span_context;
    SpanData {
        span_context: SpanContext::new(
            context.trace_id(),
            RandomIdGenerator::default().new_span_id(),
            context.trace_flags(),
            false,
            context.trace_state().clone(),
        ),
        parent_span_id: context.span_id(),
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name: [&parent.name, " [gpu]"].concat().into(),
        start_time: envelope.start.wall,
        end_time: envelope.end.wall,
        attributes,
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: Status::Unset,
        instrumentation_scope: parent.instrumentation_scope.clone(),
    }
}
