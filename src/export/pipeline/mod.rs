//! The SDK's providers, each feeding a queue that one private thread sends from.

// Each file imports only those above it.
mod counters;
mod limits;
mod queue;
mod runtime;

mod new_series;
mod settings;

mod logs;
mod metrics;
mod spans;

mod layers;
mod own_exporter;
mod sending;

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_proto::transform::trace::tonic::group_spans_by_resource_and_scope;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanProcessor};

pub use layers::ExportLayers;
pub use own_exporter::OwnExporter;

use super::otlp::{Destination, Metrics, Sender, Spans};
use super::sampler::Sampling;
use super::signal::{Signal, is_sdk_disabled};
use super::spans::{Outgoing, SpanQueue, SpanSink};
use super::{ExportOptions, ExportedSpans, Lost};
use crate::base::names::scope;
use crate::base::{Deadline, Error, Notices, Rank, Weigh, Worker, finish_by};
use crate::compat::{UnsignedEventFields, globals};
use crate::consumers::Exemplars;
use limits::AttributeLimits;
use own_exporter::Feed;
use queue::{AnyQueue, ExportQueue};
use runtime::{Runtime, Task};

/// A collection of metrics runs the application's callbacks, and must leave this much time for sending.
const SEND_RESERVE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pipeline {
    traces: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
    logs: Option<SdkLoggerProvider>,
    queues: Vec<(Signal, Arc<dyn AnyQueue>)>,
    span_queue: Option<Arc<dyn SpanQueue>>,
    unsigned: UnsignedEventFields,
    runtime: Option<Runtime>,
    /// The thread of the application's own exporter.
    own_exporter: Option<Worker>,
}

/// Putting it together.
impl Pipeline {
    /// Returns `None` if nothing is to be exported. `processor` makes the span processor, by way of
    /// which spans come back to our queue once they have their GPU time.
    pub fn start<P: SpanProcessor + 'static>(
        options: &ExportOptions,
        own: Option<OwnExporter>,
        rank: Option<Rank>,
        spans: ExportedSpans,
        exemplars: &Arc<Exemplars>,
        notices: &Arc<Notices>,
        processor: impl FnOnce(SpanSink) -> P,
    ) -> Result<Option<Self>, Error> {
        if is_sdk_disabled(notices) {
            return Ok(None);
        }
        let is_sent = |signal: &Signal| match signal {
            Signal::Traces => own.is_none(),
            Signal::Metrics => true,
            // An application that exports its spans keeps its logs too.
            Signal::Logs => options.trace_ids.is_none(),
        };
        let signals = Signal::ALL.into_iter().filter(is_sent);
        let destinations =
            signals.filter_map(|s| Destination::new(s, options, notices).transpose());
        let mut destinations: Vec<_> = destinations.collect::<Result<_, _>>()?;
        let own = own.filter(|_| spans != ExportedSpans::None);
        destinations.retain(|to| to.signal != Signal::Traces || spans != ExportedSpans::None);
        if destinations.is_empty() && own.is_none() {
            return Ok(None);
        }

        let mut pipeline = Self::default();
        // Every signal must have the same one, with the same instance id.
        let resource = settings::resource(rank, options, notices);
        if let Some(own) = own {
            let (queue, finish) = pipeline.add_span_queue(notices);
            let (resource, finish, notices) = (resource.clone(), Box::new(finish), notices.clone());
            pipeline.own_exporter = Some(own.start(Feed { queue, resource, finish, notices })?);
        }
        let tasks = destinations
            .into_iter()
            .map(|to| pipeline.add_signal(to, &resource, exemplars, notices));
        let tasks = Vec::from_iter(tasks);
        if let Some(queue) = pipeline.span_queue.clone().filter(|_| options.trace_ids.is_none()) {
            let provider = SdkTracerProvider::builder()
                .with_span_processor(processor(SpanSink::Queue(queue)))
                .with_sampler(Sampling::new(options, notices))
                .with_span_limits(limits::for_spans(notices));
            pipeline.traces = Some(provider.with_resource(resource).build());
        }
        pipeline.runtime = (!tasks.is_empty()).then(|| Runtime::start(tasks)).transpose()?;
        Ok(Some(pipeline))
    }

    /// Adds the signal's provider and queue, and returns the task that empties that queue.
    fn add_signal(
        &mut self,
        to: Destination,
        resource: &Resource,
        exemplars: &Arc<Exemplars>,
        notices: &Arc<Notices>,
    ) -> Task {
        let (signal, sender) = (to.signal, Sender::new(to, notices.clone()));
        let encoded_resource = ResourceAttributesWithSchema::from(resource);
        match signal {
            Signal::Traces => {
                let (queue, finish) = self.add_span_queue(notices);
                sending::task(queue, sender, move |spans| Spans {
                    resource_spans: group_spans_by_resource_and_scope(
                        finish(spans),
                        &encoded_resource,
                    ),
                })
            }
            Signal::Metrics => {
                let queue = self.add_queue(signal, notices);
                self.metrics = Some(metrics::provider(
                    queue.clone(),
                    resource.clone(),
                    exemplars.clone(),
                    notices,
                ));
                sending::task(queue, sender, |collections| Metrics {
                    resource_metrics: collections
                        .into_iter()
                        .flat_map(|one| one.resource_metrics)
                        .collect(),
                })
            }
            Signal::Logs => {
                let queue = self.add_queue(signal, notices);
                let provider = SdkLoggerProvider::builder()
                    .with_log_processor(logs::EnqueueLogs(queue.clone()));
                self.logs = Some(provider.with_resource(resource.clone()).build());
                let limits = AttributeLimits::from_env("LOGRECORD", notices);
                sending::task(queue, sender, move |all| {
                    logs::request(&all, &encoded_resource, limits)
                })
            }
        }
    }

    /// Returns the queue of spans, and what makes a batch of them ready to leave.
    fn add_span_queue(
        &mut self,
        notices: &Arc<Notices>,
    ) -> (Arc<ExportQueue<Outgoing>>, impl Fn(Vec<Outgoing>) -> Vec<SpanData> + Send + use<>) {
        let queue = self.add_queue(Signal::Traces, notices);
        self.span_queue = Some(queue.clone());
        let (limits, unsigned) =
            (AttributeLimits::from_env("SPAN", notices), self.unsigned.clone());
        (queue, move |batch| spans::finish(batch, limits, &unsigned))
    }

    fn add_queue<T>(&mut self, signal: Signal, notices: &Arc<Notices>) -> Arc<ExportQueue<T>>
    where
        T: Weigh + Send + 'static,
    {
        let limits = settings::queue_limits(signal, notices);
        let queue = Arc::new(ExportQueue::new(signal, limits, notices.clone()));
        self.queues.push((signal, queue.clone()));
        queue
    }
}

/// Using it.
impl Pipeline {
    fn queue(&self, wanted: Signal) -> Option<&Arc<dyn AnyQueue>> {
        self.queues.iter().find(|(signal, _)| *signal == wanted).map(|(_, queue)| queue)
    }

    fn lost(&self, signal: Signal) -> u64 {
        self.queue(signal).map_or(0, |queue| queue.lost().total())
    }

    pub fn layers(&self) -> ExportLayers {
        let lost = |signal| Some(self.queue(signal)?.lost().clone());
        ExportLayers {
            traces: self.traces.clone().zip(lost(Signal::Traces)),
            logs: self.logs.clone().zip(lost(Signal::Logs)),
            span_queue: self.span_queue.clone(),
            unsigned: self.unsigned.clone(),
        }
    }

    pub fn meter(&self) -> Option<Meter> {
        self.metrics.as_ref().map(|provider| provider.meter_with_scope(scope()))
    }

    /// Reports what each signal has lost.
    pub fn register_metrics(&self, meter: &Meter) {
        for (signal, queue) in &self.queues {
            signal.register_losses(queue.lost().clone(), meter);
        }
    }

    /// Lets the application's own OpenTelemetry calls use this pipeline, unless it has providers.
    pub fn make_global(&self) {
        if let Some(provider) = &self.traces {
            globals::offer_tracer_provider(provider);
        }
        if let Some(provider) = &self.metrics {
            globals::offer_meter_provider(provider);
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
        if let Some(runtime) = &self.runtime {
            runtime.stop(deadline);
        }
        if let Some(thread) = &self.own_exporter {
            thread.join(deadline);
        }
        Lost { spans: self.lost(Signal::Traces), logs: self.lost(Signal::Logs) }
    }

    // The SDK's metric calls ignore timeouts.
    fn collect_metrics(&self, deadline: Deadline, collect: fn(&SdkMeterProvider) -> bool) -> bool {
        self.metrics.clone().is_none_or(|provider| {
            finish_by(deadline.leaving(SEND_RESERVE), move || collect(&provider)) == Some(true)
        })
    }

    fn send_queued(&self, deadline: Deadline) -> bool {
        let targets = Vec::from_iter(self.queues.iter().map(|(_, queue)| queue.send_now()));
        let mut is_done = true;
        for ((_, queue), target) in self.queues.iter().zip(targets) {
            is_done &= queue.wait_for(target, deadline);
        }
        is_done
    }
}

impl Drop for Pipeline {
    /// Set-up may have failed after the thread of the application's exporter was started.
    fn drop(&mut self) {
        if let Some(spans) = self.queue(Signal::Traces).filter(|_| self.own_exporter.is_some()) {
            spans.close();
        }
    }
}
