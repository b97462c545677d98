//! Decides which spans are requests.
//!
//! `ResolvedSpan::request_gpu_time` has the rule. A request that leaves before its first batch must be
//! billed too, so we cannot wait for `share_batch` to say which they are.

use tracing::Metadata;

use super::fields::Fields;

/// How plainly a span says that it is a request. It is one if it does so more than any span around it.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Claim {
    #[default]
    None,
    Root,
    Labelled,
    Stated,
}

#[derive(Clone, Copy, Default)]
pub struct Role {
    pub is_request: bool,
    /// The strongest of its own and its ancestors'.
    claim: Claim,
}

impl Role {
    /// What a span inside this one starts from.
    pub fn inherited(self) -> Self {
        Self { is_request: false, ..self }
    }

    pub fn declare(&mut self, span: &Metadata<'_>, fields: &Fields, is_root: bool) {
        let has_stream = fields.runs_on.is_some();
        let claim = if fields.is_server || span.name() == "request" {
            Claim::Stated
        } else if fields.labels.is_some() && (is_root || !has_stream) {
            Claim::Labelled
        } else if is_root && !has_stream {
            Claim::Root
        } else {
            Claim::None
        };
        if claim > self.claim {
            *self = Self { is_request: true, claim };
        }
    }

    pub fn join_batch(&mut self) {
        *self = Self { is_request: true, claim: Claim::Stated };
    }
}
