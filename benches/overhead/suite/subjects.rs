//! Us and the peers, each set up as its users would.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use example_support::Result;
use fastrace::collector::{Reporter, SpanRecord};
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider};
use serde::{Deserialize, Serialize};
use tracing::Subscriber;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing_gpu::{Builder, Telemetry};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, Identity};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_timing::{Histogram, TimingLayer};

const AMPLE: Duration = Duration::from_secs(120);
/// Ours, by default.
pub const QUEUE: usize = 131_072;
pub const ADOPTS_ONE_IN: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    Nothing,
    Ours,
    OursSynchronising,
    /// With the default budget, or timing every call and synchronising at each span.
    OursAdopting {
        synchronises: bool,
    },
    OursReclaimingEvery(u64),
    /// With one more layer, which wants TRACE spans and does nothing.
    OursBesideTrace {
        adopts: bool,
    },
    /// With two such layers: hiding stored spans from the exporter takes one more filter.
    OursBesideTwo,
    /// Our one layer, with `trace_ids`, after the stock one.
    OursBesideStock,
    /// `build_parts`, around the stock layer and its batch processor.
    OursInParts,
    /// tracing-opentelemetry with the attributes that we export, and the SDK's batch processor and OTLP exporter.
    Stock {
        queue: usize,
    },
    /// The same with no `tracing`.
    Sdk,
    TracingTiming,
    /// The least that a timing layer can do, alone or before the stock one.
    Floor {
        exports: bool,
    },
    /// The stock layer, and after it one that only asks for each span's ids, as we must.
    FloorBesideStock,
    /// With a reporter that only counts.
    Fastrace,
}

pub enum Running {
    Nothing,
    Ours(Telemetry),
    Provider(SdkTracerProvider),
    Both(Telemetry, SdkTracerProvider),
    TracingTiming,
    Fastrace,
}

static REPORTED: AtomicU64 = AtomicU64::new(0);

struct Count;

impl Reporter for Count {
    fn report(&mut self, spans: Vec<SpanRecord>) {
        REPORTED
            .fetch_add(spans.iter().filter(|s| s.name == "work").count() as u64, Ordering::Relaxed);
    }
}

/// Keeps a span's start and last exit where any layer must, and counts it.
struct Stopwatch;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Stopwatch {
    fn on_new_span(&self, _: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        context
            .span(id)
            .inspect(|span| span.extensions_mut().insert((Instant::now(), Duration::ZERO)));
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        if let Some((start, length)) = span.extensions_mut().get_mut::<(Instant, Duration)>() {
            *length = start.elapsed();
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if context
            .span(&id)
            .is_some_and(|span| span.extensions().get::<(Instant, Duration)>().is_some())
        {
            REPORTED.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// Calls the closure of `trace_ids`, which needs a handle of the span, and counts the span.
struct AskForIds;

impl<S: Subscriber> Layer<S> for AskForIds {
    fn on_enter(&self, _: &Id, _: Context<'_, S>) {
        REPORTED.fetch_add(ids_of(&tracing::Span::current()).is_some().into(), Ordering::Relaxed);
    }
}

fn stock<S: Subscriber + for<'a> LookupSpan<'a>>(
    provider: &SdkTracerProvider,
) -> impl Layer<S> + use<S> {
    tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("stock"))
        .with_tracked_inactivity(false)
}

fn ids_of(span: &tracing::Span) -> Option<([u8; 16], [u8; 8])> {
    let ids = span.context().span().span_context().clone();
    ids.is_sampled().then(|| (ids.trace_id().to_bytes(), ids.span_id().to_bytes()))
}

/// A flush fails while the processor is busy, or after 5 s.
fn flush(provider: &SdkTracerProvider) {
    _ = (0..24).any(|_| provider.force_flush().is_ok());
}

fn batch_processor(queue: usize) -> Result<BatchSpanProcessor> {
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build()?;
    let config = BatchConfigBuilder::default().with_max_queue_size(queue).build();
    Ok(BatchSpanProcessor::builder(exporter).with_batch_config(config).build())
}

fn provider(queue: usize) -> Result<SdkTracerProvider> {
    Ok(SdkTracerProvider::builder().with_span_processor(batch_processor(queue)?).build())
}

impl Subject {
    pub fn start(self) -> Result<Running> {
        let ours = |builder: Builder| -> Result<Running> { Ok(Running::Ours(builder.init()?)) };
        let (builder, registry) = (tracing_gpu::builder(), tracing_subscriber::registry());
        let idle = || Identity::new().with_filter(LevelFilter::TRACE);
        match self {
            Self::Nothing => Ok(Running::Nothing),
            Self::Ours => ours(builder),
            Self::OursReclaimingEvery(steps) => ours(builder.reclaim_every(steps)),
            Self::OursSynchronising => ours(builder.synchronize_spans(true)),
            Self::OursAdopting { synchronises: false } => ours(builder.adopt("model")),
            Self::OursAdopting { synchronises: true } => {
                ours(builder.adopt("model").adopt_one_in(1).synchronize_spans(true))
            }
            Self::OursBesideTrace { adopts } => {
                let builder = builder.layer(idle());
                ours(if adopts {
                    builder.adopt("model").adopt_one_in(ADOPTS_ONE_IN)
                } else {
                    builder
                })
            }
            Self::OursBesideTwo => ours(builder.layer(idle()).layer(idle())),
            Self::OursBesideStock => {
                let (provider, builder) = (provider(QUEUE)?, builder.trace_ids(ids_of));
                let (telemetry, layer) = builder.build_layer()?;
                registry.with(stock(&provider)).with(layer).with(LevelFilter::INFO).try_init()?;
                Ok(Running::Both(telemetry, provider))
            }
            Self::OursInParts => {
                let (telemetry, parts) = builder.build_parts()?;
                let processor = parts.span_processor(batch_processor(QUEUE)?);
                let provider = SdkTracerProvider::builder().with_span_processor(processor).build();
                let exporting = stock(&provider).with_filter(parts.filter());
                registry.with(parts.layer()).with(exporting).try_init()?;
                Ok(Running::Both(telemetry, provider))
            }
            Self::Stock { queue } => {
                let provider = provider(queue)?;
                registry.with(stock(&provider)).with(LevelFilter::INFO).try_init()?;
                Ok(Running::Provider(provider))
            }
            Self::Floor { exports } => {
                let provider = exports.then(|| provider(QUEUE)).transpose()?;
                registry
                    .with(Stopwatch)
                    .with(provider.as_ref().map(stock))
                    .with(LevelFilter::INFO)
                    .try_init()?;
                Ok(provider.map_or(Running::Nothing, Running::Provider))
            }
            Self::FloorBesideStock => {
                let provider = provider(QUEUE)?;
                registry
                    .with(stock(&provider))
                    .with(AskForIds)
                    .with(LevelFilter::INFO)
                    .try_init()?;
                Ok(Running::Provider(provider))
            }
            Self::Sdk => Ok(Running::Provider(provider(QUEUE)?)),
            Self::TracingTiming => {
                let empty = Histogram::new_with_max(60_000_000_000, 2)?;
                let layer = tracing_timing::Builder::default()
                    .span_close_events()
                    .layer(move || empty.clone());
                registry.with(layer).try_init()?;
                Ok(Running::TracingTiming)
            }
            Self::Fastrace => {
                fastrace::set_reporter(Count, Default::default());
                Ok(Running::Fastrace)
            }
        }
    }
}

impl Running {
    pub fn step(&self, number: u64) -> Option<tracing_gpu::Step> {
        if let Self::Ours(ours) = self { Some(ours.step(number)) } else { None }
    }

    /// Waits until what has been made is delivered.
    pub fn flush(&self) {
        match self {
            Self::Ours(telemetry) => _ = telemetry.flush(AMPLE),
            Self::Provider(provider) => flush(provider),
            Self::Both(telemetry, provider) => {
                telemetry.flush(AMPLE);
                flush(provider);
            }
            Self::Fastrace => fastrace::flush(),
            Self::Nothing | Self::TracingTiming => {}
        }
    }

    /// How many spans named `work` its own statistics have, and how many it says that it lost.
    pub fn finish(self) -> (u64, u64) {
        match self {
            Self::Ours(telemetry) | Self::Both(telemetry, _) => {
                let report = telemetry.shutdown(Duration::from_secs(1));
                let host = report.summary.timer("work").and_then(|timer| timer.host);
                (host.map_or(0, |host| host.count), report.spans_lost)
            }
            Self::TracingTiming => tracing::dispatcher::get_default(|subscriber| {
                let Some(layer) = subscriber.downcast_ref::<TimingLayer>() else { return (0, 0) };
                layer.force_synchronize();
                let count = layer.with_histograms(|spans| {
                    spans.values().flat_map(|events| events.values()).map(|times| times.len()).sum()
                });
                (count, 0)
            }),
            _ => (REPORTED.load(Ordering::Relaxed), 0),
        }
    }
}
