//! A span's last steps before it is exported, whoever exports it.
//!
//! It gets its `corrections` as it ends, and waits for the device as a [`PendingExport`]. It then
//! gets its `annotations` and its `[gpu]` child, and a request its `waits`. They go by `delivery` to our
//! export queue or to the application's span processor.

mod annotations;
mod corrections;
mod delivery;
mod outgoing;
mod step_root;
mod trace_ids;
mod waits;

use std::sync::Arc;
use std::time::SystemTime;

use opentelemetry::trace::SpanContext;
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::SpanData;

pub use annotations::Annotations;
pub use corrections::Corrections;
pub use delivery::{Delivery, SpanQueue, SpanSink};
pub use outgoing::{Outgoing, plain_span};
pub use step_root::{root_of, step_root_id};
pub use trace_ids::TraceIds;

use crate::base::names::scope;
use crate::records::GpuTime;
use crate::usage::RequestCost;

const CHILD_SUFFIX: &str = " [gpu]";

/// The exported form of a span that has closed, before it has its GPU time.
pub struct PendingExport {
    form: Form,
    annotations: Annotations,
    to: SpanSink,
    /// The bytes that it takes beyond what an ordinary span does.
    pub weight: usize,
}

#[expect(clippy::large_enum_variant, reason = "nearly all are of the large one")]
enum Form {
    Whole(SpanData),
    /// The application exports the span by itself, so its child carries what we would put on it.
    ExternalSpan {
        ids: SpanContext,
        name: Arc<str>,
    },
}

impl PendingExport {
    pub fn of_span(span: SpanData, annotations: Annotations, to: SpanSink) -> Box<Self> {
        Box::new(Self { weight: outgoing::weight(&span), form: Form::Whole(span), annotations, to })
    }

    pub fn of_child(
        ids: SpanContext,
        name: Arc<str>,
        annotations: Annotations,
        queue: Arc<dyn SpanQueue>,
    ) -> Box<Self> {
        let (weight, to) = (outgoing::weight_of_text(name.len()), SpanSink::Queue(queue));
        Box::new(Self { form: Form::ExternalSpan { ids, name }, annotations, to, weight })
    }

    /// Returns the span with its attributes and its children, and where they are to go.
    pub fn finish(self, gpu: &GpuTime, request: Option<&RequestCost>) -> (Outgoing, SpanSink) {
        let mut shared = self.annotations.shared_with_child(gpu);
        let unshared = self.annotations.unshared(gpu, request);
        let waits = request.map(|request| &request.waits);
        let explain = |ids: &SpanContext, open, scope: &InstrumentationScope| {
            waits.map(|waits| waits::children_of(waits, ids, open, scope)).unwrap_or_default()
        };
        let mut outgoing = match self.form {
            Form::Whole(span) if shared.is_empty() && unshared.is_empty() => Outgoing::of(span),
            Form::Whole(mut span) => {
                let is_not_ours = |own: &KeyValue| shared.iter().all(|ours| ours.key != own.key);
                let mut all =
                    Vec::with_capacity(span.attributes.len() + shared.len() + unshared.len());
                all.extend(span.attributes.into_iter().filter(is_not_ours));
                all.extend(shared.iter().cloned().chain(unshared));
                span.attributes = all;
                // The child has no `gpu.duration`, so that summing the attribute counts each span once.
                let child = gpu.wall_times().map(|ran| {
                    let scope = span.instrumentation_scope.clone();
                    device_child(&span.span_context, &span.name, scope, ran, shared)
                });
                let mut children = Vec::with_capacity(child.iter().len());
                children.extend(child);
                let open = Some((span.start_time, span.end_time));
                children.extend(explain(&span.span_context, open, &span.instrumentation_scope));
                Outgoing { span, children }
            }
            Form::ExternalSpan { ids, name } => {
                // A request's child covers its batches. One that cannot be placed has no length.
                let ran = gpu.wall_times().or(request.and_then(|request| request.ran));
                let ran = ran.unwrap_or_else(|| [SystemTime::now(); 2].into());
                shared.extend(unshared);
                let span = device_child(&ids, &name, scope(), ran, shared);
                Outgoing { children: explain(&ids, None, &span.instrumentation_scope), span }
            }
        };
        outgoing.span.links.links.extend(waits.and_then(waits::link_of));
        (outgoing, self.to)
    }
}

fn device_child(
    parent: &SpanContext,
    name: &str,
    scope: InstrumentationScope,
    ran: (SystemTime, SystemTime),
    attributes: Vec<KeyValue>,
) -> SpanData {
    outgoing::child_span(parent, [name, CHILD_SUFFIX].concat(), scope, ran, attributes)
}

/// A device child is encoded straight after its parent, and the two must be sent or lost together.
#[cfg(feature = "_otlp")]
pub fn is_device_child(name: &str) -> bool {
    name.ends_with(CHILD_SUFFIX)
}
