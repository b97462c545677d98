//! Which callsites are adopted, and which calls of them are timed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use tracing::callsite::Identifier;
use tracing::{Level, Metadata};

use super::calls::CallSpans;
use super::cost::NoticeableCost;
use super::stored::{Callsite, Stored};
use crate::base::{Notices, lock, random_fraction};
use crate::stats::TimedCall;

#[derive(Debug)]
pub struct Adopted {
    /// Each target, with whether it has had a span.
    targets: Vec<(String, AtomicBool)>,
    /// This is `None` if the cost of timing decides.
    pub one_in: Option<u64>,
    pub call_spans: CallSpans,
    pub noticeable_cost: NoticeableCost,
    callsites: Mutex<HashMap<Identifier, Arc<Callsite>>>,
}

/// A package's name works too, though its targets have `_` where it has `-`.
fn covers(adopted: &str, target: &str) -> bool {
    let is_same = |(ours, theirs)| ours == theirs || (ours, theirs) == (b'-', b'_');
    target.get(adopted.len()..).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
        && adopted.bytes().zip(target.bytes()).all(is_same)
}

impl Adopted {
    pub fn new(targets: &[String], one_in: Option<u64>) -> Self {
        let targets = targets.iter().map(|name| (name.clone(), false.into())).collect();
        let (call_spans, noticeable_cost, callsites) = Default::default();
        Self { targets, one_in, call_spans, noticeable_cost, callsites }
    }

    pub fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    pub fn includes(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() > Level::INFO
            && metadata.is_span()
            && self.targets.iter().any(|(adopted, _)| covers(adopted, metadata.target()))
    }

    /// Returns the call that begins with the span's outermost entry of this `number`, if it is to be timed.
    pub fn begin_call(&self, first: &Stored, number: u64) -> Option<Arc<TimedCall>> {
        let Some(one_in) = self.one_in else { return lock(first.budget()).begin_call() };
        let calls = one_in as f64;
        // A span that is made anew for each call has only a first entry, which is therefore left to chance.
        let is_timed = if number == 1 {
            random_fraction() * calls < 1.0
        } else {
            number.is_multiple_of(one_in)
        };
        is_timed.then(|| Arc::new(TimedCall::new(1.0, calls, false)))
    }

    /// Notes that a span has been adopted, and returns its callsite.
    pub fn note_match(&self, metadata: &Metadata<'_>) -> Arc<Callsite> {
        for (adopted, has_matched) in &self.targets {
            if covers(adopted, metadata.target()) {
                has_matched.store(true, Ordering::Relaxed);
            }
        }
        lock(&self.callsites).entry(metadata.callsite()).or_default().clone()
    }

    pub fn report_unmatched(&self, notices: &Notices) {
        let unmatched = self.targets.iter().filter(|(_, matched)| !matched.load(Ordering::Relaxed));
        let names: Vec<_> = unmatched.map(|(name, _)| format!("{name:?}")).collect();
        if !names.is_empty() {
            let message = format!(
                "no DEBUG or TRACE span was adopted from {}: check the spelling, load the model \
                 after telemetry has started, and see that no filter on the whole subscriber \
                 hides those levels",
                names.join(", ")
            );
            notices.once("adoption", "unmatched", message);
        }
    }
}

#[test]
fn a_target_covers_itself_and_its_modules_under_either_spelling() {
    assert!(["my_model", "my_model::layers"].iter().all(|target| covers("my-model", target)));
    assert!(!["my_models", "my", "my_modél"].iter().any(|target| covers("my_model", target)));
}
