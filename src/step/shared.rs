//! One trace for each step of a job, which every rank works out by itself.

use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, SpanKind, TraceContextExt, TraceFlags, TraceId};
use opentelemetry_sdk::trace::{SamplingDecision, ShouldSample};
use siphasher::sip128::SipHasher24;

use crate::base::names::JOB_STEP;
use crate::export::spans::step_root_id;

/// Unlike the standard library's hasher, this one gives the same on every machine and compiler.
#[derive(Clone)]
pub struct SharedSteps {
    run: SipHasher24,
    sampler: Box<dyn ShouldSample>,
}

impl SharedSteps {
    pub fn new(run: &[String], sampler: Box<dyn ShouldSample>) -> Self {
        let key = SipHasher24::new().hash(run.join("\0").as_bytes()).as_bytes();
        Self { run: SipHasher24::new_with_key(&key), sampler }
    }

    /// The epoch counts too, for loops whose step numbers start again with each.
    pub fn parent(&self, number: u64, epoch: Option<u64>) -> Context {
        let step = [number, epoch.unwrap_or(u64::MAX)].map(u64::to_le_bytes);
        let trace = TraceId::from(self.run.hash(step.as_flattened()).as_u128().max(1));
        // A sampler that follows the parent would keep every step, so we decide for the parent.
        let choice =
            self.sampler.should_sample(None, trace, JOB_STEP, &SpanKind::Internal, &[], &[]);
        let flags = TraceFlags::default()
            .with_sampled(choice.decision == SamplingDecision::RecordAndSample);
        let root = SpanContext::new(trace, step_root_id(trace), flags, true, Default::default());
        Context::new().with_remote_span_context(root)
    }
}
