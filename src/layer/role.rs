//! Decides which spans are requests.
//!
//! `ResolvedSpan::request_gpu_time` has the rule. A request that leaves before its first batch must be
//! billed too, so we cannot wait for `share_batch` to say which they are.

use tracing::Metadata;

use super::fields::Fields;
use crate::usage::LabelScope;

/// `is_request` is about the span itself. The other fields hold if they do for it or for any ancestor.
#[derive(Clone, Copy, Default)]
pub struct Role {
    pub is_request: bool,
    /// It says by its name or its `otel.kind` that it is a request, or it has a part in a batch.
    is_stated: bool,
    has_label_field: bool,
    /// It is known who pays for all inside, so a further label makes no request.
    is_settled: bool,
}

impl Role {
    /// What a span inside this one starts from.
    pub fn inherited(self) -> Self {
        Self { is_request: false, ..self }
    }

    /// `around` has the labels that the span inherits.
    pub fn declare(
        &mut self,
        span: &Metadata<'_>,
        fields: &Fields,
        around: Option<&LabelScope>,
        is_root: bool,
    ) {
        let is_stated = fields.is_server || span.name() == "request";
        // A cost is billed by its span's labels, so it must not go up to a span that lacks these.
        let adds_a_label = fields.labels.as_ref().filter(|_| !self.is_settled).is_some_and(|own| {
            !self.has_label_field || around.is_none_or(|around| !around.values().includes(own))
        });
        self.is_request =
            is_stated && !self.is_stated || adds_a_label || is_root && fields.runs_on.is_none();
        self.is_stated |= is_stated;
        self.has_label_field |= fields.labels.is_some();
        self.is_settled |= self.is_stated && fields.labels.is_some();
    }

    /// The batch's requests pay for all that is inside it.
    pub fn become_batch(&mut self) {
        (self.is_stated, self.is_settled) = (true, true);
    }

    pub fn join_batch(&mut self) {
        (self.is_request, self.is_stated, self.is_settled) = (true, true, true);
    }
}
