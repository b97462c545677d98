//! The SDK's providers, each feeding a queue that one private thread sends from.

// Each file imports only those above it.
mod counters;
mod items;
mod limits;
mod logs;
mod non_finite;
mod runtime;

mod attributes;
mod exemplars;
mod new_series;
mod queue;

mod adapters;
mod layers;
mod own_exporter;
mod sending;
mod settings;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider, Temporality};
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanProcessor};

pub use layers::ExportLayers;
pub use own_exporter::OwnExporter;

use super::cardinality::gpu_time_view;
use super::otlp::{Destination, Encoder, Sender};
use super::sampler::Sampling;
use super::signal::{Signal, is_sdk_disabled};
use super::spans::{self, Outgoing, SpanQueue};
use super::{ExportOptions, ExportedSpans, Lost};
use crate::base::names::scope;
use crate::base::{Deadline, Error, Notices, Rank, Worker, finish_by, lock};
use crate::compat::{UnsignedEventFields, globals};
use crate::consumers::Exemplars;
use crate::gauges::CounterStarts;
use adapters::{Enqueue, EnqueueMetrics};
use counters::Counters;
use items::Item;
use limits::AttributeLimits;
use new_series::NewSeries;
use queue::{AnyQueue, ExportQueue};
use runtime::{Runtime, Task};

/// What the last collection of metrics, which runs the application's callbacks, leaves for sending.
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
    own_exporter: Mutex<Option<Worker>>,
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
        processor: impl FnOnce(spans::SpanSink) -> P,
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
            let thread = own.start(queue, resource.clone(), finish, notices.clone())?;
            pipeline.own_exporter = Mutex::new(Some(thread));
        }
        let tasks = destinations
            .into_iter()
            .map(|to| pipeline.add_signal(to, &resource, exemplars, notices));
        let tasks = Vec::from_iter(tasks);
        if let Some(queue) = pipeline.span_queue.clone().filter(|_| options.trace_ids.is_none()) {
            let provider = SdkTracerProvider::builder()
                .with_span_processor(processor(spans::SpanSink::Queue(queue)))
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
        let signal = to.signal;
        let (encoder, sender) = (Encoder::new(&to, resource), Sender::new(to, notices.clone()));
        match signal {
            Signal::Traces => {
                let (queue, finish) = self.add_span_queue(notices);
                sending::task(queue, sender, move |spans| encoder.spans(finish(spans)))
            }
            Signal::Metrics => {
                let (queue, temporality) =
                    (self.add_queue(signal, notices), settings::temporality(notices));
                let as_deltas = temporality == Temporality::Delta;
                let new_series = NewSeries::new(as_deltas);
                let observed_view = new_series.view(CounterStarts::find());
                exemplars.start();
                let exporter = EnqueueMetrics {
                    queue: queue.clone(),
                    temporality,
                    new_series: new_series.into(),
                    counters: Counters::new(as_deltas, CounterStarts::find()).into(),
                    exemplars: exemplars.clone(),
                };
                let reader = PeriodicReader::builder(exporter)
                    .with_interval(settings::metric_interval(notices));
                let provider = SdkMeterProvider::builder()
                    .with_view(settings::histogram_view(notices))
                    .with_view(gpu_time_view)
                    .with_view(observed_view)
                    .with_reader(reader.build());
                self.metrics = Some(provider.with_resource(resource.clone()).build());
                sending::task(queue, sender, move |collections| {
                    encoder.metrics(collections.into_iter().map(|one| one.0))
                })
            }
            Signal::Logs => {
                let queue = self.add_queue(signal, notices);
                let provider =
                    SdkLoggerProvider::builder().with_log_processor(Enqueue(queue.clone()));
                self.logs = Some(provider.with_resource(resource.clone()).build());
                let limits = AttributeLimits::from_env("LOGRECORD", notices);
                sending::task(queue, sender, move |logs| {
                    encoder.logs(logs.iter().map(|log| (&log.0, &log.1)), |record| {
                        attributes::finish_log(record, limits)
                    })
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
        self.span_queue = Some(Arc::new(Enqueue(queue.clone())));
        let (limits, unsigned) =
            (AttributeLimits::from_env("SPAN", notices), self.unsigned.clone());
        (queue, move |batch| attributes::finish_spans(batch, limits, &unsigned))
    }

    fn add_queue<T>(&mut self, signal: Signal, notices: &Arc<Notices>) -> Arc<ExportQueue<T>>
    where
        T: Item + Send + 'static,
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
            queue.lost().register(meter, signal.lost_metric());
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
