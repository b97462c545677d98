//! The composition behind `init`.

use std::fmt;
use std::sync::Arc;

use tracing_subscriber::{Layer, Registry};

use super::options::Options;
use super::role::Role;
use super::running::Running;
use super::{Parts, Telemetry, spelling, subscriber};
use crate::base::{Error, Notices};
use crate::export::timeline::Timeline;
use crate::export::{OwnExporter, Pipeline, propagators};
use crate::summary::Statistics;
use crate::timing::{BoxedLayer, Selection, SpanExport, Timing};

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
    Builder { options: Options::default(), layers: Vec::new(), exporter: None }
}

/// Options for telemetry; from [`builder`]. Where it goes is set by the `OTEL_*` variables.
#[must_use = "nothing starts until `init` or `build_parts`"]
pub struct Builder {
    pub(super) options: Options,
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
    #[cfg(feature = "_otlp")]
    pub fn span_exporter(
        mut self,
        exporter: impl opentelemetry_sdk::trace::SpanExporter + 'static,
    ) -> Self {
        self.exporter = Some(OwnExporter::new(exporter));
        self
    }

    /// Installs the global subscriber, with timers, a console and, if the environment asks for it,
    /// OTLP export of traces, metrics and logs. When it exports, it also sets OpenTelemetry's
    /// global providers and propagator. `OTEL_PROPAGATORS` sets that one even with no export.
    ///
    /// Call it first: a span that was created earlier is never timed. It works inside any tokio
    /// runtime or none, and does not initialise CUDA.
    ///
    /// # Errors
    ///
    /// If an option, a `TRACING_GPU_*` variable, or an endpoint, header or certificate cannot be
    /// used, or a global subscriber is already set. Any other variable that cannot be used gets a
    /// warning and its default. A missing GPU or an unreachable receiver is not an error.
    pub fn init(self) -> Result<Telemetry, Error> {
        let (role, timing, timeline) = self.start_timing(true)?;
        let pipeline = Pipeline::start(&timing, self.exporter)?;

        let propagator = propagators::from_env(pipeline.is_some(), timing.notices());
        let subscriber = subscriber::compose(&timing, pipeline.as_ref(), self.layers);
        tracing::dispatcher::set_global_default(subscriber)
            .map_err(|_| Error::SubscriberAlreadySet)?;

        let running = Running::start(timing, pipeline, timeline, role, &self.options)?;
        propagator.into_iter().for_each(opentelemetry::global::set_text_map_propagator);
        if let Some(pipeline) = &running.pipeline {
            pipeline.meter().inspect(|meter| running.register_metrics(meter));
            pipeline.make_global();
        }
        Ok(Telemetry::new(running))
    }

    /// Starts the timers and samplers, and returns the [`Parts`] to add to a subscriber and
    /// providers of your own. It installs nothing, and sends nothing over OTLP.
    ///
    /// # Errors
    ///
    /// If an option or a `TRACING_GPU_*` variable has a value that cannot be used.
    pub fn build_parts(self) -> Result<(Telemetry, Parts), Error> {
        if !self.layers.is_empty() {
            let remedy = "build_parts makes no subscriber; add the layer to your own";
            return Err(Error::setting("Builder::layer", "…", remedy));
        }
        if self.exporter.is_some() {
            let remedy = "build_parts exports nothing; give the exporter to your own provider";
            return Err(Error::setting("Builder::span_exporter", "…", remedy));
        }
        let (role, timing, timeline) = self.start_timing(false)?;
        let telemetry =
            Telemetry::new(Running::start(timing, None, timeline, role, &self.options)?);
        let parts = Parts { handle: telemetry.handle() };
        Ok((telemetry, parts))
    }

    fn start_timing(
        &self,
        is_own_subscriber: bool,
    ) -> Result<(Role, Timing, Option<Timeline>), Error> {
        let notices = Arc::<Notices>::default();
        let role = Role::new(&self.options.role, &notices)?;
        self.options.check()?;
        let options = &self.options.for_timing()?;
        let exports_spans = role.spans != SpanExport::None;
        let selection =
            Selection::from_env(&options.adopted, options.adopts_one_in, exports_spans)?;
        let timeline =
            Timeline::open(&self.options.timeline, role.rank.map_or(0, |place| place.rank))?;
        let statistics = Arc::new(Statistics::new(self.options.warm_up, role.rank));
        let slices = timeline.as_ref().map(Timeline::sink);
        let timing = Timing::new(options, selection, role.spans, statistics, slices, notices);
        timing.start(!is_own_subscriber)?;
        spelling::warn_of_unknown_variables(timing.notices());
        Ok((role, timing, timeline))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("options", &self.options).finish_non_exhaustive()
    }
}
