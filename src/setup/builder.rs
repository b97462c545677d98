//! Options, and the composition behind `init`.

use std::fmt;
use std::time::Duration;

use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry};

use super::running::Running;
use super::{Parts, Telemetry, console};
use crate::base::Error;
use crate::export::{BoxedLayer, Pipeline};
use crate::timing::{Selection, Timing};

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
        reclaim_every: 150,
        max_pending: 65_536,
        pending_timeout: Duration::from_secs(30),
        layers: Vec::new(),
    }
}

/// Options for telemetry; from [`builder`]. Where it goes is set by the `OTEL_*` variables.
#[must_use = "nothing starts until `init` or `build_parts`"]
pub struct Builder {
    reclaim_every: u64,
    max_pending: usize,
    pending_timeout: Duration,
    layers: Vec<BoxedLayer>,
}

impl Builder {
    /// [Reclaims](crate::Handle::reclaim) after every step whose number is a multiple of `steps`;
    /// 0 turns that off. The default is 150, since released memory has to be mapped again and
    /// doing that at every step can double a run's time.
    pub fn reclaim_every(mut self, steps: u64) -> Self {
        self.reclaim_every = steps;
        self
    }

    /// How many span entries may be open or waiting for the device, each with two CUDA events.
    /// Past that, new spans get `gpu.untimed = "overflow"`. The default is 65,536, far more than
    /// a stream holds before launches block.
    pub fn max_pending(mut self, entries: usize) -> Self {
        self.max_pending = entries;
        self
    }

    /// How long after its exit a span waits for the device, before it is exported with
    /// `gpu.untimed = "timeout"`. The default is 30 s, so that a hung stream shows up while someone
    /// is still looking. Raise it if one launch runs longer than that.
    pub fn pending_timeout(mut self, timeout: Duration) -> Self {
        self.pending_timeout = timeout;
        self
    }

    /// Adds a layer of your own to the subscriber that [`init`](Self::init) installs. Without a
    /// filter of its own, it receives every span and event.
    pub fn layer(mut self, layer: impl Layer<Registry> + Send + Sync) -> Self {
        self.layers.push(layer.boxed());
        self
    }

    /// Installs the global subscriber, with timers, a console and, if the environment asks for it,
    /// OTLP export of traces, metrics and logs. When it exports, it also sets OpenTelemetry's
    /// global providers and the W3C propagators.
    ///
    /// Call it first: a span that was created earlier is never timed. It works inside any tokio
    /// runtime or none, and does not initialise CUDA.
    ///
    /// # Errors
    ///
    /// If an option or a variable has a value that cannot be used, or a global subscriber is
    /// already set. A missing GPU or an unreachable receiver is not an error.
    pub fn init(mut self) -> Result<Telemetry, Error> {
        let console = console::layer()?;
        let (timing, selection) = self.start_timing()?;
        let pipeline = Pipeline::from_env(&timing)?;

        // Ours comes first, so that it sees a span close before the span is exported.
        let mut layers = vec![timing.layer().with_filter(selection.spans_only()).boxed()];
        layers.extend(pipeline.iter().flat_map(|pipeline| pipeline.layers(&selection)));
        layers.push(console);
        layers.append(&mut self.layers);
        tracing::subscriber::set_global_default(Registry::default().with(layers))
            .map_err(|_| Error::SubscriberAlreadySet)?;

        let running = Running::new(timing, pipeline, self.reclaim_every);
        if let Some(pipeline) = &running.pipeline {
            pipeline.meter().map(|meter| running.register_metrics(&meter)).transpose()?;
            pipeline.make_global();
        }
        Ok(Telemetry::new(running))
    }

    /// Starts the timers and returns the [`Parts`] to add to a subscriber and providers of your
    /// own. It installs and exports nothing.
    ///
    /// # Errors
    ///
    /// If an option or `TRACING_GPU_FILTER` has a value that cannot be used.
    pub fn build_parts(self) -> Result<(Telemetry, Parts), Error> {
        if !self.layers.is_empty() {
            let remedy = "build_parts makes no subscriber; add the layer to your own";
            return Err(Error::setting("Builder::layer", "…", remedy));
        }
        let (timing, selection) = self.start_timing()?;
        let telemetry = Telemetry::new(Running::new(timing, None, self.reclaim_every));
        let parts = Parts { handle: telemetry.handle(), selection };
        Ok((telemetry, parts))
    }

    fn start_timing(&self) -> Result<(Timing, Selection), Error> {
        let nothing_timed = "no span could be timed; use a value above 0";
        if self.max_pending == 0 {
            return Err(Error::setting("Builder::max_pending", "0", nothing_timed));
        }
        if self.pending_timeout.is_zero() {
            return Err(Error::setting("Builder::pending_timeout", "0s", nothing_timed));
        }
        let selection = Selection::from_env()?;
        Ok((Timing::start(self.max_pending, self.pending_timeout)?, selection))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("reclaim_every", &self.reclaim_every)
            .field("max_pending", &self.max_pending)
            .field("pending_timeout", &self.pending_timeout)
            .finish_non_exhaustive()
    }
}
