//! The standard variables that are not about the receiver.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{Aggregation, Instrument, InstrumentKind, Stream, Temporality};
use opentelemetry_sdk::resource::TelemetryResourceDetector;
use percent_encoding::percent_decode_str;

use super::queue::Limits;
use crate::base::{Error, Rank, Setting};
use crate::export::signal::Signal;

fn positive(setting: Option<Setting>, unit: &str, default: u32) -> Result<u32, Error> {
    setting.map_or(Ok(default), |setting| {
        let number = setting.value.parse().ok().filter(|&number| number > 0);
        number.ok_or_else(|| {
            setting.reject(format!("write a number of {unit} above 0, such as {default}"))
        })
    })
}

fn milliseconds(setting: Option<Setting>, default: u32) -> Result<Duration, Error> {
    Ok(Duration::from_millis(positive(setting, "milliseconds", default)?.into()))
}

/// As the specification says, 0 means none.
pub fn timeout(setting: Option<Setting>, default: u32) -> Result<Duration, Error> {
    match setting {
        Some(setting) if setting.value == "0" => Ok(Duration::from_millis(u32::MAX.into())),
        setting => milliseconds(setting, default),
    }
}

/// Twice the specification's, so that a collector may be away for half a minute.
pub fn export_timeout(signal: Signal) -> Result<Duration, Error> {
    let name = match signal {
        Signal::Traces => "OTEL_BSP_EXPORT_TIMEOUT",
        Signal::Metrics => "OTEL_METRIC_EXPORT_TIMEOUT",
        Signal::Logs => "OTEL_BLRP_EXPORT_TIMEOUT",
    };
    timeout(Setting::read(name)?, 60_000)
}

pub fn temporality() -> Result<Temporality, Error> {
    let choices = [
        ("cumulative", Temporality::Cumulative),
        ("delta", Temporality::Delta),
        ("lowmemory", Temporality::LowMemory),
    ];
    let setting = Signal::Metrics.own_setting("TEMPORALITY_PREFERENCE")?;
    setting.map_or(Ok(Temporality::Cumulative), |setting| setting.one_of(&choices))
}

/// A view for every instrument, which changes nothing unless exponential histograms are asked for.
pub fn histogram_view() -> Result<impl Fn(&Instrument) -> Option<Stream> + use<>, Error> {
    let choices =
        [("explicit_bucket_histogram", false), ("base2_exponential_bucket_histogram", true)];
    let setting = Signal::Metrics.own_setting("DEFAULT_HISTOGRAM_AGGREGATION")?;
    let is_exponential = setting.map_or(Ok(false), |setting| setting.one_of(&choices))?;
    Ok(move |instrument: &Instrument| {
        let buckets = Aggregation::Base2ExponentialHistogram {
            max_size: 160,
            max_scale: 20,
            record_min_max: true,
        };
        let stream = || Stream::builder().with_aggregation(buckets).build().ok();
        (is_exponential && instrument.kind() == InstrumentKind::Histogram).then(stream)?
    })
}

/// The specification's minute would miss most of what a GPU's memory does.
pub fn metric_interval() -> Result<Duration, Error> {
    milliseconds(Setting::read("OTEL_METRIC_EXPORT_INTERVAL")?, 10_000)
}

pub fn queue_limits(signal: Signal) -> Result<Limits, Error> {
    let (prefix, capacity, bytes, requests_at_once) = match signal {
        // Every pending entry may resolve at once, each into a span and its device child.
        Signal::Traces => ("OTEL_BSP", 131_072, 56 << 20, 6),
        Signal::Logs => ("OTEL_BLRP", 16_384, 8 << 20, 1),
        // An item is a whole collection, and a later one repeats its totals.
        Signal::Metrics => {
            let delay = Duration::from_secs(60);
            return Ok(Limits {
                capacity: 8,
                bytes: 4 << 20,
                batch: 1,
                delay,
                requests_at_once: 1,
            });
        }
    };
    let read = |suffix| Setting::read(&format!("{prefix}_{suffix}"));
    let capacity = positive(read("MAX_QUEUE_SIZE")?, "items", capacity)? as usize;
    let batch = positive(read("MAX_EXPORT_BATCH_SIZE")?, "items", 512)? as usize;
    let delay = match read("SCHEDULE_DELAY")? {
        Some(setting) if setting.value == "0" => Duration::from_millis(1),
        setting => milliseconds(setting, 1000)?,
    };
    Ok(Limits { capacity, bytes, batch: batch.min(capacity), delay, requests_at_once })
}

/// Later sources override earlier ones.
pub fn resource(rank: Option<Rank>) -> Result<Resource, Error> {
    let program = std::env::current_exe().ok();
    let program = program.as_deref().and_then(|path| path.file_stem()?.to_str());
    let service_name = |name: &str| KeyValue::new("service.name", name.to_owned());
    // The SDK neither decodes these nor minds a mistake.
    let decoded = |text: &str| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    let given = Setting::read("OTEL_RESOURCE_ATTRIBUTES")?.map(|setting| {
        setting.pairs(|name, value| Some(KeyValue::new(decoded(name)?, decoded(value)?)))
    });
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
        .with_attributes(given.transpose()?.unwrap_or_default())
        .with_attributes(Setting::read("OTEL_SERVICE_NAME")?.map(|name| service_name(&name.value)))
        .build())
}
