//! Which spans are timers, and which spans and events are exported.

use std::sync::Arc;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Filter, Layer};

use super::adoption::{self, Adopted};
use super::labels::LabelNames;
use super::set_up_check::Sightings;
use crate::base::names::{GPU_STREAM, TARGET};
use crate::base::{Error, Setting, filter_directives, is_export_thread, refuse_mistaken_levels};

/// `TRACING_GPU_FILTER`, as a filter. It ignores `RUST_LOG`, so that quieting the
/// console does not switch the traces off.
#[derive(Clone, Debug)]
pub struct Selection {
    targets: Targets,
    adopted: Arc<Adopted>,
    labels: LabelNames,
    pub(super) sightings: Arc<Sightings>,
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
            sightings: Arc::default(),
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

    pub(super) fn adopted(&self) -> &Arc<Adopted> {
        &self.adopted
    }

    pub fn has_stored_spans(&self) -> bool {
        !self.adopted.is_empty()
    }

    /// Whether it is sure to select all that `others` do.
    pub fn covers(&self, others: &Targets) -> bool {
        levels(others).max() <= levels(&self.targets).min()
    }

    /// The most verbose level at which it selects any event.
    pub fn most_verbose(&self) -> LevelFilter {
        levels(&self.targets).max().unwrap_or(LevelFilter::OFF)
    }

    fn interest(&self, metadata: &'static Metadata<'static>) -> Interest {
        let is_selected = self.selects(metadata);
        if is_selected && metadata.is_span() && metadata.fields().field(GPU_STREAM).is_some() {
            self.sightings.note_gpu_callsite(metadata);
        }
        match is_selected {
            false => Interest::never(),
            // The exporter's HTTP stack has spans at these levels, so the thread matters. And a
            // stored span shares its callsite with its stand-ins.
            true if *metadata.level() > Level::INFO => Interest::sometimes(),
            true => Interest::always(),
        }
    }

    pub fn passes(&self, metadata: &Metadata<'_>) -> bool {
        let is_stored = || self.adopted.includes(metadata) && !adoption::is_making_stand_in();
        self.selects(metadata) && !is_export_thread() && (self.is_for_timing || !is_stored())
    }

    pub fn selects(&self, metadata: &Metadata<'_>) -> bool {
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

fn levels(targets: &Targets) -> impl Iterator<Item = LevelFilter> {
    targets.iter().map(|(_, level)| level).chain(targets.default_level())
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
        self.interest(metadata)
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        self.passes(metadata)
    }

    fn event_enabled(&self, _: &Event<'_>, _: &Context<'_, S>) -> bool {
        !is_export_thread()
    }
}

/// As the filter of a whole subscriber.
impl<S: Subscriber> Layer<S> for Selection {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.interest(metadata)
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        self.passes(metadata)
    }

    fn event_enabled(&self, _: &Event<'_>, _: Context<'_, S>) -> bool {
        !is_export_thread()
    }
}
