//! The three ways to start, and what they share.

use std::fmt;
use std::sync::Arc;

use tracing::level_filters::LevelFilter;
use tracing_log::{AsLog, LogTracer};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry};

use super::gpu_layer::BoxedLayer;
use super::job::role::Role;
use super::options::{Options, spelling};
use super::running::Running;
use super::set_up_check::SetUp;
use super::timing::Timing;
use super::{Console, GpuLayer, Parts, Telemetry, console};
use crate::base::{Error, Notices, with_signals_blocked};
use crate::compat::globals;
use crate::export::timeline::Timeline;
use crate::export::{
    ExportOptions, ExportedSpans, OwnExporter, Pipeline, is_sdk_disabled, propagators,
};
use crate::layer::{Adopted, Selection};

/// Starts telemetry with the default options: `builder().init()`.
///
/// # Errors
///
/// As [`Builder::init`].
pub fn init() -> Result<Telemetry, Error> {
    builder().init()
}

/// The default options, to be changed.
pub fn builder() -> Builder {
    Builder {
        options: Options::default(),
        export: ExportOptions::default(),
        layers: Vec::new(),
        exporter: None,
    }
}

/// Options for telemetry; from [`builder`]. What it is not told comes from the `OTEL_*` variables.
#[must_use = "nothing starts until `init`, `build_layer` or `build_parts`"]
pub struct Builder {
    pub(super) options: Options,
    pub(super) export: ExportOptions,
    layers: Vec<BoxedLayer>,
    exporter: Option<OwnExporter>,
}

impl Builder {
    /// Adds a layer of your own to the subscriber that [`init`](Self::init) installs. Without a
    /// filter of its own, it receives every span and event.
    pub fn layer(mut self, layer: impl Layer<Registry> + Send + Sync) -> Self {
        self.layers.push(layer.boxed());
        self
    }

    /// Gives the spans to an exporter of your own, in the place of OTLP and even with no endpoint.
    /// Metrics and logs still go where the environment says.
    ///
    /// It is called on a thread of its own with one batch at a time, behind the same bounded queue.
    /// It may block, or use tokio. A batch at which it fails or panics is not tried again, and is in
    /// [`Report::spans_lost`](crate::Report::spans_lost).
    ///
    /// Its backlog waits as spans and not as bytes, so a full queue takes more memory than with
    /// OTLP. If it logs or traces on threads of its own, keep those targets out of
    /// `TRACING_GPU_FILTER`.
    #[cfg(feature = "_otlp")]
    pub fn span_exporter(
        mut self,
        exporter: impl opentelemetry_sdk::trace::SpanExporter + 'static,
    ) -> Self {
        self.exporter = Some(OwnExporter::new(exporter));
        self
    }

    /// Installs the global subscriber, with timers, a console and, if there is an endpoint, OTLP
    /// export of traces, metrics and logs. When it exports, it also sets OpenTelemetry's global
    /// providers and propagator. `OTEL_PROPAGATORS` sets that one even with no export. It becomes
    /// the `log` crate's [logger](Self::log_records). Any of these that you have set already stays
    /// yours.
    ///
    /// Call it first: a span that was created earlier is never timed. It works inside any tokio
    /// runtime or none, and does not initialise CUDA.
    ///
    /// # Errors
    ///
    /// If an option, a `TRACING_GPU_*` variable, or an endpoint, header or certificate cannot be
    /// used, or a global subscriber is already set. Any other variable that cannot be used gets a
    /// warning and its default. A missing GPU or an unreachable receiver is not an error.
    pub fn init(mut self) -> Result<Telemetry, Error> {
        let mut running = self.start_timing(SetUp::Init)?;
        let layer = self.start_export(&mut running)?;
        let (selection, notices) = (&running.timing.shared.selection, running.timing.notices());
        let propagator = propagators::from_env(running.pipeline.is_some(), notices);

        let (console, mut most_verbose) =
            console::layer(self.options.console.unwrap_or_default(), selection, notices);
        for layer in &self.layers {
            most_verbose = most_verbose.max(layer.max_level_hint().unwrap_or(LevelFilter::TRACE));
        }
        let layers = Vec::from_iter([layer.boxed()].into_iter().chain(console).chain(self.layers));
        tracing::dispatcher::set_global_default(Registry::default().with(layers).into())
            .map_err(|_| Error::SubscriberAlreadySet)?;
        if self.options.takes_log_records {
            // It fails if the application has a logger, which then keeps the records.
            _ = LogTracer::init_with_filter(most_verbose.max(selection.most_verbose()).as_log());
        }

        // This comes last, so that an `init` that fails replaces no timeline and exports nothing.
        let running = running.start(&self.options)?;
        if let Some(propagator) = propagator {
            globals::offer_propagator(propagator);
        }
        if let Some(pipeline) = &running.pipeline {
            pipeline.make_global();
        }
        Ok(Telemetry::new(running))
    }

    /// Starts telemetry, and returns one layer for a subscriber of your own, in any position. It
    /// sets no global subscriber, provider or logger, and only watches for the
    /// [end of the process](Telemetry#endings).
    ///
    /// The layer is all that [`init`](Self::init) has but the console: spans, logs and metrics go
    /// out through us. If your subscriber has an OpenTelemetry layer, also give
    /// [`trace_ids`](Self::trace_ids).
    ///
    /// ```
    /// use tracing_gpu::tracing_subscriber::{self, prelude::*};
    ///
    /// let (telemetry, layer) = tracing_gpu::builder().service_name("llm").build_layer()?;
    /// tracing_subscriber::registry().with(tracing_subscriber::fmt::layer()).with(layer).init();
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If an option, a `TRACING_GPU_*` variable, or an endpoint, header or certificate cannot be used.
    pub fn build_layer(mut self) -> Result<(Telemetry, GpuLayer), Error> {
        let mut running = self.start_timing(SetUp::Layer)?;
        let layer = self.start_export(&mut running)?;
        let notices = running.timing.notices();
        if self.export.trace_ids.is_some()
            && running.pipeline.is_none()
            && !is_sdk_disabled(notices)
        {
            let message = "no [gpu] child or metric is exported: trace_ids needs an endpoint of \
                           ours too; give Builder::endpoint or OTEL_EXPORTER_OTLP_ENDPOINT";
            notices.once("settings", "endpoint", message);
        }
        Ok((Telemetry::new(running.start(&self.options)?), layer))
    }

    /// Starts the timers and samplers, and returns the [`Parts`] to add to a subscriber and
    /// providers of your own. It sets no global, and sends nothing over OTLP. It needs our
    /// release of OpenTelemetry, which [`build_layer`](Self::build_layer) does not.
    ///
    /// # Errors
    ///
    /// If an option or a `TRACING_GPU_*` variable has a value that cannot be used.
    pub fn build_parts(mut self) -> Result<(Telemetry, Parts), Error> {
        let telemetry = Telemetry::new(self.start_timing(SetUp::Parts)?.start(&self.options)?);
        let parts = Parts { handle: telemetry.handle() };
        Ok((telemetry, parts))
    }

    /// Refuses an option that would be ignored.
    fn check(&self, set_up: SetUp) -> Result<(), Error> {
        let refuse = |call: Option<&str>, remedy: &str| {
            call.map_or(Ok(()), |call| Err(Error::setting(call, "…", remedy)))
        };
        let has_ids = self.export.trace_ids.is_some();
        if set_up != SetUp::Init {
            let layer = (!self.layers.is_empty()).then_some("Builder::layer");
            refuse(layer, "only init makes a subscriber; add the layer to your own")?;
            let console = self.options.console.filter(|&console| console != Console::Off);
            refuse(
                console.map(|_| "Builder::console"),
                "only init has a console; add a fmt layer",
            )?;
        }
        if set_up != SetUp::Layer {
            refuse(has_ids.then_some("Builder::trace_ids"), "use it with build_layer")?;
        }
        if set_up == SetUp::Parts {
            let exporter = self.exporter.as_ref().map(|_| "Builder::span_exporter");
            let remedy = "build_parts exports nothing; give it to your own provider";
            refuse(exporter.or(self.export.any_call()), remedy)?;
        }
        let remedy = "with trace_ids your own provider samples; give it to that";
        refuse(self.export.sampling_call().filter(|_| has_ids), remedy)?;
        let is_no_fraction = |(_, ratio): &&(String, f64)| !(0.0..=1.0).contains(ratio);
        if let Some((_, ratio)) = self.export.named_ratios.iter().find(is_no_fraction) {
            let remedy = "write a fraction from 0 to 1, such as 0.01";
            return Err(Error::setting("Builder::sample_named", ratio.to_string(), remedy));
        }
        let has_empty_key = self.export.resource.iter().any(|(key, _)| key.is_empty());
        refuse(has_empty_key.then_some("Builder::resource_attribute"), "the key is empty")?;
        self.options.check()
    }

    fn start_timing(&mut self, set_up: SetUp) -> Result<Running, Error> {
        let notices = Arc::<Notices>::default();
        let role = Role::new(&self.options.role, &self.export, &notices)?;
        self.check(set_up)?;
        self.options.gauges = self.options.for_gauges(role.rank, &notices)?;
        self.options.timing = self.options.for_timing()?;
        let options = &self.options.timing;
        let exports_spans = role.spans != ExportedSpans::None;
        let adopted = Adopted::new(&options.adopted, options.adopts_one_in);
        let (filter, labels) = (self.options.filter.as_deref(), options.labels.clone());
        let selection = Selection::new(filter, adopted, labels, exports_spans)?;
        let timeline =
            Timeline::open(&self.options.timeline, role.rank.map_or(0, |place| place.rank))?;
        let running = Running::new(&self.options, set_up, role, selection, timeline, notices);
        running.timing.start()?;
        spelling::warn_of_unknown_variables(running.timing.notices());
        Ok(running)
    }

    /// Starts the pipeline, if anything is exported. Returns the layer that times spans and feeds it.
    fn start_export(&mut self, running: &mut Running) -> Result<GpuLayer, Error> {
        let (timing, export, exporter) = (&running.timing, &self.export, self.exporter.take());
        let (rank, notices) = (timing.statistics().rank, timing.notices());
        let processor = |to| timing.processors.sending_to(to);
        // The SDK starts a thread of its own for metrics.
        running.pipeline = with_signals_blocked(|| {
            let Timing { spans, exemplars, .. } = &**timing;
            Pipeline::start(export, exporter, rank, *spans, exemplars, notices, processor)
        })?;
        let layers = running.pipeline.as_ref().map(Pipeline::layers);
        Ok(GpuLayer::new(timing, layers, export.trace_ids.clone()))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("options", &self.options).finish_non_exhaustive()
    }
}
