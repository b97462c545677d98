//! Returns cached memory: the CUDA pool's to the device, the C allocator's to the system.

use opentelemetry::{Array, Value};
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::base::names::{GARBAGE_COLLECTION, STEP_TAGS, TARGET};
use crate::sys::{DeviceStream, HOST_STREAM_ID, trim_host_allocator, with_live_streams};

/// What one reclaim gave back. Zero is normal; `None` means that there was nothing to ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reclaimed {
    /// The fall in bytes held by the CUDA pools of the devices with a live
    /// [`Stream`](crate::Stream).
    pub gpu_freed: Option<u64>,
    /// The fall in this process's resident bytes. Only glibc's allocator can be trimmed.
    pub host_freed: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Reason {
    Step,
    Manual,
}

impl Reason {
    fn as_str(self) -> &'static str {
        match self {
            Self::Step => "step",
            Self::Manual => "manual",
        }
    }
}

/// Reclaims on this thread, in a span under `step` or else under the current span. It does nothing
/// while a graph is being captured, whose memory must stay where it is, or during a panic.
pub fn reclaim(reason: Reason, step: Option<&Span>) -> Option<Reclaimed> {
    if std::thread::panicking() || with_live_streams(|all| all.iter().any(|s| s.is_capturing())) {
        return None;
    }
    let span = tracing::info_span!(
        target: TARGET,
        parent: step.map_or_else(|| Span::current().id(), Span::id),
        GARBAGE_COLLECTION,
        gpu.stream = HOST_STREAM_ID,
        reclaim.reason = reason.as_str(),
        reclaim.gpu.freed = Empty,
        reclaim.host.freed = Empty,
    );
    let reclaimed =
        span.in_scope(|| Reclaimed { gpu_freed: trim_pools(), host_freed: trim_host_allocator() });
    span.record("reclaim.gpu.freed", reclaimed.gpu_freed.map(u64::cast_signed));
    span.record("reclaim.host.freed", reclaimed.host_freed.map(u64::cast_signed));
    if step.is_some() {
        tag(&span);
    }
    Some(reclaimed)
}

fn trim_pools() -> Option<u64> {
    with_live_streams(|streams| {
        let devices = DeviceStream::one_per_device(streams);
        devices.into_iter().filter_map(DeviceStream::trim_pool).reduce(u64::saturating_add)
    })
}

/// Not a field, since a `tracing` field cannot hold a list.
pub fn tag(span: &Span) {
    span.set_attribute(STEP_TAGS, Value::Array(Array::String(vec![GARBAGE_COLLECTION.into()])));
}
