//! Which spans are timers, and which spans and events are exported.

use std::sync::Arc;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Filter};

use super::adoption::{self, Adopted};
use super::evidence::SetUpEvidence;
use crate::base::names::{GPU_STREAM, TARGET};
use crate::base::{Error, Setting, filter_directives, is_export_thread, refuse_mistaken_levels};
use crate::usage::LabelNames;

/// `TRACING_GPU_FILTER`, as a filter. It ignores `RUST_LOG`, so that quieting the
/// console does not switch the traces off.
#[derive(Clone, Debug)]
pub struct Selection {
    targets: Targets,
    adopted: Arc<Adopted>,
    pub(super) labels: LabelNames,
    pub evidence: Arc<SetUpEvidence>,
    exports_spans: bool,
    has_events: bool,
    /// Only the timing layer may see stored spans.
    is_for_timing: bool,
}

impl Selection {
    pub fn new(
        given: Option<&str>,
        adopted: Adopted,
        labels: LabelNames,
        exports_spans: bool,
    ) -> Result<Self, Error> {
        let setting = match given.and_then(|given| Setting::given("Builder::filter", given)) {
            None => Setting::read("TRACING_GPU_FILTER")?,
            given => given,
        };
        let targets = setting.as_ref().map(parse).transpose()?.unwrap_or_default();
        let default = targets.default_level().unwrap_or(LevelFilter::INFO);
        Ok(Self {
            targets: targets.with_default(default),
            adopted: Arc::new(adopted),
            labels,
            evidence: Arc::default(),
            exports_spans,
            has_events: true,
            is_for_timing: false,
        })
    }

    /// With `has_events`, for the timing layer together with those that export.
    pub fn for_timing(&self, has_events: bool) -> Self {
        Self { has_events, is_for_timing: true, ..self.clone() }
    }

    pub fn without_events(&self) -> Self {
        Self { has_events: false, ..self.clone() }
    }

    pub fn adopted(&self) -> &Arc<Adopted> {
        &self.adopted
    }

    #[cfg(feature = "_otlp")]
    pub fn has_stored_spans(&self) -> bool {
        !self.adopted.is_empty()
    }

    /// The most verbose level at which it selects any event.
    pub fn most_verbose(&self) -> LevelFilter {
        let levels =
            self.targets.iter().map(|(_, level)| level).chain(self.targets.default_level());
        levels.max().unwrap_or(LevelFilter::OFF)
    }

    pub fn passes(&self, metadata: &Metadata<'_>) -> bool {
        let is_stored = || self.adopted.includes(metadata) && !adoption::is_making_stand_in();
        self.selects(metadata) && !is_export_thread() && (self.is_for_timing || !is_stored())
    }

    fn selects(&self, metadata: &Metadata<'_>) -> bool {
        let target = metadata.target();
        if !metadata.is_span() {
            return self.has_events && self.targets.would_enable(target, metadata.level());
        }
        if !self.is_for_timing && !self.exports_spans {
            return false;
        }
        // These were asked for by name, so only `off` silences them.
        let explicit = target == TARGET
            || metadata.fields().field(GPU_STREAM).is_some()
            || self.adopted.includes(metadata)
            || self.labels.are_declared_by(metadata);
        self.targets.would_enable(target, if explicit { &Level::ERROR } else { metadata.level() })
    }
}

fn parse(setting: &Setting) -> Result<Targets, Error> {
    refuse_mistaken_levels(setting)?;
    let directives = filter_directives(setting);
    // `Targets` would take these, a span directive for one, as a target that never matches.
    let is_plain = !directives.contains(['[', ' ', ';']);
    let targets = directives.parse().ok().filter(|_| is_plain);
    targets.ok_or_else(|| {
        setting.reject("write a level, target=level pairs, or both, as in info,my_crate=debug")
    })
}

impl<S> Filter<S> for Selection {
    fn callsite_enabled(&self, metadata: &'static Metadata<'static>) -> Interest {
        if !self.selects(metadata) {
            return Interest::never();
        }
        if metadata.is_span() && metadata.fields().field(GPU_STREAM).is_some() {
            self.evidence.note_gpu_callsite(metadata);
        }
        // It is never `always`. The exporter's own spans go by their thread, and a stored span shares
        // its callsite with its stand-ins. Also, after `log_enabled!` tracing-subscriber would apply
        // that call's answer to the next span for which we are not asked.
        Interest::sometimes()
    }

    /// `tracing` asks this whenever a filter of the subscriber has been reloaded.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        self.evidence.filters_changed.set();
        None
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        self.passes(metadata)
    }

    fn event_enabled(&self, _: &Event<'_>, _: &Context<'_, S>) -> bool {
        !is_export_thread()
    }
}

/// What to do about a filter on the whole subscriber, which hides spans from us.
pub const FILTER_FIX: &str = "put that filter on your console and OpenTelemetry layers with \
                              `.with_filter(…)`, or let it pass tracing_gpu=info and every span that \
                              has a gpu.stream";
