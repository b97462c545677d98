//! The application's way of finding the ids of a span that it exports by itself.
//!
//! It may use any release of OpenTelemetry, so the ids are all that we can learn of such a span.

use std::sync::Arc;

use opentelemetry::trace::{SpanContext, SpanId, TraceFlags, TraceId};
use tracing::Span;

use crate::base::Notices;

type FindIds = dyn Fn(&Span) -> Option<([u8; 16], [u8; 8])> + Send + Sync;

#[derive(Clone)]
pub struct TraceIds(pub Arc<FindIds>);

impl TraceIds {
    /// Returns `None` for a span that is not sampled. It runs the application's code, so no lock of
    /// ours may be held.
    pub fn ask(&self, span: &Span, notices: &Notices) -> Option<SpanContext> {
        let (trace, span) = notices.catch_panic("closure", "trace_ids", || self.0(span))??;
        let (trace, span) = (TraceId::from_bytes(trace), SpanId::from_bytes(span));
        let ids = SpanContext::new(trace, span, TraceFlags::SAMPLED, false, Default::default());
        if !ids.is_valid() {
            let message = "trace_ids gave ids of all zeros, so a span has no [gpu] child: see that \
                           your OpenTelemetry layer's filter passes it, that the closure uses that \
                           layer's release, and that it returns None for a span that is not sampled";
            notices.once("set-up", "ids", message);
            return None;
        }
        Some(ids)
    }
}
