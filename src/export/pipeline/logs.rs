//! `tracing` events as log records that say where in the source they came from.
//!
//! The bridge adds that only under an experimental feature, with names that the conventions have
//! retired, and a feature would also change the application's own bridges.

use std::cell::Cell;
use std::sync::Arc;

use opentelemetry::logs::LogRecord;
use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_sdk::logs::{SdkLogRecord, SdkLogger, SdkLoggerProvider};
use tracing::{Event, Metadata};
use tracing_subscriber::layer::Context;
use tracing_subscriber::{Layer, Registry};

use crate::base::{Loss, Losses};
use crate::sys::unless_thread_is_ending;

thread_local! {
    static EMITTING: Cell<Option<&'static Metadata<'static>>> = const { Cell::new(None) };
}

pub struct LogLayer {
    bridge: OpenTelemetryTracingBridge<SdkLoggerProvider, SdkLogger>,
    lost: Arc<Losses>,
}

impl LogLayer {
    pub fn new(provider: &SdkLoggerProvider, lost: Arc<Losses>) -> Self {
        Self { bridge: OpenTelemetryTracingBridge::new(provider), lost }
    }
}

impl Layer<Registry> for LogLayer {
    fn on_event(&self, event: &Event<'_>, context: Context<'_, Registry>) {
        // The SDK logs about its own work, if any crate turns on its `internal-logs` feature.
        if event.metadata().target().starts_with("opentelemetry") {
            return;
        }
        let outer = EMITTING.replace(Some(event.metadata()));
        if unless_thread_is_ending(|| self.bridge.on_event(event, context)).is_none() {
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
