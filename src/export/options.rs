//! What the builder was told about export, which wins over the `OTEL_*` variables.

use opentelemetry_sdk::trace::ShouldSample;

use super::spans::TraceIds;
use crate::base::Setting;

/// It has no `Debug`, since its headers and endpoint may be secrets.
#[derive(Default)]
pub struct ExportOptions {
    pub endpoint: Option<Setting>,
    pub protocol: Option<Setting>,
    pub headers: Vec<(String, String)>,
    pub service_name: Option<Setting>,
    pub resource: Vec<(String, String)>,
    pub sampler: Option<Box<dyn ShouldSample>>,
    /// The fraction to keep of the spans of each of these names.
    pub named_ratios: Vec<(String, f64)>,
    pub trace_ids: Option<TraceIds>,
}

impl ExportOptions {
    /// The builder's first call that was about sampling.
    pub fn sampling_call(&self) -> Option<&'static str> {
        first_made([
            ("Builder::sampler", self.sampler.is_some()),
            ("Builder::sample_named", !self.named_ratios.is_empty()),
        ])
    }

    /// The builder's first call that was about export at all.
    pub fn any_call(&self) -> Option<&'static str> {
        let about_receiver = first_made([
            ("Builder::endpoint", self.endpoint.is_some()),
            ("Builder::protocol", self.protocol.is_some()),
            ("Builder::header", !self.headers.is_empty()),
            ("Builder::service_name", self.service_name.is_some()),
            ("Builder::resource_attribute", !self.resource.is_empty()),
        ]);
        about_receiver.or(self.sampling_call())
    }
}

fn first_made(calls: impl IntoIterator<Item = (&'static str, bool)>) -> Option<&'static str> {
    calls.into_iter().find(|&(_, was_made)| was_made).map(|(name, _)| name)
}
