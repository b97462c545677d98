//! What we add to an exported span, and its `[gpu]` child.

use std::sync::Arc;
use std::time::SystemTime;

use opentelemetry::trace::SpanContext;
use opentelemetry::{Array, InstrumentationScope, KeyValue, Value};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SpanData};

use super::fields::UnsignedFields;
use super::gpu_time::GpuTime;
use super::plain_span::plain_span;
use super::source::Source;
use crate::base::Untimed;
use crate::base::names::*;
use crate::device::StreamLabel;

const CHILD_SUFFIX: &str = " [gpu]";

/// What the application's threads know about a span. The aggregator knows the rest.
#[derive(Clone)]
pub struct Annotations {
    /// Only `init`'s spans have this, and its export queue takes it with the span.
    pub source: Option<Source>,
    pub unsigned: UnsignedFields,
    /// `tracing-opentelemetry` ignores an `otel.name` that is recorded after the span has started.
    pub name: Option<Arc<str>>,
    /// It is in a batch, and so lasts until it closes and not only until its last exit.
    pub is_request: bool,
    pub untimed: Option<Untimed>,
    pub facts: Facts,
}

/// The annotations that become attributes.
#[derive(Clone)]
pub struct Facts {
    /// Its `gpu.stream` is that of `Stream::host()`, which is no device attribute.
    pub is_host_only: bool,
    /// The number and epoch of its step.
    pub step: Option<(i64, Option<i64>)>,
    /// Allocated bytes at the first entry and the last exit, if the span asked for them.
    pub memory: Option<Box<[Option<u64>; 2]>>,
    pub batch_requests: Option<u64>,
    /// How many entries were on a stream, and the stream of the first.
    pub entries: u64,
    pub stream: Option<Arc<StreamLabel>>,
}

impl Annotations {
    /// Every span starts with these. A constant is written in place, where a `default` is copied.
    pub const NONE: Self = Self {
        source: None,
        unsigned: UnsignedFields::NONE,
        name: None,
        is_request: false,
        untimed: None,
        facts: Facts {
            is_host_only: false,
            step: None,
            memory: None,
            batch_requests: None,
            entries: 0,
            stream: None,
        },
    };

    /// What goes with the span into `init`'s export queue.
    #[inline]
    pub fn into_source(self) -> Option<Source> {
        self.source.map(|source| source.with_unsigned(self.unsigned))
    }

    pub fn is_empty(&self) -> bool {
        self.facts.is_empty() && self.unsigned.is_empty() && self.name.is_none() && !self.is_request
    }

    /// Annotates a span that the aggregator has no results for.
    #[inline]
    pub fn write_alone(&self, span: &mut SpanData) {
        self.correct(span);
        if !self.facts.is_empty() {
            self.add_attributes(&mut span.attributes, GpuTime::default().or_untimed(self.untimed));
        }
    }

    /// Annotates a span, and returns its device child if it has one. That has no `gpu.duration`, so
    /// that summing the attribute counts each span once.
    pub fn write(&self, span: &mut SpanData, gpu: &GpuTime) -> Option<SpanData> {
        self.correct(span);
        let shared = self.add_attributes(&mut span.attributes, gpu);
        let ran = gpu.wall_times()?;
        let scope = span.instrumentation_scope.clone();
        Some(device_child(&span.span_context, &span.name, scope, ran, shared))
    }

    #[inline]
    fn correct(&self, span: &mut SpanData) {
        // With a source, the export thread does this.
        if self.source.is_none() {
            self.unsigned.restore(&mut span.attributes);
        }
        if let Some(name) = &self.name {
            span.name = name.to_string().into();
        }
    }

    /// Returns those that a device child shares with its parent.
    fn add_attributes(&self, attributes: &mut Vec<KeyValue>, gpu: &GpuTime) -> Vec<KeyValue> {
        let shared = self.facts.shared_with_child(gpu);
        attributes.retain(|own| {
            let is_host_id = self.facts.is_host_only && own.key.as_str() == GPU_STREAM;
            !is_host_id && shared.iter().all(|ours| ours.key != own.key)
        });
        let of_source = if self.source.is_some() { Source::ATTRIBUTES } else { 0 };
        make_room(
            attributes,
            shared.len() + of_source + if self.facts.entries > 0 { 2 } else { 0 },
        );
        attributes.extend_from_slice(&shared);
        self.facts.add_unshared(attributes, gpu);
        shared
    }
}

/// Growing the list in place would take the lock of the heap of the thread that made it, and leave
/// that heap in pieces. Both slow that thread down.
pub fn make_room(attributes: &mut Vec<KeyValue>, more: usize) {
    if attributes.capacity() < attributes.len() + more {
        let mut roomy = Vec::with_capacity(attributes.len() + more);
        roomy.append(attributes);
        *attributes = roomy;
    }
}

impl Facts {
    fn is_empty(&self) -> bool {
        self.entries == 0
            && self.step.is_none()
            && self.memory.is_none()
            && !self.is_host_only
            && self.batch_requests.is_none()
    }

    /// All the attributes, for a device child whose parent cannot have them.
    pub fn attributes(&self, gpu: &GpuTime) -> Vec<KeyValue> {
        let mut attributes = self.shared_with_child(gpu);
        self.add_unshared(&mut attributes, gpu);
        attributes
    }

    fn add_unshared(&self, attributes: &mut Vec<KeyValue>, gpu: &GpuTime) {
        if self.memory.is_some() {
            attributes.extend(self.memory_change());
        }
        attributes.extend(self.batch_requests.map(|n| KeyValue::new(BATCH_REQUESTS, n as i64)));
        if self.entries == 0 {
            return;
        }
        match gpu.seconds() {
            Ok(seconds) => attributes.push(KeyValue::new(GPU_DURATION, seconds)),
            Err(reason) => attributes.push(KeyValue::new(GPU_UNTIMED, reason.as_str())),
        }
        if self.entries > 1 && gpu.seconds().is_ok() {
            attributes.push(KeyValue::new(GPU_ENTRIES, self.entries as i64));
        }
        let delay = gpu.placement().map(|placement| placement.queue_delay);
        attributes.extend(delay.map(|delay| KeyValue::new(GPU_QUEUE_DELAY, delay)));
    }

    fn shared_with_child(&self, gpu: &GpuTime) -> Vec<KeyValue> {
        let mut shared = Vec::new();
        if let Some(stream) = &self.stream {
            shared.reserve_exact(6);
            shared.push(KeyValue::new(GPU_STREAM, stream.id()));
            shared.extend(stream.name().map(|name| KeyValue::new(GPU_STREAM_NAME, name)));
            if let Some(device) = stream.device() {
                shared.push(KeyValue::new(GPU_DEVICE, device.number() as i64));
                shared.push(KeyValue::new(HW_ID, device.id().clone()));
            }
        }
        if let Some((number, epoch)) = self.step {
            shared.push(KeyValue::new(STEP_NUMBER, number));
            shared.extend(epoch.map(|epoch| KeyValue::new(STEP_EPOCH, epoch)));
        }
        let error = gpu.placement().and_then(|placement| placement.error);
        shared.extend(error.map(|error| KeyValue::new(GPU_PLACEMENT_ERROR, error)));
        if let Some(throttle) = gpu.throttle.filter(|throttle| !throttle.is_empty()) {
            let reasons = Array::String(throttle.names().map(Into::into).collect());
            shared.push(KeyValue::new(GPU_THROTTLE_REASONS, Value::Array(reasons)));
        }
        shared
    }

    fn memory_change(&self) -> impl Iterator<Item = KeyValue> {
        let [before, after] =
            self.memory.as_deref().unwrap_or(&[None; 2]).map(|bytes| i64::try_from(bytes?).ok());
        let change = after.zip(before).map(|(after, before)| after - before);
        let figures = [
            ("gpu.memory.before", before),
            ("gpu.memory.after", after),
            ("gpu.memory.change", change),
        ];
        figures.into_iter().filter_map(|(key, bytes)| Some(KeyValue::new(key, bytes?)))
    }
}

pub fn device_child(
    parent: &SpanContext,
    name: &str,
    scope: InstrumentationScope,
    ran: (SystemTime, SystemTime),
    attributes: Vec<KeyValue>,
) -> SpanData {
    let (id, state) = (RandomIdGenerator::default().new_span_id(), parent.trace_state().clone());
    let own = SpanContext::new(parent.trace_id(), id, parent.trace_flags(), false, state);
    plain_span(own, parent.span_id(), [name, CHILD_SUFFIX].concat(), scope, ran, attributes)
}

/// A device child is encoded straight after its parent, and the two must be sent or lost together.
#[cfg(feature = "_otlp")]
pub fn is_device_child(name: &str) -> bool {
    name.ends_with(CHILD_SUFFIX)
}
