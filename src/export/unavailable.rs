//! Takes the pipeline's place in a build with neither `http` nor `grpc`.

use std::sync::Arc;

use opentelemetry::metrics::Meter;

use super::signal::{Signal, is_sdk_disabled};
use super::spans::SpanSink;
use super::{ExportOptions, ExportedSpans, Lost};
use crate::base::{Deadline, Error, Notices, Rank};
use crate::consumers::Exemplars;

pub enum OwnExporter {}

pub enum ExportLayers {}

pub enum Pipeline {}

impl Pipeline {
    pub fn start<P>(
        options: &ExportOptions,
        _: Option<OwnExporter>,
        _: Option<Rank>,
        _: ExportedSpans,
        _: &Arc<Exemplars>,
        notices: &Arc<Notices>,
        _: impl FnOnce(SpanSink) -> P,
    ) -> Result<Option<Self>, Error> {
        let remedy = "this build cannot export; enable tracing-gpu's `http` or `grpc` feature";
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

    pub fn layers(&self) -> ExportLayers {
        match *self {}
    }

    pub fn meter(&self) -> Option<Meter> {
        match *self {}
    }

    pub fn register_metrics(&self, _: &Meter) {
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
