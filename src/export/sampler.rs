//! The builder's sampler or `OTEL_TRACES_SAMPLER`, and the ratios for single names.

use opentelemetry::trace::{Link, SpanKind, TraceContextExt, TraceId};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::trace::{Sampler, SamplingResult, ShouldSample};

use super::options::ExportOptions;
use crate::base::{Notices, Setting, random_fraction};

#[derive(Clone, Debug)]
pub struct Sampling {
    general: Box<dyn ShouldSample>,
    named_ratios: Vec<(String, f64)>,
}

impl Sampling {
    pub fn new(options: &ExportOptions, notices: &Notices) -> Self {
        let general = options.sampler.clone().unwrap_or_else(|| Box::new(from_env(notices)));
        Self { general, named_ratios: options.named_ratios.clone() }
    }
}

impl ShouldSample for Sampling {
    fn should_sample(
        &self,
        context: Option<&Context>,
        trace: TraceId,
        name: &str,
        kind: &SpanKind,
        attributes: &[KeyValue],
        links: &[Link],
    ) -> SamplingResult {
        let ask = |sampler: &dyn ShouldSample| {
            sampler.should_sample(context, trace, name, kind, attributes, links)
        };
        if self.named_ratios.is_empty() {
            return ask(&*self.general);
        }
        let parent = context.map(|context| context.span().span_context().clone());
        let parent = parent.filter(|parent| parent.is_valid());
        let ratio = self.named_ratios.iter().rfind(|(own, _)| own == name).map(|&(_, ratio)| ratio);
        let keep_if = |keeps| ask(if keeps { &Sampler::AlwaysOn } else { &Sampler::AlwaysOff });
        match (ratio, parent) {
            // The spans inside a batch go with it, even under a sampler that ignores parents.
            (None, Some(parent)) if !parent.is_remote() => keep_if(parent.is_sampled()),
            (None, _) => ask(&*self.general),
            (Some(_), Some(parent)) if !parent.is_sampled() => keep_if(false),
            // By the trace's id, all such spans of one trace would be kept or none.
            (Some(ratio), Some(parent)) if !parent.is_remote() => {
                keep_if(random_fraction() < ratio)
            }
            (Some(ratio), _) => ask(&Sampler::TraceIdRatioBased(ratio)),
        }
    }
}

/// The SDK reads these too, but does not mention a mistake.
fn from_env(notices: &Notices) -> Sampler {
    let choice = Setting::shared("OTEL_TRACES_SAMPLER", notices, |setting| {
        setting.one_of(&[
            ("always_on", (false, Some(true))),
            ("always_off", (false, Some(false))),
            ("traceidratio", (false, None)),
            ("parentbased_always_on", (true, Some(true))),
            ("parentbased_always_off", (true, Some(false))),
            ("parentbased_traceidratio", (true, None)),
        ])
    });
    let (follows_parent, keeps) = choice.unwrap_or((true, Some(true)));
    let root = match keeps {
        Some(true) => Sampler::AlwaysOn,
        Some(false) => Sampler::AlwaysOff,
        None => Sampler::TraceIdRatioBased(ratio(notices).unwrap_or(1.0)),
    };
    if follows_parent { Sampler::ParentBased(Box::new(root)) } else { root }
}

fn ratio(notices: &Notices) -> Option<f64> {
    Setting::shared("OTEL_TRACES_SAMPLER_ARG", notices, |setting| {
        let ratio = setting.value.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
        ratio.ok_or_else(|| setting.reject("write a fraction from 0 to 1, such as 0.1"))
    })
}
