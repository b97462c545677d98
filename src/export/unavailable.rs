//! Takes the pipeline's place in a build with neither `http` nor `grpc`.

use opentelemetry::metrics::Meter;

use super::signal::{Signal, is_sdk_disabled};
use super::{ExportOptions, Lost};
use crate::base::{Deadline, Error};
use crate::timing::{BoxedLayer, Timing};

pub enum OwnExporter {}

pub enum Pipeline {}

impl Pipeline {
    pub fn start(
        timing: &Timing,
        options: &ExportOptions,
        _: Option<OwnExporter>,
    ) -> Result<Option<Self>, Error> {
        let remedy = "this build cannot export; enable tracing-gpu's `http` or `grpc` feature";
        let notices = timing.notices();
        for signal in Signal::ALL {
            if !is_sdk_disabled(notices) && signal.is_requested(options, notices)? {
                match signal.endpoint(options)? {
                    Some(endpoint) => return Err(Error::setting(endpoint.name, "…", remedy)),
                    None => {
                        notices.ignore(&Error::setting(signal.exporter_variable(), "otlp", remedy))
                    }
                }
            }
        }
        Ok(None)
    }

    pub fn layers<S>(&self, _: &Timing) -> Vec<BoxedLayer<S>> {
        match *self {}
    }

    pub fn meter(&self) -> Option<Meter> {
        match *self {}
    }

    pub fn make_global(&self) {
        match *self {}
    }

    pub fn flush(&self, _: Deadline) -> bool {
        match *self {}
    }

    pub fn shutdown(&self, _: Deadline) -> Lost {
        match *self {}
    }
}
