//! `OTEL_PROPAGATORS`.

use opentelemetry::propagation::{TextMapCompositePropagator, TextMapPropagator};
use opentelemetry_propagator_b3::{B3Encoding, Propagator};
use opentelemetry_sdk::propagation::{BaggagePropagator, TraceContextPropagator};

use crate::base::{Error, Notices, Setting};

/// `None` if neither the variable nor an export asks for any.
pub fn from_env(
    exports: bool,
    notices: &Notices,
) -> Result<Option<TextMapCompositePropagator>, Error> {
    let default = || Setting { name: String::new(), value: "tracecontext,baggage".into() };
    let Some(setting) = Setting::read("OTEL_PROPAGATORS")?.or_else(|| exports.then(default)) else {
        return Ok(None);
    };
    let mut names: Vec<String> = Vec::new();
    for name in setting.items().map(str::to_lowercase) {
        names.extend((!names.contains(&name)).then_some(name));
    }
    let mut chosen: Vec<Box<dyn TextMapPropagator + Send + Sync>> = Vec::new();
    for name in &names {
        match &**name {
            "tracecontext" => chosen.push(Box::new(TraceContextPropagator::new())),
            "baggage" => chosen.push(Box::new(BaggagePropagator::new())),
            "b3" => chosen.push(Box::new(Propagator::with_encoding(B3Encoding::SingleHeader))),
            "b3multi" => {
                chosen.push(Box::new(Propagator::with_encoding(B3Encoding::MultipleHeader)))
            }
            "none" => {}
            // A cluster may set one of these for all its programs.
            "jaeger" | "xray" | "ottrace" => {
                let remedy = "set a global propagator of your own after init";
                notices.once(
                    "settings",
                    "propagator",
                    format_args!("OTEL_PROPAGATORS: {name} is left out; {remedy}"),
                );
            }
            _ => {
                return Err(setting.reject("list any of: tracecontext, baggage, b3, b3multi, none"));
            }
        }
    }
    Ok(Some(TextMapCompositePropagator::new(chosen)))
}
