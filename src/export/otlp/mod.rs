//! The SDK's providers, each feeding a queue that one private thread sends from.

mod adapters;
mod batch;
mod client;
mod delivery;
mod destination;
mod encode;
#[cfg(feature = "grpc")]
mod grpc;
#[cfg(feature = "http")]
mod http;
mod limits;
mod logs;
mod queue;
mod runtime;
mod sender;
mod settings;
#[cfg(feature = "tls")]
mod tls;
mod weight;

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry::trace::TracerProvider;
use opentelemetry::{InstrumentationScope, global};
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::Layer;

use super::signal::Signal;
use super::{Lost, sampler};
use crate::base::names::SCOPE;
use crate::base::{Deadline, Error, finish_by};
use crate::sys::{SkipHidden, UntilThreadEnds};
use crate::timing::{BoxedLayer, Selection, SpanExport, Timing, was_stored};
use adapters::{Enqueue, EnqueueMetrics};
use destination::Destination;
use limits::Length;
use queue::{Progress, Queue};
use runtime::Runtime;
use sender::Sender;

/// What the last collection of metrics, which runs the application's callbacks, leaves for sending.
const SEND_RESERVE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pipeline {
    traces: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
    logs: Option<SdkLoggerProvider>,
    queues: Vec<(Signal, Arc<dyn Progress>)>,
    runtime: Option<Runtime>,
}

fn scope() -> InstrumentationScope {
    InstrumentationScope::builder(SCOPE).with_version(env!("CARGO_PKG_VERSION")).build()
}

impl Pipeline {
    /// `None` if the environment asks for no export.
    pub fn from_env(timing: &Timing) -> Result<Option<Self>, Error> {
        let destinations =
            Signal::ALL.into_iter().filter_map(|s| Destination::from_env(s).transpose());
        let destinations: Vec<_> = destinations.collect::<Result<_, _>>()?;
        if destinations.is_empty() {
            return Ok(None);
        }
        let (mut pipeline, mut tasks) = (Self::default(), Vec::new());
        // Every signal must have the same one, with the same instance id.
        let resource = settings::resource(timing.statistics().rank)?;
        for destination in destinations {
            let signal = destination.signal;
            if signal == Signal::Traces && timing.spans == SpanExport::None {
                continue;
            }
            let sender =
                Sender::new(destination, encode::resource(&resource), timing.notices().clone())?;
            let sizes = settings::queue_limits(signal)?;
            let resource = resource.clone();
            macro_rules! enqueue {
                ($encoder:expr) => {{
                    let queue = Arc::new(Queue::new(signal, sizes, timing.notices().clone()));
                    tasks.push(delivery::task(queue.clone(), sender, $encoder));
                    pipeline.queues.push((signal, queue.clone()));
                    Enqueue(queue)
                }};
            }
            match signal {
                Signal::Traces => {
                    let (length, span_limits) = (Length::from_env("SPAN")?, limits::for_spans()?);
                    let count = span_limits.max_attributes_per_span as usize;
                    let queue = enqueue!(move |spans| encode::spans(spans, length, count));
                    let provider = SdkTracerProvider::builder()
                        .with_span_processor(timing.own_processor(Arc::new(queue)))
                        .with_sampler(sampler::from_env()?)
                        .with_span_limits(span_limits);
                    pipeline.traces = Some(provider.with_resource(resource).build());
                }
                Signal::Metrics => {
                    let exporter =
                        EnqueueMetrics(enqueue!(encode::metrics), settings::temporality()?);
                    let reader = PeriodicReader::builder(exporter)
                        .with_interval(settings::metric_interval()?);
                    let provider =
                        SdkMeterProvider::builder().with_view(settings::histogram_view()?);
                    pipeline.metrics =
                        Some(provider.with_reader(reader.build()).with_resource(resource).build());
                }
                Signal::Logs => {
                    let (length, count) =
                        (Length::from_env("LOGRECORD")?, limits::log_attributes()?);
                    let processor = enqueue!(move |logs| encode::logs(logs, length, count));
                    let provider = SdkLoggerProvider::builder().with_log_processor(processor);
                    pipeline.logs = Some(provider.with_resource(resource).build());
                }
            }
        }
        if tasks.is_empty() {
            return Ok(None);
        }
        pipeline.runtime = Some(Runtime::start(tasks)?);
        if let Some((meter, spans)) = pipeline.meter().zip(pipeline.queue(Signal::Traces)) {
            spans.lost().register_as_spans_lost(&meter);
        }
        Ok(Some(pipeline))
    }

    fn queue(&self, wanted: Signal) -> Option<&Arc<dyn Progress>> {
        self.queues.iter().find(|(signal, _)| *signal == wanted).map(|(_, queue)| queue)
    }

    fn lost(&self, signal: Signal) -> u64 {
        self.queue(signal).map_or(0, |queue| queue.lost().total())
    }

    /// For [`Timing::layers_with`].
    pub fn layers(&self, selection: &Selection) -> Vec<BoxedLayer> {
        let traces = self.traces.iter().zip(self.queue(Signal::Traces)).map(|(provider, queue)| {
            let for_events = || {
                let tracer = provider.tracer_with_scope(scope());
                tracing_opentelemetry::layer().with_tracer(tracer).with_tracked_inactivity(false)
            };
            // A span's `Source` stands in for these, but its events need their location.
            let for_spans =
                for_events().with_location(false).with_threads(false).with_target(false);
            let layer =
                UntilThreadEnds { for_spans, for_events: for_events(), lost: queue.lost().clone() };
            if selection.has_stored_spans() {
                let filtered = layer.with_filter(selection.clone());
                SkipHidden { filtered, is_hidden: was_stored }.boxed()
            } else {
                layer.boxed()
            }
        });
        let logs = (self.logs.iter().zip(self.queue(Signal::Logs)))
            .map(|(provider, queue)| logs::LogLayer::new(provider, queue.lost().clone()).boxed());
        traces.chain(logs).collect()
    }

    pub fn meter(&self) -> Option<Meter> {
        self.metrics.as_ref().map(|provider| provider.meter_with_scope(scope()))
    }

    /// Lets the application's own OpenTelemetry calls use this pipeline.
    pub fn make_global(&self) {
        if let Some(provider) = &self.traces {
            global::set_tracer_provider(provider.clone());
        }
        if let Some(provider) = &self.metrics {
            global::set_meter_provider(provider.clone());
        }
    }

    /// Whether everything queued so far was sent in time, and no span was lost meanwhile.
    pub fn flush(&self, deadline: Deadline) -> bool {
        let lost_before = self.lost(Signal::Traces);
        let collected = self.collect_metrics(deadline, |provider| provider.force_flush().is_ok());
        self.send_queued(deadline) && collected && self.lost(Signal::Traces) == lost_before
    }

    pub fn shutdown(&self, deadline: Deadline) -> Lost {
        self.queues.iter().for_each(|(_, queue)| queue.begin_closing(deadline));
        self.collect_metrics(deadline, |provider| provider.shutdown().is_ok());
        self.send_queued(deadline);
        self.queues.iter().for_each(|(_, queue)| queue.close());
        self.runtime.as_ref().inspect(|runtime| runtime.stop(deadline));
        Lost { spans: self.lost(Signal::Traces), logs: self.lost(Signal::Logs) }
    }

    // The SDK's metric calls ignore timeouts.
    fn collect_metrics(&self, deadline: Deadline, collect: fn(&SdkMeterProvider) -> bool) -> bool {
        self.metrics.clone().is_none_or(|provider| {
            finish_by(deadline.leaving(SEND_RESERVE), move || collect(&provider)) == Some(true)
        })
    }

    fn send_queued(&self, deadline: Deadline) -> bool {
        let targets: Vec<_> =
            self.queues.iter().map(|(_, queue)| (queue, queue.send_now())).collect();
        targets.into_iter().filter(|(queue, target)| !queue.wait_for(*target, deadline)).count()
            == 0
    }
}
