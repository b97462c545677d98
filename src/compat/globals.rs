//! Sets OpenTelemetry's globals for `init`, except those that the application has set itself.
//!
//! OpenTelemetry 0.33 cannot be asked whether one is set, so each is told from its built-in stand-in
//! by what it does. If a stand-in changes, it passes for the application's, and we set nothing.

use opentelemetry::global;
use opentelemetry::propagation::TextMapCompositePropagator;
#[cfg(feature = "_otlp")]
pub use providers::{offer_meter_provider, offer_tracer_provider};

pub fn offer_propagator(ours: TextMapCompositePropagator) {
    if global::get_text_map_propagator(|current| current.fields().next().is_none()) {
        global::set_text_map_propagator(ours);
    }
}

#[cfg(feature = "_otlp")]
mod providers {
    use opentelemetry::trace::{Span, SpanContext, TraceContextExt, TraceFlags, Tracer};
    use opentelemetry::{Context, global};
    use opentelemetry_sdk::metrics::SdkMeterProvider;
    use opentelemetry_sdk::trace::SdkTracerProvider;

    use crate::base::names::SCOPE;

    /// The stand-in hands the parent back. An SDK, which is told to record nothing, does not.
    pub fn offer_tracer_provider(ours: &SdkTracerProvider) {
        let flags = TraceFlags::default();
        let parent = SpanContext::new(1.into(), 1.into(), flags, true, Default::default());
        let context =
            Context::new().with_remote_span_context(parent.clone()).with_telemetry_suppressed();
        if *global::tracer(SCOPE).start_with_context("", &context).span_context() == parent {
            global::set_tracer_provider(ours.clone());
        }
    }

    /// The stand-in has no state, and a provider that records anything has some.
    pub fn offer_meter_provider(ours: &SdkMeterProvider) {
        if size_of_val(&*global::meter_provider()) == 0 {
            global::set_meter_provider(ours.clone());
        }
    }
}
