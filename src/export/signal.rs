//! The three signals, and whether the environment asks for each.

use crate::base::{Error, Setting};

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

    /// This signal's own `OTEL_EXPORTER_OTLP_…` variable.
    pub fn own_setting(self, suffix: &str) -> Result<Option<Setting>, Error> {
        Setting::read(&format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.name().to_uppercase()))
    }

    /// This signal's own variable, or else the one for all signals.
    pub fn setting(self, suffix: &str) -> Result<Option<Setting>, Error> {
        match self.own_setting(suffix)? {
            None => Setting::read(&format!("OTEL_EXPORTER_OTLP_{suffix}")),
            own => Ok(own),
        }
    }

    /// The name of the variable that asks for this signal, if one does. The specification exports
    /// to localhost unasked, which would make every run without a collector a failure.
    pub fn requested_by(self) -> Result<Option<String>, Error> {
        if Setting::read("OTEL_SDK_DISABLED")?.map(|s| s.boolean()).transpose()? == Some(true) {
            return Ok(None);
        }
        Ok(match Setting::read(&self.exporter_variable())? {
            Some(choice) => {
                choice.one_of(&[("otlp", true), ("none", false)])?.then_some(choice.name)
            }
            None => self.setting("ENDPOINT")?.map(|endpoint| endpoint.name),
        })
    }
}
