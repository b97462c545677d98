//! `OTEL_TRACES_SAMPLER`.

use opentelemetry_sdk::trace::Sampler;

use crate::base::{Notices, Setting};

/// The SDK reads these too, but does not mention a mistake.
pub fn from_env(notices: &Notices) -> Sampler {
    let choice = Setting::shared("OTEL_TRACES_SAMPLER", notices, |setting| {
        setting.one_of(&[
            ("always_on", (false, Some(true))),
            ("always_off", (false, Some(false))),
            ("traceidratio", (false, None)),
            ("parentbased_always_on", (true, Some(true))),
            ("parentbased_always_off", (true, Some(false))),
            ("parentbased_traceidratio", (true, None)),
        ])
    });
    let (follows_parent, keeps) = choice.unwrap_or((true, Some(true)));
    let root = match keeps {
        Some(true) => Sampler::AlwaysOn,
        Some(false) => Sampler::AlwaysOff,
        None => Sampler::TraceIdRatioBased(ratio(notices).unwrap_or(1.0)),
    };
    if follows_parent { Sampler::ParentBased(Box::new(root)) } else { root }
}

fn ratio(notices: &Notices) -> Option<f64> {
    Setting::shared("OTEL_TRACES_SAMPLER_ARG", notices, |setting| {
        let ratio = setting.value.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
        ratio.ok_or_else(|| setting.reject("write a fraction from 0 to 1, such as 0.1"))
    })
}
