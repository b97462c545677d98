//! Span and attribute names. They are public API; docs/reference.md explains each.

use opentelemetry::InstrumentationScope;

/// The `tracing` target of our own spans and notices.
pub const TARGET: &str = "tracing_gpu";
/// The OpenTelemetry instrumentation scope.
pub const SCOPE: &str = "tracing-gpu";
/// The release of the semantic conventions that our names follow.
pub const SCHEMA_URL: &str = "https://opentelemetry.io/schemas/1.37.0";

/// The field by which `tracing-opentelemetry` lets a span have another name.
pub const OTEL_NAME: &str = "otel.name";
pub const GPU_STREAM: &str = "gpu.stream";
pub const GPU_STREAM_NAME: &str = "gpu.stream.name";
pub const GPU_ENTRIES: &str = "gpu.entries";
pub const GPU_DURATION: &str = "gpu.duration";
pub const GPU_QUEUED: &str = "gpu.duration.queued";
pub const GPU_SHARED: &str = "gpu.duration.shared";
pub const GPU_SHARE: &str = "gpu.duration.estimated_share";
pub const GPU_PLACEMENT_ERROR: &str = "gpu.placement_error";
pub const GPU_QUEUE_DELAY: &str = "gpu.queue_delay";
pub const GPU_DEVICE: &str = "gpu.device";
pub const GPU_UNTIMED: &str = "gpu.untimed";
pub const GPU_THROTTLE_REASONS: &str = "gpu.throttle.reasons";
pub const GPU_MEMORY_TRACK: &str = "gpu.memory.track";
pub const GPU_ACTIVE_TIME: &str = "gpu.active_time";
pub const GPU_UNKNOWN_TIME: &str = "gpu.active_time.unknown";
pub const GPU_TIME: &str = "gpu.time";
pub const HW_ID: &str = "hw.id";

pub const BATCH_REQUESTS: &str = "batch.requests";
pub const BATCH_COUNT: &str = "batch.count";
pub const BATCH_WEIGHT: &str = "batch.weight";
pub const REQUEST_GPU_TIME: &str = "request.gpu_time";
pub const REQUEST_ESTIMATED: &str = "request.estimated";
pub const REQUEST_WAIT: &str = "request.wait";
pub const REQUEST_LONGEST_WAIT: &str = "request.longest_wait";
pub const REQUEST_BEHIND: &str = "request.longest_wait.behind";

pub const STEP: &str = "step";
pub const JOB_STEP: &str = "job step";
pub const STEP_NUMBER: &str = "step.number";
pub const STEP_EPOCH: &str = "step.epoch";
pub const STEP_ITEMS: &str = "step.items";
pub const STEP_TAGS: &str = "step.tags";
pub const GARBAGE_COLLECTION: &str = "garbage_collection";

pub const TIMER_DURATION: &str = "timer.duration";
pub const TIMER_NAME: &str = "timer.name";
pub const TIMER_CLOCK: &str = "timer.clock";
pub const HOST_CLOCK: &str = "host";
pub const GPU_CLOCK: &str = "gpu";
pub const TIMER_UNFINISHED: &str = "timer.unfinished";
pub const IO_SENT: &str = "io.sent";
pub const IO_RECEIVED: &str = "io.received";
pub const IO_DIRECTION: &str = "network.io.direction";
pub const ERROR_TYPE: &str = "error.type";

pub fn scope() -> InstrumentationScope {
    (InstrumentationScope::builder(SCOPE).with_version(env!("CARGO_PKG_VERSION")))
        .with_schema_url(SCHEMA_URL)
        .build()
}
