//! The three signals, and whether the environment asks for each.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

use super::options::ExportOptions;
use crate::base::names::ERROR_TYPE;
use crate::base::{Error, Loss, Losses, Notices, Setting};

#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    Traces,
    Metrics,
    Logs,
}

impl Signal {
    pub const ALL: [Self; 3] = [Self::Traces, Self::Metrics, Self::Logs];

    pub fn name(self) -> &'static str {
        match self {
            Self::Traces => "traces",
            Self::Metrics => "metrics",
            Self::Logs => "logs",
        }
    }

    pub fn exporter_variable(self) -> String {
        format!("OTEL_{}_EXPORTER", self.name().to_uppercase())
    }

    /// Reports `lost` as the counter of this signal's losses.
    pub fn register_losses(self, lost: Arc<Losses>, meter: &Meter) {
        let (name, unit, what) = match self {
            Self::Traces => ("tracing_gpu.spans_lost", "{span}", "Sampled spans"),
            Self::Logs => ("tracing_gpu.logs_lost", "{log_record}", "Log records"),
            Self::Metrics => ("tracing_gpu.metrics_lost", "{data_point}", "Data points"),
        };
        meter
            .u64_observable_counter(name)
            .with_unit(unit)
            .with_description(format!("{what} that the receiver did not acknowledge"))
            .with_callback(move |counter| {
                for loss in Loss::ALL {
                    counter.observe(lost.of(loss), &[KeyValue::new(ERROR_TYPE, loss.as_str())]);
                }
            })
            .build();
    }

    /// This signal's own `OTEL_EXPORTER_OTLP_…` variable, and the one for all signals.
    fn variables(self, suffix: &str) -> [String; 2] {
        let own = format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.name().to_uppercase());
        [own, format!("OTEL_EXPORTER_OTLP_{suffix}")]
    }

    pub fn own_setting(self, suffix: &str) -> Result<Option<Setting>, Error> {
        Setting::read(&self.variables(suffix)[0])
    }

    /// This signal's own variable, or else the one for all signals.
    pub fn setting(self, suffix: &str) -> Result<Option<Setting>, Error> {
        match self.own_setting(suffix)? {
            None => Setting::read(&self.variables(suffix)[1]),
            own => Ok(own),
        }
    }

    /// Likewise for a [shared](Setting::shared) variable.
    #[cfg(feature = "_otlp")]
    pub fn shared<T>(
        self,
        suffix: &str,
        notices: &Notices,
        parse: impl Fn(&Setting) -> Result<T, Error>,
    ) -> Option<T> {
        self.variables(suffix).iter().find_map(|name| Setting::shared(name, notices, &parse))
    }

    /// The specification exports to localhost unasked, which would make every run without a
    /// collector a failure.
    pub fn is_requested(self, options: &ExportOptions, notices: &Notices) -> Result<bool, Error> {
        let chosen = Setting::shared(&self.exporter_variable(), notices, |setting| {
            let lists = |word| setting.items().any(|item| item.eq_ignore_ascii_case(word));
            let unknown = setting.reject("only otlp and none are known here");
            if !lists("otlp") && !lists("none") {
                return Err(unknown);
            }
            if setting.items().count() > 1 {
                let message = format_args!("{unknown}; the rest of the list is ignored");
                notices.once("settings", setting.name.clone(), message);
            }
            Ok(lists("otlp"))
        });
        chosen.map_or_else(|| Ok(self.endpoint(options)?.is_some()), Ok)
    }

    pub fn endpoint(self, options: &ExportOptions) -> Result<Option<Setting>, Error> {
        options.endpoint.clone().map_or_else(|| self.setting("ENDPOINT"), |given| Ok(Some(given)))
    }
}

pub fn is_sdk_disabled(notices: &Notices) -> bool {
    Setting::shared("OTEL_SDK_DISABLED", notices, Setting::boolean) == Some(true)
}
