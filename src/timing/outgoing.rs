//! A span on its way out, with its results.
//!
//! Its attributes and its `[gpu]` child are made by the thread that sends it. They are then still in
//! that processor's cache when they are encoded, and the thread that allocates them also frees them.

use std::time::SystemTime;

use opentelemetry::KeyValue;
use opentelemetry_sdk::trace::SpanData;

use super::gpu_time::GpuTime;
use super::message::Ended;
use super::source::Source;
use super::their_span::TheirSpan;
use super::weight::weight_of_name;

pub enum Outgoing {
    /// It had no results to wait for.
    #[cfg(feature = "_otlp")]
    Ready(SpanData, Option<Source>),
    Held(Box<Ended>, Results),
    /// The application has exported it, and this stands for its child, which covers these times.
    Theirs(TheirSpan, Results, (SystemTime, SystemTime)),
}

/// What the aggregator has found out about a span.
pub struct Results {
    pub gpu: GpuTime,
    pub of_request: Vec<KeyValue>,
}

impl Outgoing {
    /// A request's child covers its `batches`. One that cannot be placed has no length, and is there
    /// only for its attributes.
    pub fn child_of(
        theirs: TheirSpan,
        results: Results,
        batches: Option<(SystemTime, SystemTime)>,
    ) -> Self {
        let ran = results.gpu.wall_times().or(batches);
        Self::Theirs(theirs, results, ran.unwrap_or_else(|| [SystemTime::now(); 2].into()))
    }

    /// How many spans it becomes. A span and its child are sent or lost together.
    pub fn count(&self) -> usize {
        1 + usize::from(matches!(self, Self::Held(_, own) if own.gpu.placement().is_some()))
    }

    /// The bytes that it takes beyond what an ordinary span does.
    pub fn weight(&self) -> usize {
        match self {
            #[cfg(feature = "_otlp")]
            Self::Ready(span, _) => super::weight::weight(span),
            Self::Held(ended, _) => {
                ended.weight + ended.annotations.name.as_deref().map_or(0, weight_of_name)
            }
            Self::Theirs(theirs, ..) => weight_of_name(&theirs.name),
        }
    }

    /// Gives `take` each of its spans, a parent before its child.
    pub fn finish(self, mut take: impl FnMut(SpanData, Option<Source>)) {
        match self {
            #[cfg(feature = "_otlp")]
            Self::Ready(span, source) => take(span, source),
            Self::Held(ended, Results { gpu, of_request }) => {
                let Ended { mut data, annotations, .. } = *ended;
                let child = annotations.write(&mut data, &gpu);
                data.attributes.extend(of_request);
                take(data, annotations.into_source());
                if let Some(child) = child {
                    take(child, None);
                }
            }
            Self::Theirs(theirs, Results { gpu, of_request }, ran) => {
                take(theirs.child(&gpu, of_request, ran), None)
            }
        }
    }
}
