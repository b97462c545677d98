//! Which callsites are adopted.

use std::sync::atomic::{AtomicBool, Ordering};

use tracing::{Level, Metadata};

use crate::base::{Notices, random_fraction};

#[derive(Debug)]
pub struct Adopted {
    /// Each target, with whether it has had a span.
    targets: Vec<(String, AtomicBool)>,
    pub one_in: u64,
}

/// A package's name works too, though its targets have `_` where it has `-`.
fn covers(adopted: &str, target: &str) -> bool {
    let is_same = |(ours, theirs)| ours == theirs || (ours, theirs) == (b'-', b'_');
    target.get(adopted.len()..).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
        && adopted.bytes().zip(target.bytes()).all(is_same)
}

impl Adopted {
    pub fn new(targets: &[String], one_in: Option<u64>) -> Self {
        let one_in = one_in.unwrap_or(1);
        Self { targets: targets.iter().map(|name| (name.clone(), false.into())).collect(), one_in }
    }

    #[cfg(feature = "_otlp")]
    pub fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    pub fn includes(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() > Level::INFO && metadata.is_span() && self.has(metadata.target())
    }

    fn has(&self, target: &str) -> bool {
        self.targets.iter().any(|(adopted, _)| covers(adopted, target))
    }

    /// Whether to sample a stored span's tree of this number. A span that is made anew for each call
    /// has only a first tree, which is therefore left to chance.
    pub fn samples(&self, tree: u64) -> bool {
        if tree == 1 {
            random_fraction() * (self.one_in as f64) < 1.0
        } else {
            tree.is_multiple_of(self.one_in)
        }
    }

    pub fn note_match(&self, metadata: &Metadata<'_>) {
        for (adopted, has_matched) in &self.targets {
            if !has_matched.load(Ordering::Relaxed) && covers(adopted, metadata.target()) {
                has_matched.store(true, Ordering::Relaxed);
            }
        }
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
