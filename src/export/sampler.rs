//! `OTEL_TRACES_SAMPLER`.

use opentelemetry_sdk::trace::Sampler;

use crate::base::{Error, Setting};

/// The SDK reads these too, but answers a mistake by sampling everything.
pub fn from_env() -> Result<Sampler, Error> {
    let Some(setting) = Setting::read("OTEL_TRACES_SAMPLER")? else {
        return Ok(Sampler::ParentBased(Box::new(Sampler::AlwaysOn)));
    };
    let (follows_parent, keeps) = setting.one_of(&[
        ("always_on", (false, Some(true))),
        ("always_off", (false, Some(false))),
        ("traceidratio", (false, None)),
        ("parentbased_always_on", (true, Some(true))),
        ("parentbased_always_off", (true, Some(false))),
        ("parentbased_traceidratio", (true, None)),
    ])?;
    let root = match keeps {
        Some(true) => Sampler::AlwaysOn,
        Some(false) => Sampler::AlwaysOff,
        None => Sampler::TraceIdRatioBased(ratio()?),
    };
    Ok(if follows_parent { Sampler::ParentBased(Box::new(root)) } else { root })
}

fn ratio() -> Result<f64, Error> {
    Setting::read("OTEL_TRACES_SAMPLER_ARG")?.map_or(Ok(1.0), |setting| {
        let ratio = setting.value.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
        ratio.ok_or_else(|| setting.reject("write a fraction from 0 to 1, such as 0.1"))
    })
}
