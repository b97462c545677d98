//! `OTEL_PROPAGATORS`.

use opentelemetry::propagation::{TextMapCompositePropagator, TextMapPropagator};
use opentelemetry_propagator_b3::{B3Encoding, Propagator};
use opentelemetry_sdk::propagation::{BaggagePropagator, TraceContextPropagator};

use crate::base::{Notices, Setting};

type Boxed = Box<dyn TextMapPropagator + Send + Sync>;

/// Returns `None` if neither the variable nor an export asks for any.
pub fn from_env(exports: bool, notices: &Notices) -> Option<TextMapCompositePropagator> {
    let listed = Setting::shared("OTEL_PROPAGATORS", notices, |setting| {
        let mut names: Vec<String> = Vec::new();
        for name in setting.items().map(str::to_lowercase) {
            names.extend((!names.contains(&name)).then_some(name));
        }
        let chosen = Vec::from_iter(names.iter().filter_map(|name| named(name)));
        names.retain(|name| name != "none" && named(name).is_none());
        let remedy = "list any of tracecontext, baggage, b3, b3multi and none, or set a global \
                      propagator of your own after init";
        if !names.is_empty() && chosen.is_empty() {
            return Err(setting.reject(remedy));
        }
        if !names.is_empty() {
            let message = format!("OTEL_PROPAGATORS: {:?} is left out; {remedy}", names.join(","));
            notices.once("settings", "OTEL_PROPAGATORS", message);
        }
        Ok(chosen)
    });
    let default = || ["tracecontext", "baggage"].into_iter().filter_map(named).collect();
    listed.or_else(|| exports.then(default)).map(TextMapCompositePropagator::new)
}

fn named(name: &str) -> Option<Boxed> {
    Some(match name {
        "tracecontext" => Box::new(TraceContextPropagator::new()),
        "baggage" => Box::new(BaggagePropagator::new()),
        "b3" => Box::new(Propagator::with_encoding(B3Encoding::SingleHeader)),
        "b3multi" => Box::new(Propagator::with_encoding(B3Encoding::MultipleHeader)),
        _ => return None,
    })
}
