//! The SDK's providers, each feeding a queue that one private thread sends from.

// Each file imports only those above it.
mod counters;
mod event_fields;
mod limits;
mod logs;
mod non_finite;
mod runtime;
mod weight;

mod attributes;
mod new_series;
mod queue;

mod adapters;
mod delivery;
mod own_exporter;
mod settings;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider, Temporality};
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData};
use tracing::Subscriber;
use tracing_subscriber::Layer;
use tracing_subscriber::registry::LookupSpan;

pub use own_exporter::OwnExporter;

use super::globals;
use super::otlp::{Destination, Encoder, Sender};
use super::sampler::Sampling;
use super::signal::{Signal, is_sdk_disabled};
use super::{ExportOptions, Lost};
use crate::base::names::scope;
use crate::base::{Deadline, Error, Notices, Worker, finish_by, lock};
use crate::gauges::CounterStarts;
use crate::sys::{SkipHidden, UnlessRivalled, UntilThreadEnds};
use crate::timing::{BoxedLayer, Outgoing, SpanExport, Timing, was_stored};
use adapters::{Enqueue, EnqueueMetrics};
use counters::Counters;
use event_fields::UnsignedEventFields;
use limits::AttributeLimits;
use new_series::NewSeries;
use queue::{AnyQueue, ExportQueue};
use runtime::{Runtime, Task};
use weight::Weigh;

/// What the last collection of metrics, which runs the application's callbacks, leaves for sending.
const SEND_RESERVE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pipeline {
    traces: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
    logs: Option<SdkLoggerProvider>,
    queues: Vec<(Signal, Arc<dyn AnyQueue>)>,
    unsigned: UnsignedEventFields,
    runtime: Option<Runtime>,
    /// The thread of the application's own exporter.
    own_exporter: Mutex<Option<Worker>>,
}

/// Putting it together.
impl Pipeline {
    /// Returns `None` if nothing is to be exported.
    pub fn start(
        timing: &Timing,
        options: &ExportOptions,
        own: Option<OwnExporter>,
    ) -> Result<Option<Self>, Error> {
        let notices = timing.notices();
        if is_sdk_disabled(notices) {
            return Ok(None);
        }
        let is_sent = |signal: &Signal| match signal {
            Signal::Traces => own.is_none(),
            Signal::Metrics => true,
            // An application that exports its spans keeps its logs too.
            Signal::Logs => !timing.has_trace_ids(),
        };
        let signals = Signal::ALL.into_iter().filter(is_sent);
        let destinations =
            signals.filter_map(|s| Destination::new(s, options, notices).transpose());
        let mut destinations: Vec<_> = destinations.collect::<Result<_, _>>()?;
        let own = own.filter(|_| timing.spans != SpanExport::None);
        destinations.retain(|to| to.signal != Signal::Traces || timing.spans != SpanExport::None);
        if destinations.is_empty() && own.is_none() {
            return Ok(None);
        }

        let mut pipeline = Self::default();
        // Every signal must have the same one, with the same instance id.
        let resource = settings::resource(timing.statistics().rank, options, notices);
        if let Some(own) = own {
            let (queue, finish) = pipeline.add_traces(timing, options, &resource);
            let thread = own.start(queue, resource.clone(), finish, notices.clone())?;
            pipeline.own_exporter = Mutex::new(Some(thread));
        }
        let tasks =
            destinations.into_iter().map(|to| pipeline.add_signal(to, timing, options, &resource));
        let tasks = Vec::from_iter(tasks);
        pipeline.runtime = (!tasks.is_empty()).then(|| Runtime::start(tasks)).transpose()?;
        if let Some(meter) = pipeline.meter() {
            for (signal, queue) in &pipeline.queues {
                queue.lost().register(&meter, signal.lost_metric());
            }
        }
        Ok(Some(pipeline))
    }

    /// Adds the signal's provider and queue, and returns the task that empties that queue.
    fn add_signal(
        &mut self,
        to: Destination,
        timing: &Timing,
        options: &ExportOptions,
        resource: &Resource,
    ) -> Task {
        let (signal, notices) = (to.signal, timing.notices());
        let (encoder, sender) = (Encoder::new(&to, resource), Sender::new(to, notices.clone()));
        match signal {
            Signal::Traces => {
                let (queue, finish) = self.add_traces(timing, options, resource);
                delivery::task(queue, sender, move |spans| encoder.spans(finish(spans)))
            }
            Signal::Metrics => {
                let (queue, temporality) =
                    (self.add_queue(signal, notices), settings::temporality(notices));
                let as_deltas = temporality == Temporality::Delta;
                let new_series = NewSeries::new(as_deltas);
                let observed_view = new_series.view(CounterStarts::find());
                let exporter = EnqueueMetrics {
                    queue: queue.clone(),
                    temporality,
                    new_series: new_series.into(),
                    counters: Counters::new(as_deltas, CounterStarts::find()).into(),
                };
                let reader = PeriodicReader::builder(exporter)
                    .with_interval(settings::metric_interval(notices));
                let provider = SdkMeterProvider::builder()
                    .with_view(settings::histogram_view(notices))
                    .with_view(settings::gpu_time_view)
                    .with_view(observed_view)
                    .with_reader(reader.build());
                self.metrics = Some(provider.with_resource(resource.clone()).build());
                delivery::task(queue, sender, move |collections| {
                    encoder.metrics(collections.drain(..))
                })
            }
            Signal::Logs => {
                let queue = self.add_queue(signal, notices);
                let provider =
                    SdkLoggerProvider::builder().with_log_processor(Enqueue(queue.clone()));
                self.logs = Some(provider.with_resource(resource.clone()).build());
                let limits = AttributeLimits::from_env("LOGRECORD", notices);
                delivery::task(queue, sender, move |logs| {
                    encoder.logs(logs, |record| attributes::finish_log(record, limits))
                })
            }
        }
    }

    /// Returns the queue of spans, and what makes a batch of them ready to leave.
    fn add_traces(
        &mut self,
        timing: &Timing,
        options: &ExportOptions,
        resource: &Resource,
    ) -> (Arc<ExportQueue<Outgoing>>, impl Fn(&mut Vec<Outgoing>) -> Vec<SpanData> + Send + use<>)
    {
        let notices = timing.notices();
        let queue = self.add_queue(Signal::Traces, notices);
        let enqueue = Arc::new(Enqueue(queue.clone()));
        timing.set_span_queue(enqueue.clone());
        if !timing.has_trace_ids() {
            let provider = SdkTracerProvider::builder()
                .with_span_processor(timing.own_processor(enqueue))
                .with_sampler(Sampling::new(options, notices))
                .with_span_limits(limits::for_spans(notices));
            self.traces = Some(provider.with_resource(resource.clone()).build());
        }
        let (limits, unsigned) =
            (AttributeLimits::from_env("SPAN", notices), self.unsigned.clone());
        (queue, move |batch| attributes::finish_spans(batch, limits, &unsigned))
    }

    fn add_queue<T>(&mut self, signal: Signal, notices: &Arc<Notices>) -> Arc<ExportQueue<T>>
    where
        T: Weigh + Send + 'static,
    {
        let queue = Arc::new(ExportQueue::new(
            signal,
            settings::queue_limits(signal, notices),
            notices.clone(),
        ));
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

    /// For [`Timing::layers_with`].
    pub fn layers<S>(&self, timing: &Timing) -> Vec<BoxedLayer<S>>
    where
        S: Subscriber + for<'a> LookupSpan<'a> + Send + Sync,
    {
        let selection = &timing.selection;
        let traces = self.traces.iter().zip(self.queue(Signal::Traces)).map(|(provider, queue)| {
            let for_events = || {
                let tracer = provider.tracer_with_scope(scope());
                tracing_opentelemetry::layer().with_tracer(tracer).with_tracked_inactivity(false)
            };
            // A span's `Source` stands in for these, but its events need their location.
            let for_spans =
                for_events().with_location(false).with_threads(false).with_target(false);
            let for_events = self.unsigned.clone().and_then(for_events());
            let layer = UntilThreadEnds { for_spans, for_events, lost: queue.lost().clone() };
            let layer = UnlessRivalled::new(layer, timing.on_rival_layer());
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
        let own_exporter = lock(&self.own_exporter).take();
        if let Some(thread) = own_exporter {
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
        let targets: Vec<_> =
            self.queues.iter().map(|(_, queue)| (queue, queue.send_now())).collect();
        targets.into_iter().filter(|(queue, target)| !queue.wait_for(*target, deadline)).count()
            == 0
    }
}

impl Drop for Pipeline {
    /// Set-up may have failed after the thread of the application's exporter was started.
    fn drop(&mut self) {
        if let Some(spans) =
            self.queue(Signal::Traces).filter(|_| lock(&self.own_exporter).is_some())
        {
            spans.close();
        }
    }
}
