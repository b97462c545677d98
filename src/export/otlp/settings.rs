//! The standard variables that are not about the receiver.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};

use super::queue::Limits;
use crate::base::{Error, Rank, Setting};
use crate::export::signal::Signal;

pub fn positive(setting: Option<Setting>, unit: &str, default: u32) -> Result<u32, Error> {
    setting.map_or(Ok(default), |setting| {
        let number = setting.value.parse().ok().filter(|&number| number > 0);
        number.ok_or_else(|| {
            setting.reject(format!("write a number of {unit} above 0, such as {default}"))
        })
    })
}

pub fn milliseconds(setting: Option<Setting>, default: u32) -> Result<Duration, Error> {
    Ok(Duration::from_millis(positive(setting, "milliseconds", default)?.into()))
}

/// The specification's minute would miss most of what a GPU's memory does.
pub fn metric_interval() -> Result<Duration, Error> {
    milliseconds(Setting::read("OTEL_METRIC_EXPORT_INTERVAL")?, 10_000)
}

pub fn queue_limits(signal: Signal) -> Result<Limits, Error> {
    let (prefix, capacity, bytes, requests_at_once) = match signal {
        // Every pending entry may resolve at once, each into a span and its device child.
        Signal::Traces => ("OTEL_BSP", 131_072, 64 << 20, 6),
        Signal::Logs => ("OTEL_BLRP", 16_384, 16 << 20, 1),
        // An item is a whole collection, and a later one repeats its totals.
        Signal::Metrics => {
            let delay = Duration::from_secs(60);
            return Ok(Limits {
                capacity: 8,
                bytes: 8 << 20,
                batch: 1,
                delay,
                requests_at_once: 1,
            });
        }
    };
    let read = |suffix| Setting::read(&format!("{prefix}_{suffix}"));
    let capacity = positive(read("MAX_QUEUE_SIZE")?, "items", capacity)? as usize;
    let batch = positive(read("MAX_EXPORT_BATCH_SIZE")?, "items", 512)? as usize;
    let delay = milliseconds(read("SCHEDULE_DELAY")?, 1000)?;
    Ok(Limits { capacity, bytes, batch: batch.min(capacity), delay, requests_at_once })
}

/// Later sources override earlier ones.
pub fn resource(rank: Option<Rank>) -> Result<Resource, Error> {
    let program = std::env::current_exe().ok();
    let program = program.as_deref().and_then(|path| path.file_stem()?.to_str());
    let service_name = |name: &str| KeyValue::new("service.name", name.to_owned());
    Ok(Resource::builder_empty()
        .with_attributes([
            service_name(program.unwrap_or("unknown_service")),
            // Without it, processes of one service overwrite each other's series.
            KeyValue::new("service.instance.id", uuid::Uuid::new_v4().to_string()),
            KeyValue::new("host.name", gethostname::gethostname().to_string_lossy().into_owned()),
            KeyValue::new("process.pid", i64::from(std::process::id())),
        ])
        .with_attributes(rank.into_iter().flat_map(Rank::attributes))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(Setting::read("OTEL_SERVICE_NAME")?.map(|name| service_name(&name.value)))
        .build())
}
