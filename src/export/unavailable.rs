//! Takes the pipeline's place in a build with neither `http` nor `grpc`.

use opentelemetry::metrics::Meter;

use super::Lost;
use super::signal::{Signal, is_sdk_disabled};
use crate::base::{Deadline, Error};
use crate::timing::{BoxedLayer, Selection, Timing};

pub enum OwnExporter {}

pub enum Pipeline {}

impl Pipeline {
    pub fn start(timing: &Timing, _: Option<OwnExporter>) -> Result<Option<Self>, Error> {
        let remedy = "this build cannot export; enable tracing-gpu's `http` or `grpc` feature";
        let notices = timing.notices();
        for signal in Signal::ALL {
            if !is_sdk_disabled(notices) && signal.is_requested(notices)? {
                match signal.setting("ENDPOINT")? {
                    Some(endpoint) => return Err(Error::setting(endpoint.name, "…", remedy)),
                    None => {
                        notices.ignore(&Error::setting(signal.exporter_variable(), "otlp", remedy))
                    }
                }
            }
        }
        Ok(None)
    }

    pub fn layers(&self, _: &Selection) -> Vec<BoxedLayer> {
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
