//! Log records, from a `tracing` event to the queue, and from there into a request.
//!
//! We add where in the source each came from. The bridge adds that only under an experimental feature,
//! with names that the conventions have retired, and a feature would also change the application's
//! own bridges.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::InstrumentationScope;
use opentelemetry::logs::{AnyValue, LogRecord, Logger, LoggerProvider, Severity};
use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::logs::v1 as otlp;
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_proto::transform::logs::tonic::group_logs_by_resource_and_scope;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::logs::{LogBatch, LogProcessor, SdkLogRecord, SdkLogger, SdkLoggerProvider};
use tracing::{Dispatch, Event, Level, Metadata, Subscriber};
use tracing_log::NormalizeEvent;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::limits::AttributeLimits;
use super::queue::ExportQueue;
use crate::base::{Loss, Losses, Weigh};
use crate::compat::{EventContexts, keep_last_values, message_of, unless_thread_is_ending};
use crate::export::otlp::{ExportRequest, Logs};

/// Less text than this is within what any log record takes, and counts as nothing.
const ORDINARY_TEXT: usize = 512;

thread_local! {
    static EMITTING: Cell<Option<&'static Metadata<'static>>> = const { Cell::new(None) };
}

pub struct LogLayer {
    bridge: OpenTelemetryTracingBridge<SdkLoggerProvider, SdkLogger>,
    logger: SdkLogger,
    contexts: EventContexts,
    lost: Arc<Losses>,
}

impl LogLayer {
    pub fn new(provider: &SdkLoggerProvider, lost: Arc<Losses>) -> Self {
        let (bridge, logger) = (OpenTelemetryTracingBridge::new(provider), provider.logger(""));
        Self { bridge, logger, contexts: EventContexts::default(), lost }
    }

    /// The bridge would give every record of the `log` crate the target `log`.
    fn emit_log_record(&self, event: &Event<'_>, origin: &Metadata<'_>) {
        let mut record = self.logger.create_log_record();
        record.set_target(origin.target().to_owned());
        record.set_severity_text(origin.level().as_str());
        record.set_severity_number(match *origin.level() {
            Level::ERROR => Severity::Error,
            Level::WARN => Severity::Warn,
            Level::INFO => Severity::Info,
            Level::DEBUG => Severity::Debug,
            Level::TRACE => Severity::Trace,
        });
        record.set_body(message_of(event).into());
        if let Some((file, line)) = origin.file().zip(origin.line()) {
            record.add_attribute("code.file.path", file.to_owned());
            record.add_attribute("code.line.number", line);
        }
        self.logger.emit(record);
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for LogLayer {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.contexts.set_subscriber(subscriber);
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        // The SDK logs about its own work, if any crate turns on its `internal-logs` feature.
        if event.metadata().target().starts_with("opentelemetry") {
            return;
        }
        let emit = || {
            if opentelemetry::Context::is_current_telemetry_suppressed() {
                return;
            }
            // The SDK takes a record's ids from the current context.
            let _parent = self.contexts.of(event, &context).map(opentelemetry::Context::attach);
            match event.normalized_metadata() {
                Some(origin) => self.emit_log_record(event, &origin),
                None => self.bridge.on_event(event, context),
            }
        };
        let outer = EMITTING.replace(Some(event.metadata()));
        if unless_thread_is_ending(emit).is_none() {
            self.lost.add(Loss::Shutdown, 1);
        }
        EMITTING.set(outer);
    }
}

/// Adds the file and line of the event that this thread is emitting. The record keeps its name only
/// if the application gave it one.
fn describe_event(record: &mut SdkLogRecord) {
    let Some(event) = EMITTING.get() else { return };
    let Some((file, line)) = event.file().zip(event.line()) else { return };
    record.add_attribute("code.file.path", file);
    record.add_attribute("code.line.number", line);
    // `tracing` calls an event with no name `event FILE:LINE`.
    if event.name().strip_prefix("event ").is_some_and(|place| place.starts_with(file)) {
        record.set_event_name("");
    }
}

pub struct Log(SdkLogRecord, InstrumentationScope);

impl Weigh for Log {
    fn weight(&self) -> usize {
        let values = self.0.attributes_iter().map(|(_, value)| value).chain(self.0.body());
        let bytes = |value: &AnyValue| match value {
            AnyValue::String(text) => text.as_str().len(),
            AnyValue::Bytes(bytes) => bytes.len(),
            _ => 0,
        };
        values.map(bytes).sum::<usize>().saturating_sub(ORDINARY_TEXT)
    }
}

/// It only enqueues. The pipeline flushes and closes the queue itself, under one deadline.
pub struct EnqueueLogs(pub Arc<ExportQueue<Log>>);

impl LogProcessor for EnqueueLogs {
    fn emit(&self, record: &mut SdkLogRecord, scope: &InstrumentationScope) {
        describe_event(record);
        self.0.add(Log(record.clone(), scope.clone()));
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

impl fmt::Debug for EnqueueLogs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("EnqueueLogs")
    }
}

pub fn request(
    logs: &[Log],
    resource: &ResourceAttributesWithSchema,
    limits: AttributeLimits,
) -> Logs {
    let logs = Vec::from_iter(logs.iter().map(|Log(record, scope)| (record, scope)));
    let resource_logs = group_logs_by_resource_and_scope(&LogBatch::new(&logs), resource);
    let mut request = Logs { resource_logs };
    request.lists().flatten().for_each(|record| finish(record, limits));
    request
}

/// Makes a record fit for strict backends, as `spans.rs` does for a span.
fn finish(record: &mut otlp::LogRecord, limits: AttributeLimits) {
    // The bridge sets only the time at which it saw the event, and backends date the rest 1970.
    if record.time_unix_nano == 0 {
        record.time_unix_nano = record.observed_time_unix_nano;
    }
    keep_last_values(&mut record.attributes, |pair| &pair.key);
    record.dropped_attributes_count = record.attributes.len().saturating_sub(limits.count) as u32;
    record.attributes.truncate(limits.count);
    for value in record.attributes.iter_mut().filter_map(|pair| pair.value.as_mut()?.value.as_mut())
    {
        if let Value::DoubleValue(number) = *value
            && !number.is_finite()
        {
            *value = Value::StringValue(number.to_string());
        }
        match value {
            Value::StringValue(text) => text.truncate(limits.end_of(text).unwrap_or(text.len())),
            Value::BytesValue(bytes) => bytes.truncate(limits.length),
            _ => {}
        }
    }
}
