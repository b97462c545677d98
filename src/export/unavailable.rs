//! Takes the pipeline's place in a build with neither `http` nor `grpc`.

use opentelemetry::metrics::Meter;

use super::Lost;
use super::signal::Signal;
use crate::base::{Deadline, Error};
use crate::timing::{BoxedLayer, Selection, Timing};

pub enum Pipeline {}

impl Pipeline {
    pub fn from_env(_: &Timing) -> Result<Option<Self>, Error> {
        for signal in Signal::ALL {
            if let Some(name) = signal.requested_by()? {
                let remedy =
                    "this build cannot export; enable tracing-gpu's `http` or `grpc` feature";
                return Err(Error::setting(name, "…", remedy));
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
