//! The attributes that we add to an exported span. docs/reference.md explains each.

use std::sync::Arc;

use opentelemetry::{Array, KeyValue, Value};

use crate::base::names::*;
use crate::device::StreamLabel;
use crate::records::{GpuTime, TrackedMemory};
use crate::usage::{RequestCost, Wait};

/// What the layer knows about a span. The aggregator knows the rest.
#[derive(Clone, Default)]
pub struct Annotations {
    /// The number and epoch of its step.
    pub step: Option<(i64, Option<i64>)>,
    pub memory: Option<Box<TrackedMemory>>,
    pub batch_requests: Option<u64>,
    /// How many entries were on a stream, and the stream of the first.
    pub entries: u64,
    pub stream: Option<Arc<StreamLabel>>,
}

impl Annotations {
    /// Those that a `[gpu]` child has too.
    pub(super) fn shared_with_child(&self, gpu: &GpuTime) -> Vec<KeyValue> {
        let mut all = Vec::new();
        if let Some(stream) = &self.stream {
            all.push(KeyValue::new(GPU_STREAM, stream.id()));
            all.extend(stream.name().map(|name| KeyValue::new(GPU_STREAM_NAME, name)));
            if let Some(device) = stream.device() {
                let number = KeyValue::new(GPU_DEVICE, device.number() as i64);
                all.extend((!device.is_cpu()).then_some(number));
                all.push(KeyValue::new(HW_ID, device.id().clone()));
            }
        }
        if let Some((number, epoch)) = self.step {
            all.push(KeyValue::new(STEP_NUMBER, number));
            all.extend(epoch.map(|epoch| KeyValue::new(STEP_EPOCH, epoch)));
        }
        let error = gpu.placement().and_then(|placement| placement.error);
        all.extend(error.map(|error| KeyValue::new(GPU_PLACEMENT_ERROR, error)));
        if let Some(throttle) = gpu.throttle.filter(|throttle| !throttle.is_empty()) {
            let reasons = Array::String(throttle.names().map(Into::into).collect());
            all.push(KeyValue::new(GPU_THROTTLE_REASONS, Value::Array(reasons)));
        }
        all
    }

    /// Those that only one span may have, since they would otherwise be summed twice.
    pub(super) fn unshared(&self, gpu: &GpuTime, request: Option<&RequestCost>) -> Vec<KeyValue> {
        let mut all =
            Vec::from_iter(self.memory.as_deref().into_iter().flat_map(memory_attributes));
        all.extend(self.batch_requests.map(|count| KeyValue::new(BATCH_REQUESTS, count as i64)));
        match gpu.seconds() {
            _ if self.entries == 0 => {}
            Ok(seconds) => {
                all.push(KeyValue::new(GPU_DURATION, seconds));
                all.push(KeyValue::new(GPU_QUEUED, gpu.queued_seconds));
                let shared = gpu.shared_seconds.min(seconds);
                all.extend((shared > 0.0).then(|| KeyValue::new(GPU_SHARED, shared)));
                all.extend(
                    (self.entries > 1).then(|| KeyValue::new(GPU_ENTRIES, self.entries as i64)),
                );
                all.extend(
                    gpu.placement()
                        .map(|placed| KeyValue::new(GPU_QUEUE_DELAY, placed.queue_delay)),
                );
            }
            Err(reason) => all.push(KeyValue::new(GPU_UNTIMED, reason.as_str())),
        }
        let Some(RequestCost { share, whole, parts, is_estimate, waits, .. }) = request else {
            return all;
        };
        all.extend(waits.total.map(|seconds| KeyValue::new(REQUEST_WAIT, seconds)));
        if let Some(Wait { time, behind, .. }) = &waits.longest {
            all.push(KeyValue::new(REQUEST_LONGEST_WAIT, (time.end - time.start).as_secs_f64()));
            all.extend(behind.clone().map(|timer| KeyValue::new(REQUEST_BEHIND, timer)));
        }
        all.extend(share.map(|share| KeyValue::new(GPU_SHARE, share)));
        if *is_estimate && share.or(*whole).is_some() {
            all.push(KeyValue::new(REQUEST_ESTIMATED, true));
        }
        if let Some(whole) = whole {
            all.push(KeyValue::new(REQUEST_GPU_TIME, *whole));
            for (name, seconds) in parts {
                all.push(KeyValue::new(format!("{REQUEST_GPU_TIME}.{name}"), *seconds));
            }
        }
        all
    }
}

fn memory_attributes(memory: &TrackedMemory) -> impl Iterator<Item = KeyValue> {
    let figures = [
        ("gpu.memory.before", memory.before),
        ("gpu.memory.after", memory.after),
        ("gpu.memory.change", memory.change()),
    ];
    figures.into_iter().filter_map(|(key, bytes)| Some(KeyValue::new(key, bytes?)))
}
