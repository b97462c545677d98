//! The standard variables for the queues and the resource.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::TelemetryResourceDetector;
use percent_encoding::percent_decode_str;

use super::queue::Limits;
use crate::base::names::SCHEMA_URL;
use crate::base::{Error, Notices, Rank, Setting};
use crate::export::options::ExportOptions;
use crate::export::signal::Signal;

pub fn milliseconds(setting: &Setting) -> Result<Duration, Error> {
    Ok(Duration::from_millis(setting.positive("milliseconds")?.into()))
}

pub fn queue_limits(signal: Signal, notices: &Notices) -> Limits {
    let (prefix, capacity, bytes, requests_at_once) = match signal {
        // Every pending entry may resolve at once, each into a span and its device child.
        Signal::Traces => ("OTEL_BSP", 131_072, 56 << 20, 6),
        Signal::Logs => ("OTEL_BLRP", 16_384, 8 << 20, 1),
        // An item is a whole collection, and a later one repeats its totals.
        Signal::Metrics => {
            let delay = Duration::from_secs(60);
            return Limits { capacity: 8, bytes: 4 << 20, batch: 1, delay, requests_at_once: 1 };
        }
    };
    let items =
        |suffix| Setting::shared(&format!("{prefix}_{suffix}"), notices, |s| s.positive("items"));
    let capacity = items("MAX_QUEUE_SIZE").unwrap_or(capacity) as usize;
    let batch = items("MAX_EXPORT_BATCH_SIZE").unwrap_or(512) as usize;
    let delay = Setting::shared(&format!("{prefix}_SCHEDULE_DELAY"), notices, |setting| {
        if setting.value == "0" { Ok(Duration::from_millis(1)) } else { milliseconds(setting) }
    });
    let delay = delay.unwrap_or(Duration::from_secs(1));
    Limits { capacity, bytes, batch: batch.min(capacity), delay, requests_at_once }
}

/// Later sources override earlier ones.
pub fn resource(rank: Option<Rank>, options: &ExportOptions, notices: &Notices) -> Resource {
    let program = std::env::current_exe().ok();
    let program = program.as_deref().and_then(|path| path.file_stem()?.to_str());
    let service_name = |name: &str| KeyValue::new("service.name", name.to_owned());
    // The SDK neither decodes these nor minds a mistake.
    let decoded = |text: &str| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    let listed = Setting::shared("OTEL_RESOURCE_ATTRIBUTES", notices, |setting| {
        setting.pairs(|name, value| Some(KeyValue::new(decoded(name)?, decoded(value)?)))
    });
    let name = Setting::shared("OTEL_SERVICE_NAME", notices, |name| Ok(service_name(&name.value)));
    Resource::builder_empty()
        .with_attributes([
            service_name(program.unwrap_or("unknown_service")),
            // Without it, processes of one service overwrite each other's series.
            KeyValue::new("service.instance.id", uuid::Uuid::new_v4().to_string()),
            KeyValue::new("host.name", gethostname::gethostname().to_string_lossy().into_owned()),
            KeyValue::new("process.pid", i64::from(std::process::id())),
        ])
        .with_attributes(rank.into_iter().flat_map(Rank::attributes))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_attributes(listed.unwrap_or_default())
        .with_attributes(name)
        .with_attributes(
            options.resource.iter().cloned().map(|(key, value)| KeyValue::new(key, value)),
        )
        .with_attributes(options.service_name.iter().map(|name| service_name(&name.value)))
        .with_schema_url([], SCHEMA_URL)
        .build()
}
