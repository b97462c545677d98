//! `tracing` events as log records that say where in the source they came from.
//!
//! The bridge adds that only under an experimental feature, with names that the conventions have
//! retired, and a feature would also change the application's own bridges.

use std::cell::Cell;
use std::sync::Arc;

use opentelemetry::logs::{LogRecord, Logger, LoggerProvider, Severity};
use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_sdk::logs::{SdkLogRecord, SdkLogger, SdkLoggerProvider};
use tracing::{Dispatch, Event, Level, Metadata, Subscriber};
use tracing_log::NormalizeEvent;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use crate::base::{Loss, Losses};
use crate::compat::{EventContexts, message_of, unless_thread_is_ending};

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

/// For a processor: adds the place of the event that this thread is emitting, and leaves it a name
/// only if it was given one.
pub fn describe_event(record: &mut SdkLogRecord) {
    let Some(event) = EMITTING.get() else { return };
    let Some((file, line)) = event.file().zip(event.line()) else { return };
    record.add_attribute("code.file.path", file);
    record.add_attribute("code.line.number", line);
    // `tracing` calls an event with no name `event FILE:LINE`.
    if event.name().strip_prefix("event ").is_some_and(|place| place.starts_with(file)) {
        record.set_event_name("");
    }
}
